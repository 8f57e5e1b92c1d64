/* What the stubs in entry.S share with the C code. */
#pragma once

/* Offsets in struct go_thread. */
#define THREAD_SITE 72
#define THREAD_GO_STACK 80
#define THREAD_C_STACK 88
#define THREAD_IS_BUSY 96
#define THREAD_SERVING 104

#define C_STACK_BYTES (256 * 1024)

/* Not a system call's number. */
#define ALL_THREADS_DONE (-1)

#ifndef __ASSEMBLER__
#include <setjmp.h>

#include "go/plan.h"

/* Go's registers at a `syscall` instruction. It goes on at `site`, with these. */
struct go_registers {
	long rax, arguments[6], r12, r13;
	uintptr_t site, stack;
};

/* Shared only with this thread's signal handlers, and with a vfork() child while it is stopped. */
struct go_thread {
	struct go_registers go;
	char *c_stack; /* its top */
	bool is_busy;  /* a stub is using `go` and the C stack */
	/* The `syscall` instruction for which C code is running, or 0. */
	volatile uintptr_t serving;
	bool has_served;
	jmp_buf *end; /* set in a thread that we started for Go */
};

/* 0 in a thread that Go started by itself, which has no thread-local variables. */
static inline uintptr_t go_thread_pointer(void)
{
	uintptr_t pointer;

	__asm__("mov %%fs:0, %0" : "=r"(pointer));
	return pointer;
}

/* Stubs. They are jumped to, with the address at which Go would have gone on in r11. */
void go_enter(void);
void go_enter_vfork(void);
void go_enter_all_threads_done(void);

/* Goes back to Go, with the thread's `go`. */
_Noreturn void go_resume(void);

/* go_enter() calls it on the C stack. */
void go_serve(void);

/* Where each site's `syscall` instruction is in memory. Set before Go starts. */
extern uintptr_t go_sites[GO_SITE_COUNT];

/* `program` is NULL unless the loader runs it. */
bool go_prepare_calls(const char *program);
#endif
