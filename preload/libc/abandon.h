/*
 * A call that blocks in the kernel, outside any guard, may never return: the thread is cancelled,
 * or a signal handler jumps away. libc runs this older kind of cleanup handler in both cases.
 */
#pragma once

#include <pthread.h>

typedef struct _pthread_cleanup_buffer abandon_handler;

void on_abandon(abandon_handler *handler, void (*run)(void *argument),
		void *argument) __asm__("_pthread_cleanup_push");
void on_abandon_end(abandon_handler *handler, int runs) __asm__("_pthread_cleanup_pop");
