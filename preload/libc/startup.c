/* The preload's constructor. */
#include "base/guard.h"
#include "base/log.h"
#include "base/own_fd.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/exit.h"

__attribute__((constructor)) static void start_up(void)
{
	int saved_errno = errno;

	next_resolve();
	own_fd_claims_devices = true;
	guard_sees_signals = true;
	log_configure();
	process_load_rules();
	exit_watch();
	errno = saved_errno;
}
