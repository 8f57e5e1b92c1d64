/* Making a bad address in the program's arguments fail as it does in the kernel. */
#pragma once

#include "base/guard.h"
#include "base/io.h"

void faults_install_handler(void);
void faults_unblock(void);

/* An exec keeps a signal ignored only if no handler of ours stands in for that. */
void faults_before_new_program(void);

static inline void faults_catch(void)
{
	if (unlikely(!io_catches_faults))
		faults_install_handler();
}

/* Before a lane's bytes are copied. The kernel kills a thread that faults with the signal blocked.
 */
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
