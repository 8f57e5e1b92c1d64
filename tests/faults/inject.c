#include "faults/inject.h"

#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#include "base/sys.h"

#define QUEUE_PAIR_LIMIT 1024

static _Atomic long steps, first_to_fail, last_to_fail;
static const char *_Atomic first_failure = "";

/* The allocator is called before a sanitizer is ready. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

static EARLY bool fails(const char *name)
{
	if (!first_to_fail)
		return false;
	long step = ++steps;
	if (step == first_to_fail)
		first_failure = name;
	if (step < first_to_fail || step > last_to_fail)
		return false;
	errno = ENOMEM;
	return true;
}

/* ASan aborts if it cannot allocate as a thread starts, which is before ours has its name. */
static EARLY bool may_fail(void)
{
#ifdef __SANITIZE_ADDRESS__
	char name[16] = "";

	return first_to_fail && !sys_call(SYS_prctl, PR_GET_NAME, name) &&
	       strcmp(name, "rspreload") == 0;
#else
	return true;
#endif
}

#define REAL(name)                                                                                 \
	({                                                                                         \
		static void *_Atomic real;                                                         \
		if (!real)                                                                         \
			real = dlsym(RTLD_NEXT, #name);                                            \
		(__typeof__(&(name)))atomic_load(&real);                                           \
	})

#define FALLIBLE(type, name, parameters, ...)                                                      \
	EARLY type(name) parameters                                                                \
	{                                                                                          \
		return may_fail() && fails(#name) ? NULL : REAL(name)(__VA_ARGS__);                \
	}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
FALLIBLE(void *, malloc, (size_t size), size)
FALLIBLE(void *, calloc, (size_t count, size_t size), count, size)
FALLIBLE(void *, realloc, (void *old, size_t size), old, size)
FALLIBLE(void *, aligned_alloc, (size_t alignment, size_t size), alignment, size)
FALLIBLE(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context * context), context)
FALLIBLE(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context * context),
	 context)
FALLIBLE(struct ibv_cq *, ibv_create_cq,
	 (struct ibv_context * context, int size, void *owner, struct ibv_comp_channel *channel,
	  int vector),
	 context, size, owner, channel, vector)
FALLIBLE(struct ibv_mr *, ibv_reg_mr, (struct ibv_pd * pd, void *bytes, size_t size, int access),
	 pd, bytes, size, access)
FALLIBLE(struct ibv_mr *, ibv_reg_mr_iova2,
	 (struct ibv_pd * pd, void *bytes, size_t size, uint64_t iova, unsigned access), pd, bytes,
	 size, iova, access)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* The preload looks for libibverbs' functions in the handle that it gets here. */
void *dlopen(const char *file, int mode)
{
	return REAL(dlopen)(file && strcmp(file, "libibverbs.so.1") == 0 ? NULL : file, mode);
}

static pthread_mutex_t queue_pairs_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_qp *queue_pairs[QUEUE_PAIR_LIMIT];

static void replace_queue_pair(const struct ibv_qp *old, struct ibv_qp *new)
{
	pthread_mutex_lock(&queue_pairs_lock);
	for (size_t i = 0; i < QUEUE_PAIR_LIMIT; i++) {
		if (queue_pairs[i] == old) {
			queue_pairs[i] = new;
			break;
		}
	}
	pthread_mutex_unlock(&queue_pairs_lock);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	struct ibv_qp *qp = fails("ibv_create_qp") ? NULL : REAL(ibv_create_qp)(pd, qp_init_attr);

	replace_queue_pair(NULL, qp);
	return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	replace_queue_pair(qp, NULL);
	return REAL(ibv_destroy_qp)(qp);
}

static void *break_queue_pairs(void *unused)
{
	pthread_mutex_lock(&queue_pairs_lock);
	for (size_t i = 0; i < QUEUE_PAIR_LIMIT; i++)
		if (queue_pairs[i])
			ibv_modify_qp(queue_pairs[i],
				      &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
	pthread_mutex_unlock(&queue_pairs_lock);
	return unused;
}

/* Not in the reader's thread: its pause would make the lanes leave just as they break. */
void inject_queue_pair_errors(long unused)
{
	pthread_t thread;

	(void)unused;
	if (pthread_create(&thread, NULL, break_queue_pairs, NULL) || pthread_detach(thread))
		errx(1, "cannot start a thread");
}

static const struct system_call {
	int number;
	const char *name;
	int error;
	int operation; /* if not 0, only with this second argument */
} system_calls[] = {
	{SYS_socket, "socket", EMFILE, 0},
	{SYS_accept4, "accept4", EMFILE, 0},
	{SYS_memfd_create, "memfd_create", EMFILE, 0},
	{SYS_epoll_create1, "epoll_create1", EMFILE, 0},
	{SYS_eventfd2, "eventfd2", EMFILE, 0},
	{SYS_fcntl, "fcntl", EMFILE, F_DUPFD_CLOEXEC},
	{SYS_bind, "bind", ENOMEM, 0},
	{SYS_ftruncate, "ftruncate", ENOMEM, 0},
	{SYS_epoll_ctl, "epoll_ctl", ENOSPC, EPOLL_CTL_ADD},
	{SYS_clone, "clone", EAGAIN, 0},
	{SYS_clone3, "clone", EAGAIN, 0},
#ifndef __SANITIZE_ADDRESS__ /* whose runtime aborts if these fail */
	{SYS_openat, "openat", EMFILE, 0},
	{SYS_mmap, "mmap", ENOMEM, 0},
#endif
};

static int judge(const struct seccomp_data *data)
{
	const struct system_call *call = system_calls;

	while (call->number != data->nr)
		call++;
	if (call->operation && call->operation != (int)data->args[1])
		return 0;
	return fails(call->name) ? call->error : 0;
}

static sem_t supervisor_runs, filter_is_installed;
static int notifications;

static void *supervise(void *unused)
{
	sem_post(&supervisor_runs);
	sem_wait(&filter_is_installed);
	for (;;) {
		struct seccomp_notif call = {0};

		if (sys_call(SYS_ioctl, notifications, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		struct seccomp_notif_resp answer = {.id = call.id, .error = -judge(&call.data)};
		answer.flags = answer.error ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE;
		sys_call(SYS_ioctl, notifications, SECCOMP_IOCTL_NOTIF_SEND, &answer);
	}
	return unused;
}

/* By raw calls, since the preload gives up its lanes for a filter that it sees. */
static void filter_system_calls(void)
{
	enum {
		COUNT = ARRAY_SIZE(system_calls)
	};
	struct sock_filter code[COUNT + 3] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		[COUNT + 1] = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		[COUNT + 2] = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
	};
	struct sock_fprog program = {ARRAY_SIZE(code), code};
	pthread_t thread;

	for (int i = 0; i < COUNT; i++)
		code[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K,
							   system_calls[i].number, COUNT - i, 0);
	sem_init(&supervisor_runs, 0, 0);
	sem_init(&filter_is_installed, 0, 0);
	if (pthread_create(&thread, NULL, supervise, NULL))
		errx(1, "cannot start a thread");
	sem_wait(&supervisor_runs);
	sys_call(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	notifications = (int)sys_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
				      SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
	if (notifications < 0)
		errx(1, "cannot install a seccomp filter: error %d", -notifications);
	sem_post(&filter_is_installed);
}

static void arm(long first, long last)
{
	if (!notifications)
		filter_system_calls();
	steps = 0;
	last_to_fail = last;
	first_to_fail = first;
}

void inject_failure(long step)
{
	arm(step, step);
}

void inject_failures(long step)
{
	arm(step, LONG_MAX);
}

const char *inject_first_failure(void)
{
	return first_failure;
}

static void *do_nothing(void *unused)
{
	return unused;
}

/* The preload gives verbs to a program with its own malloc() only if it has had threads. */
__attribute__((constructor)) static void have_a_thread(void)
{
	pthread_t thread;

	if (!pthread_create(&thread, NULL, do_nothing, NULL))
		pthread_join(thread, NULL);
}
