/* Calls that change what the process may do, and that our thread or lanes would not survive. */
#include <linux/capability.h>
#include <linux/seccomp.h>
#include <sys/fsuid.h>
#include <sys/mman.h>

#include "base/private_table.h"
#include "core/sandbox/sandbox.h"
#include "direct/direct.h"
#include "libc/internal.h"
#include "transport/budget.h"
#include "wait/service.h"

#ifndef SYS_landlock_restrict_self
#define SYS_landlock_restrict_self 446
#endif

/*
 * The kernel changes a right in the calling thread alone. Our threads must not keep more, and libc
 * aborts if a later change succeeds in only some threads. So ours end, and when lanes return they
 * start anew from a thread of the program's.
 */
static void step_aside(void)
{
	if (guard.depth)
		return;
	process_read_settings();
	capture_leave_inherited();
	if (!service_may_exist())
		return;
	int fd = descriptor_next(0, NULL);
	while (fd >= 0 && !direct_is_rsocket(fd))
		fd = descriptor_next(fd + 1, NULL);
	/* A direct connection has no TCP to go back to, and may hold our thread for good. */
	if (fd < 0) {
		release_everything(REASON_CREDENTIALS);
	} else if (!fork_memory_is_borrowed()) {
		direct_pause_listeners();
		release_verbs_lanes();
	}
}

static void before_limit(pid_t pid, unsigned resource, const struct rlimit *limit)
{
	if (!limit || !descriptor_table_is_used() || (pid && pid != fork_memory_owner()) ||
	    (resource != RLIMIT_NPROC && resource != RLIMIT_AS && resource != RLIMIT_NOFILE) ||
	    fork_memory_is_borrowed() || !can_access(limit, sizeof(*limit), false))
		return;
	/* haproxy forbids itself to fork in this way, after which no thread can start either. */
	if (resource == RLIMIT_NPROC && limit->rlim_cur <= 1)
		exit_keep_our_thread();
	else if (resource == RLIMIT_NPROC && limit->rlim_cur < BUDGET_FREE_TASKS)
		step_aside();
	if (resource == RLIMIT_AS && budget_exceeds(limit->rlim_cur))
		release_lanes(REASON_NO_MEMORY);
	/* poll() then refuses even one descriptor, and a lease could not watch its leg. */
	if (resource == RLIMIT_NOFILE && !limit->rlim_cur)
		release_lanes(REASON_NO_DESCRIPTORS);
	if (resource == RLIMIT_NOFILE)
		streams_prepare_for_descriptor_limit(limit->rlim_cur);
}

/* `number` is the call that installs it. `filter` is NULL for seccomp's strict mode. */
static void before_filter(long number, const struct sock_fprog *filter)
{
	capture_leave_inherited();
	release_and_forget(REASON_SECCOMP);
	if (sandbox_allows(NEED_BASICS) && !fork_memory_is_borrowed())
		sandbox_forbid_all();
	sandbox_mark_if_needed(number, filter);
}

/* Our threads need not end for this one, and under haproxy's limits they could not start again. */
static int forgo_new_privileges(void *is_second)
{
	if (!is_second)
		in_private_table(forgo_new_privileges, &(bool){true});
	return (int)sys_call(SYS_prctl, PR_SET_NO_NEW_PRIVS, true);
}

/* NOLINTBEGIN(performance-no-int-to-ptr): system calls take addresses as numbers */

static void before_prctl(int option, long first, long second)
{
	/* Without a filter, PR_SET_SECCOMP only probes for support. */
	if (option == PR_SET_SECCOMP && first == SECCOMP_MODE_STRICT) {
		before_filter(SYS_prctl, NULL);
	} else if (option == PR_SET_SECCOMP && first == SECCOMP_MODE_FILTER && second) {
		before_filter(SYS_prctl, (void *)second);
	} else if (option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS ||
		   option == PR_CAPBSET_DROP ||
		   (option == PR_CAP_AMBIENT && first != PR_CAP_AMBIENT_IS_SET)) {
		step_aside();
	} else if (option == PR_SET_NO_NEW_PRIVS && service_writable_fd() >= 0 && !guard.depth &&
		   !fork_memory_is_borrowed()) {
		guard_enter();
		service_call(forgo_new_privileges, NULL);
		guard_leave();
	}
}

void privileges_prepare(long number, const long *a)
{
	int saved_errno = errno;

	switch (number) {
	case SYS_setfsuid:
	case SYS_setfsgid:
		/* -1 only asks for the present value. */
		if ((uid_t)a[0] != (uid_t)-1)
			step_aside();
		break;
	case SYS_setuid:
	case SYS_setgid:
	case SYS_setreuid:
	case SYS_setregid:
	case SYS_setresuid:
	case SYS_setresgid:
	case SYS_setgroups:
	case SYS_capset:
	case SYS_landlock_restrict_self:
		step_aside();
		break;
	case SYS_mlockall:
		/* It would fill and pin every ring. Those of later lanes are unlocked. */
		if (a[0] & MCL_CURRENT && !fork_memory_is_borrowed())
			release_lanes(REASON_NO_MEMORY);
		break;
	case SYS_chroot:
		process_read_settings();
		break;
	case SYS_seccomp:
		/* Without a filter, the call only probes for support. */
		if (a[0] == SECCOMP_SET_MODE_FILTER ? a[2] : !a[0] && !a[1])
			before_filter(number, a[0] ? (void *)a[2] : NULL);
		break;
	case SYS_setrlimit:
		before_limit(0, (unsigned)a[0], (void *)a[1]);
		break;
	case SYS_prlimit64:
		before_limit((pid_t)a[0], (unsigned)a[1], (void *)a[2]);
		break;
	default:
		break;
	}
	errno = saved_errno;
}

/* NOLINTEND(performance-no-int-to-ptr) */

/* libc adds nothing to these, so they go by way of our syscall(). */

WRAPPER int setfsuid(uid_t user)
{
	return (int)syscall(SYS_setfsuid, (long)user);
}

WRAPPER int setfsgid(gid_t group)
{
	return (int)syscall(SYS_setfsgid, (long)group);
}

int capset(cap_user_header_t header, cap_user_data_t data);

WRAPPER int capset(cap_user_header_t header, cap_user_data_t data)
{
	return (int)syscall(SYS_capset, header, data);
}

WRAPPER int mlockall(int flags)
{
	return (int)syscall(SYS_mlockall, (long)flags);
}

/* The rules may be out of sight afterwards. */
WRAPPER int chroot(const char *path)
{
	process_read_settings();
	return NEXT(chroot)(path);
}

/* libc repeats these in every thread, ours included. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FOR_ALL_THREADS(name, parameters, arguments)                                               \
	WRAPPER int name parameters                                                                \
	{                                                                                          \
		process_read_settings();                                                           \
		capture_leave_inherited();                                                         \
		release_verbs_lanes();                                                             \
		return NEXT(name) arguments;                                                       \
	}

FOR_ALL_THREADS(setuid, (uid_t user), (user))
FOR_ALL_THREADS(seteuid, (uid_t user), (user))
FOR_ALL_THREADS(setreuid, (uid_t real, uid_t effective), (real, effective))
FOR_ALL_THREADS(setresuid, (uid_t real, uid_t effective, uid_t saved), (real, effective, saved))
FOR_ALL_THREADS(setgid, (gid_t group), (group))
FOR_ALL_THREADS(setegid, (gid_t group), (group))
FOR_ALL_THREADS(setregid, (gid_t real, gid_t effective), (real, effective))
FOR_ALL_THREADS(setresgid, (gid_t real, gid_t effective, gid_t saved), (real, effective, saved))
FOR_ALL_THREADS(setgroups, (size_t count, const gid_t *groups), (count, groups))
FOR_ALL_THREADS(initgroups, (const char *user, gid_t group), (user, group))
/* NOLINTEND(bugprone-macro-parentheses) */

/* These refuse a process with two threads, or would part it from its peers' doorbells. */
WRAPPER int unshare(int flags)
{
	process_read_settings();
	if (flags & NAMESPACES_THAT_PART)
		release_streams(REASON_CREDENTIALS);
	if (flags &
	    (CLONE_NEWUSER | CLONE_NEWNET | CLONE_FILES | CLONE_THREAD | CLONE_SIGHAND | CLONE_VM))
		release_everything(REASON_CREDENTIALS);
	return NEXT(unshare)(flags);
}

WRAPPER int setns(int fd, int type)
{
	process_read_settings();
	if (!type || type & NAMESPACES_THAT_PART)
		release_streams(REASON_CREDENTIALS);
	release_everything(REASON_CREDENTIALS);
	return NEXT(setns)(fd, type);
}

CALLED_BY_SANITIZERS WRAPPER int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit)
{
	if (!guard_sees_signals)
		return (int)with_errno(sys_call(SYS_prlimit64, 0, resource, limit, NULL));
	privileges_prepare(SYS_setrlimit, (long[]){resource, (long)limit});
	return NEXT(setrlimit)(resource, limit);
}
ALIAS(setrlimit64, setrlimit);

CALLED_BY_SANITIZERS WRAPPER int prlimit(pid_t pid, __rlimit_resource_t resource,
					 const struct rlimit *limit, struct rlimit *previous)
{
	if (!guard_sees_signals)
		return (int)with_errno(sys_call(SYS_prlimit64, pid, resource, limit, previous));
	privileges_prepare(SYS_prlimit64, (long[]){pid, resource, (long)limit});
	return NEXT(prlimit)(pid, resource, limit, previous);
}
ALIAS(prlimit64, prlimit);

WRAPPER int prctl(int option, ...)
{
	unsigned long a[4];
	va_list arguments;

	va_start(arguments, option);
	for (size_t i = 0; i < ARRAY_SIZE(a); i++)
		a[i] = va_arg(arguments, unsigned long);
	va_end(arguments);
	before_prctl(option, (long)a[0], (long)a[1]);
	return NEXT(prctl)(option, a[0], a[1], a[2], a[3]);
}
