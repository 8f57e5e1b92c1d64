/* The ways in which a process ends. Each first settles what its lanes owe their peers. */
#include "process/exit.h"

#include <string.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "base/text.h"
#include "calls/next.h"
#include "process/startup.h"
#include "rsocket/socket.h"
#include "status/ledger.h"
#include "stream/stream.h"
#include "wait/service.h"

/* A peer that is stopped, or cut off, holds up an exit no longer than this. */
#define EXIT_LIMIT (3 * SECOND)

static void finish(void)
{
	/* Inside a guard, this is the handler of a fault in our own code, with locks held. */
	if (process_is_released() || guard.depth || fork_memory_is_borrowed())
		return;
	guard_enter();
	streams_finish(clock_after(EXIT_LIMIT));
	rsockets_finish();
	ledger_report();
	guard_leave();
}

static void finish_at_exit(int status, void *unused)
{
	(void)status;
	(void)unused;
	finish();
}

/* Unlike a destructor, this runs after every library's destructors, which may still write. */
void exit_watch(void)
{
	(void)on_exit(finish_at_exit, NULL);
	(void)at_quick_exit(finish);
}

WRAPPER void _exit(int status)
{
	finish();
	for (;;)
		sys_call(SYS_exit_group, status);
}
ALIAS(_Exit, _exit);

/*
 * A process whose main thread has called pthread_exit() ends with its last thread, and ours must
 * not be that. The kernel counts the main thread until then.
 */
static bool only_ours_is_left(void)
{
	char status[4096];

	return strstr(text_file_read("/proc/self/status", status, sizeof(status)),
		      "\nThreads:\t2\n");
}

static void *exit_in_own_thread(void *unused)
{
	(void)unused;
	exit(EXIT_SUCCESS);
}

static void look_for_last_thread(struct job *job)
{
	pthread_t thread;

	/* The exit handlers need this thread to go on serving. */
	if (!only_ours_is_left() || pthread_create(&thread, NULL, exit_in_own_thread, NULL) != 0)
		service_post_at(job, clock_after(100 * MILLISECOND));
}

WRAPPER void pthread_exit(void *result)
{
	static struct job look = {.run = look_for_last_thread};

	if (gettid() == getpid() && !process_is_released()) {
		guard_enter();
		if (service_hold() == 0)
			service_post(&look);
		guard_leave();
	}
	NEXT(pthread_exit)(result);
	__builtin_unreachable();
}
