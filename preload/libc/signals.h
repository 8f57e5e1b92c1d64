/* Making a bad address in the program's arguments fail as it does in the kernel. */
#pragma once

#include "base/guard.h"
#include "base/io.h"

void faults_install_handler(void);
void faults_unblock(void);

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

/* If not, the call is left to the kernel to refuse. */
static inline bool can_access(const void *start, size_t size, bool writes)
{
	faults_catch();
	return io_can_access(start, size, writes);
}
