#include "core/sandbox/sandbox.h"

#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/guard.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/text.h"
#include "core/sandbox/trial.h"

#define EXAMINED (NEED_ALL + 1U)
#define MODE_LABEL "\nSeccomp:\t"

/* The needs that are forbidden, with EXAMINED. Its store and load also carry `forbidden_call`. */
static _Atomic unsigned state;
static const char *forbidden_call;

/* A lock that holds its process's number, so that a forked child finds it free. */
static _Atomic uint32_t examiner;

/* Asking by prctl() is quicker, but a filter may kill for that too. */
static bool has_filter(void)
{
	char status[2048];
	const char *mode = strstr(
		text_file_read("/proc/thread-self/status", status, sizeof(status)), MODE_LABEL);

	if (mode && mode[strlen(MODE_LABEL)])
		return mode[strlen(MODE_LABEL)] != '0';
	return sys_call(SYS_prctl, PR_GET_SECCOMP) != 0;
}

static ino_t inode_at(const char *path)
{
	struct stat file = {0};

	sys_call(SYS_newfstatat, AT_FDCWD, path, &file);
	return file.st_ino;
}

/* After unshare(CLONE_NEWPID), the first child is the namespace's init, and its end is final. */
static bool child_would_be_init(void)
{
	return inode_at("/proc/thread-self/ns/pid") &&
	       !inode_at("/proc/thread-self/ns/pid_for_children");
}

static void examine(void)
{
	struct verdict verdict = {0};

	if (state || (has_filter() && (child_would_be_init() || !trial_run(&verdict))))
		return;
	forbidden_call = verdict.call;
	atomic_compare_exchange_strong(&state, &(unsigned){0}, EXAMINED | verdict.forbidden);
	if (verdict.call)
		log_info("a seccomp filter forbids %s", verdict.call);
}

bool sandbox_examine(void)
{
	if (likely(state))
		return true;
	int saved_errno = errno;
	uint32_t self = (uint32_t)getpid();

	guard_enter();
	while (atomic_exchange(&examiner, self) == self)
		futex_wait_until(&examiner, self, clock_after(MILLISECOND));
	examine();
	examiner = 0;
	guard_leave();
	errno = saved_errno;
	return state;
}

bool sandbox_allows(unsigned needs)
{
	return !(state & needs);
}

const char *sandbox_forbidden_call(void)
{
	return state ? forbidden_call : NULL;
}

void sandbox_forbid_all(void)
{
	state = EXAMINED | NEED_ALL;
}
