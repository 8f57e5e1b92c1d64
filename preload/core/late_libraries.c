/*
 * libibverbs and libnl are loaded when a connection first needs them. Linking them would add about
 * a millisecond to every program's start, and put their names among the program's own.
 *
 * These stand in for their functions. Each takes at most six words, and gives at most one, so all
 * can be passed on alike. Every use of a library begins with one of LOADERS, which does the
 * loading. If that fails it returns NULL, which reads as "no device".
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/log.h"
#include "core/linkage.h"

/* clang-format off */
#define LOADERS(X) X(ibv_get_device_list) X(nlmsg_alloc_simple)

#define FOLLOWERS(X) \
	X(ibv_ack_async_event) X(ibv_ack_cq_events) X(ibv_alloc_pd) X(ibv_attach_mcast) \
	X(ibv_close_device) X(ibv_copy_ah_attr_from_kern) X(ibv_copy_qp_attr_from_kern) \
	X(ibv_create_ah) X(ibv_create_comp_channel) X(ibv_create_cq) X(ibv_create_qp) \
	X(ibv_create_srq) X(ibv_dealloc_pd) X(ibv_dereg_mr) X(ibv_destroy_ah) \
	X(ibv_destroy_comp_channel) X(ibv_destroy_cq) X(ibv_destroy_qp) X(ibv_destroy_srq) \
	X(ibv_detach_mcast) X(ibv_fork_init) X(ibv_free_device_list) X(ibv_get_async_event) \
	X(ibv_get_cq_event) X(ibv_get_device_guid) X(ibv_get_device_name) X(ibv_modify_qp) \
	X(ibv_open_device) X(ibv_query_device) X(ibv_query_gid) X(ibv_query_pkey) \
	X(ibv_query_port) X(ibv_query_srq) X(ibv_reg_mr) X(ibv_port_state_str) \
	X(ibv_wc_status_str) X(nla_get_u64) X(nla_put_string) X(nla_strlcpy) X(nlmsg_free) \
	X(nlmsg_hdr) X(nlmsg_ok) X(nlmsg_parse)

/* These came with rdma-core 28 to 35. The second column stands in for one that is missing. */
#define OPTIONALS(X) \
	X(_ibv_query_gid_ex, EOPNOTSUPP) \
	X(ibv_get_device_index, -1) \
	X(ibv_is_fork_initialized, IBV_FORK_DISABLED) \
	X(ibv_query_ece, EOPNOTSUPP) \
	X(ibv_set_ece, EOPNOTSUPP) \
	X(ibv_reg_mr_iova2, real_ibv_reg_mr(a, b, c, e, 0, 0))
/* clang-format on */

typedef long any_function(long a, long b, long c, long d, long e, long f);

/* Two threads that load at once store the same values. */
#define POINTER(name, ...) static any_function *_Atomic real_##name;
LOADERS(POINTER)
FOLLOWERS(POINTER)
OPTIONALS(POINTER)
static _Atomic bool loaded, verbs_is_programs;

static FILE *log_stream;

static ssize_t write_to_log(void *unused, const char *text, size_t size)
{
	(void)unused;
	log_info("%.*s", (int)size - (size && text[size - 1] == '\n'), text);
	return (ssize_t)size;
}

static void open_log_stream(void)
{
	log_stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_to_log});
	if (log_stream)
		(void)setvbuf(log_stream, NULL, _IONBF, 0);
}

/*
 * libibverbs, and the providers that it loads from a folder of that name, must not print on the
 * program's standard error. Their slots for `stderr` get a stream that goes to our log.
 */
static void quiet_verbs(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int saved_errno = errno;

	pthread_once(&once, open_log_stream);
	if (log_stream && !verbs_is_programs)
		linkage_refill("/libibverbs", "stderr", &stderr, &log_stream);
	errno = saved_errno;
}

static bool find(any_function *_Atomic *real, void *library, const char *name)
{
	*real = (any_function *)dlsym(library, name);
	return atomic_load(real);
}

static bool load(void)
{
	static _Atomic bool has_tried;
	/* As any library would: the name alone is bound to our own wrapper, past the program's. */
	__typeof__(dlopen) *open_library = (__typeof__(dlopen) *)dlsym(RTLD_DEFAULT, "dlopen");

	if (!atomic_exchange(&has_tried, true))
		verbs_is_programs = open_library("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
	void *verbs = open_library("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	void *netlink = verbs ? open_library("libnl-3.so.200", RTLD_NOW | RTLD_LOCAL) : NULL;
	bool found = netlink;

	/* It stops at the first that is missing, so that dlerror() names that one. */
#define FIND(name) found = found && find(&real_##name, *#name == 'n' ? netlink : verbs, #name);
	LOADERS(FIND)
	FOLLOWERS(FIND)
	if (found) {
#define TRY(name, otherwise) find(&real_##name, verbs, #name);
		OPTIONALS(TRY)
		dlerror();
		quiet_verbs();
		loaded = true;
		return true;
	}
	const char *cause = dlerror();
	log_info("verbs cannot be used: %s", cause);
	errno = ENODEV;
	return false;
}

static long after_loading(long result)
{
	quiet_verbs();
	return result;
}

#define STAND_IN(name, result)                                                                     \
	any_function late_##name __asm__(#name);                                                   \
	long late_##name(long a, long b, long c, long d, long e, long f)                           \
	{                                                                                          \
		return result;                                                                     \
	}
#define PASS_ON(name) atomic_load (&real_##name)(a, b, c, d, e, f)
#define LOADER(name) STAND_IN(name, loaded || load() ? after_loading(PASS_ON(name)) : 0)
#define FOLLOWER(name) STAND_IN(name, PASS_ON(name))
#define OPTIONAL(name, otherwise) STAND_IN(name, real_##name ? PASS_ON(name) : (otherwise))

LOADERS(LOADER)
FOLLOWERS(FOLLOWER)
OPTIONALS(OPTIONAL)
