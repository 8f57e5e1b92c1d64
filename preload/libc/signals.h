/* Making a bad address in the program's arguments fail as it does in the kernel. */
#pragma once

#include "base/guard.h"
#include "base/io.h"

#define FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS))

void faults_install_handler(void);
void faults_unblock(void);

/* An exec keeps a signal ignored only if no handler of ours stands in for that. */
void faults_before_new_program(void);
void faults_after_new_program(void);

/* The thread's signal mask is about to be set to `mask`, or to gain its signals. It may be NULL. */
static ALWAYS_INLINE void faults_expect_mask(const sigset_t *mask)
{
	if (mask && mask->__val[0] & FAULTS)
		guard.takes_faults = false;
}

static inline void faults_catch(void)
{
	if (unlikely(!io_catches_faults))
		faults_install_handler();
}

/* Before a lane's bytes are copied: a fault with its signal blocked would kill the process. */
static inline void faults_catch_in_thread(void)
{
	if (unlikely(!guard.takes_faults))
		faults_unblock();
}

/* After that call. */
static inline void faults_block_again(void)
{
	if (unlikely(guard.blocked_faults))
		change_signal_mask(SIG_BLOCK, guard.blocked_faults);
	guard.blocked_faults = 0;
}

/* If not, the call is left to the kernel to refuse. */
static inline bool can_access(const void *start, size_t size, bool writes)
{
	faults_catch();
	return io_can_access(start, size, writes);
}
