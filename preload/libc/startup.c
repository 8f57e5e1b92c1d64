/* The preload's constructor. */
#include "base/log.h"
#include "base/own_fd.h"
#include "core/control.h"
#include "go/request.h"
#include "libc/internal.h"
#include "peer/spare.h"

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

__attribute__((constructor)) static void start_up(void)
{
	int saved_errno = errno;

	own_fd_claims_devices = true;
	guard_sees_signals = true;
	guard_may_be_cancelled = false;
	log_configure();
	process_note_settings();
	control_start(apply_orders);
	exit_watch();
	go_start_if_asked();
	errno = saved_errno;
}
