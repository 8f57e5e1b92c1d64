/* The preload's constructors. */
#include "base/fork.h"
#include "base/guard.h"
#include "base/log.h"
#include "base/own_fd.h"
#include "core/control.h"
#include "core/next.h"
#include "core/process.h"
#include "core/sandbox/mark.h"
#include "libc/exit.h"
#include "peer/spare.h"
#include "stream/stream.h"
#include "wait/descriptor.h"

static void heed_orders(struct endpoint *endpoint, int fd)
{
	(void)fd;
	if (stream_of(endpoint))
		stream_heed_orders(stream_of(endpoint));
}

static void apply_orders(bool have_changed)
{
	descriptor_visit(heed_orders);
	if (have_changed)
		spares_drop();
}

/* Before our other constructors, which make system calls. */
__attribute__((constructor(101))) static void heed_mark(void)
{
	if (!mark_is_present())
		return;
	fork_is_unwatched = true;
	process_mark_released();
}

__attribute__((constructor)) static void start_up(void)
{
	int saved_errno = errno;

	next_resolve();
	own_fd_claims_devices = true;
	guard_sees_signals = true;
	log_configure();
	if (!process_is_released())
		process_load_rules();
	control_start(apply_orders);
	exit_watch();
	errno = saved_errno;
}
