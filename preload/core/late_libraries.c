/*
 * libibverbs and libnl are loaded when a connection first needs them. Linking them would add about
 * a millisecond to every program's start, and put their names among the program's own.
 *
 * These stand in for their functions, and the compiler checks each against the library's header.
 * The two from which all others' arguments come do the loading. If that fails they return NULL,
 * which reads as "no device".
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netlink/attr.h>
#include <netlink/msg.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/log.h"
#include "cm/verb.h"
#include "core/linkage.h"

/* The header hides these functions behind macros of the same names. */
#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

/* clang-format off */
#define LOADERS(X) \
	X(struct ibv_device **, ibv_get_device_list, (int *a), (a)) \
	X(struct nl_msg *, nlmsg_alloc_simple, (int a, int b), (a, b))

#define FOLLOWERS(X) \
	X(void, ibv_ack_async_event, (struct ibv_async_event *a), (a)) \
	X(void, ibv_ack_cq_events, (struct ibv_cq *a, unsigned b), (a, b)) \
	X(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *a), (a)) \
	X(int, ibv_attach_mcast, \
	  (struct ibv_qp *a, const union ibv_gid *b, uint16_t c), \
	  (a, b, c)) \
	X(int, ibv_close_device, (struct ibv_context *a), (a)) \
	X(void, ibv_copy_ah_attr_from_kern, \
	  (struct ibv_ah_attr *a, const struct ib_uverbs_ah_attr *b), (a, b)) \
	X(void, ibv_copy_qp_attr_from_kern, \
	  (struct ibv_qp_attr *a, const struct ib_uverbs_qp_attr *b), (a, b)) \
	X(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *a, struct ibv_ah_attr *b), (a, b)) \
	X(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *a), (a)) \
	X(struct ibv_cq *, ibv_create_cq, \
	  (struct ibv_context *a, int b, void *c, struct ibv_comp_channel *d, int e), \
	  (a, b, c, d, e)) \
	X(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *a, struct ibv_qp_init_attr *b), (a, b)) \
	X(struct ibv_srq *, ibv_create_srq, \
	  (struct ibv_pd *a, struct ibv_srq_init_attr *b), \
	  (a, b)) \
	X(int, ibv_dealloc_pd, (struct ibv_pd *a), (a)) \
	X(int, ibv_dereg_mr, (struct ibv_mr *a), (a)) \
	X(int, ibv_destroy_ah, (struct ibv_ah *a), (a)) \
	X(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *a), (a)) \
	X(int, ibv_destroy_cq, (struct ibv_cq *a), (a)) \
	X(int, ibv_destroy_qp, (struct ibv_qp *a), (a)) \
	X(int, ibv_destroy_srq, (struct ibv_srq *a), (a)) \
	X(int, ibv_detach_mcast, \
	  (struct ibv_qp *a, const union ibv_gid *b, uint16_t c), \
	  (a, b, c)) \
	X(int, ibv_fork_init, (void), ()) \
	X(void, ibv_free_device_list, (struct ibv_device **a), (a)) \
	X(int, ibv_get_async_event, (struct ibv_context *a, struct ibv_async_event *b), (a, b)) \
	X(int, ibv_get_cq_event, \
	  (struct ibv_comp_channel *a, struct ibv_cq **b, void **c), \
	  (a, b, c)) \
	X(__be64, ibv_get_device_guid, (struct ibv_device *a), (a)) \
	X(const char *, ibv_get_device_name, (struct ibv_device *a), (a)) \
	X(int, ibv_modify_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c), (a, b, c)) \
	X(struct ibv_context *, ibv_open_device, (struct ibv_device *a), (a)) \
	X(int, ibv_query_device, (struct ibv_context *a, struct ibv_device_attr *b), (a, b)) \
	X(int, ibv_query_gid, \
	  (struct ibv_context *a, uint8_t b, int c, union ibv_gid *d), \
	  (a, b, c, d)) \
	X(int, ibv_query_pkey, \
	  (struct ibv_context *a, uint8_t b, int c, __be16 *d), \
	  (a, b, c, d)) \
	X(int, ibv_query_port, \
	  (struct ibv_context *a, uint8_t b, struct _compat_ibv_port_attr *c), \
	  (a, b, c)) \
	X(int, ibv_query_srq, (struct ibv_srq *a, struct ibv_srq_attr *b), (a, b)) \
	X(struct ibv_mr *, ibv_reg_mr, \
	  (struct ibv_pd *a, void *b, size_t c, int d), \
	  (a, b, c, d)) \
	X(const char *, ibv_port_state_str, (enum ibv_port_state a), (a)) \
	X(const char *, ibv_wc_status_str, (enum ibv_wc_status a), (a)) \
	X(uint64_t, nla_get_u64, (const struct nlattr *a), (a)) \
	X(int, nla_put_string, (struct nl_msg *a, int b, const char *c), (a, b, c)) \
	X(size_t, nla_strlcpy, (char *a, const struct nlattr *b, size_t c), (a, b, c)) \
	X(void, nlmsg_free, (struct nl_msg *a), (a)) \
	X(struct nlmsghdr *, nlmsg_hdr, (struct nl_msg *a), (a)) \
	X(int, nlmsg_ok, (const struct nlmsghdr *a, int b), (a, b)) \
	X(int, nlmsg_parse, \
	  (struct nlmsghdr *a, int b, struct nlattr **c, int d, const struct nla_policy *e), \
	  (a, b, c, d, e))

/* These came with rdma-core 28 to 35. The last column stands in for one that is missing. */
#define OPTIONALS(X) \
	X(int, _ibv_query_gid_ex, \
	  (struct ibv_context *a, uint32_t b, uint32_t c, struct ibv_gid_entry *d, uint32_t e, size_t f), \
	  (a, b, c, d, e, f), EOPNOTSUPP) \
	X(int, ibv_get_device_index, (struct ibv_device *a), (a), -1) \
	X(enum ibv_fork_status, ibv_is_fork_initialized, (void), (), IBV_FORK_DISABLED) \
	X(int, ibv_query_ece, (struct ibv_qp *a, struct ibv_ece *b), (a, b), EOPNOTSUPP) \
	X(int, ibv_set_ece, (struct ibv_qp *a, struct ibv_ece *b), (a, b), EOPNOTSUPP) \
	X(struct ibv_mr *, ibv_reg_mr_iova2, \
	  (struct ibv_pd *a, void *b, size_t c, uint64_t d, unsigned e), \
	  (a, b, c, d, e), ibv_reg_mr(a, b, c, (int)e))
/* clang-format on */

/* NOLINTBEGIN(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */

/* Two threads that load at once store the same values. */
static struct {
#define MEMBER(type, name, ...) __typeof__(name) *_Atomic name;
	LOADERS(MEMBER)
	FOLLOWERS(MEMBER)
	OPTIONALS(MEMBER)
} real;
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

/* It stops at the first that is missing, so that dlerror() names that one. */
static void *find(void *library, const char *name, bool *found)
{
	void *function = *found ? dlsym(library, name) : NULL;

	*found = function;
	return function;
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

#define FIND(type, name, parameters, arguments)                                                    \
	real.name = (__typeof__(name) *)find(*#name == 'n' ? netlink : verbs, #name, &found);
	LOADERS(FIND)
	FOLLOWERS(FIND)
	if (found) {
#define TRY(type, name, ...) real.name = (__typeof__(name) *)dlsym(verbs, #name);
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

#define LOADER(type, name, parameters, arguments)                                                  \
	type name parameters                                                                       \
	{                                                                                          \
		type result = loaded || load() ? atomic_load(&real.name) arguments : NULL;         \
		quiet_verbs();                                                                     \
		return result;                                                                     \
	}

#define FOLLOWER(type, name, parameters, arguments)                                                \
	type name parameters                                                                       \
	{                                                                                          \
		return atomic_load(&real.name) arguments;                                          \
	}

#define OPTIONAL(type, name, parameters, arguments, otherwise)                                     \
	type name parameters                                                                       \
	{                                                                                          \
		return real.name ? atomic_load(&real.name) arguments : otherwise;                  \
	}

LOADERS(LOADER)
OPTIONALS(OPTIONAL)
FOLLOWERS(FOLLOWER)

/* NOLINTEND(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */
