#include "process/startup.h"

#include "base/guard.h"
#include "base/log.h"
#include "base/own_fd.h"
#include "calls/next.h"
#include "process/exit.h"

static const struct rules *rules;
static _Atomic bool released;

const struct rules *process_rules(void)
{
	return released ? NULL : rules;
}

void process_mark_released(void)
{
	released = true;
}

bool process_is_released(void)
{
	return released;
}

__attribute__((constructor)) static void start_up(void)
{
	int saved_errno = errno;

	next_resolve();
	own_fd_claims_devices = true;
	guard_sees_signals = true;
	log_configure();
	rules = rules_load_for_process();
	if (!rules)
		process_mark_released();
	exit_watch();
	errno = saved_errno;
}
