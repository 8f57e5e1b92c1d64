/*
 * libibverbs and libnl are loaded when a connection first needs them. Linking them would add about
 * a millisecond to every program's start, and put their names among the program's own.
 *
 * These stand in for their functions. Each of those takes at most six integers or pointers and
 * returns one or nothing, so one type of call serves all. If the libraries cannot be loaded, the
 * two functions from which all others' arguments come return NULL, which reads as "no device".
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/log.h"

/* clang-format off */
#define LATE_FUNCTIONS(X) \
	X(_ibv_query_gid_ex) X(ibv_ack_async_event) X(ibv_ack_cq_events) X(ibv_alloc_pd) \
	X(ibv_attach_mcast) X(ibv_close_device) X(ibv_create_ah) X(ibv_create_comp_channel) \
	X(ibv_create_cq) X(ibv_create_qp) X(ibv_create_srq) X(ibv_dealloc_pd) X(ibv_dereg_mr) \
	X(ibv_destroy_ah) X(ibv_destroy_comp_channel) X(ibv_destroy_cq) X(ibv_destroy_qp) \
	X(ibv_destroy_srq) X(ibv_detach_mcast) X(ibv_free_device_list) X(ibv_get_async_event) \
	X(ibv_get_cq_event) X(ibv_get_device_guid) X(ibv_get_device_index) X(ibv_get_device_list) \
	X(ibv_get_device_name) X(ibv_modify_qp) X(ibv_open_device) X(ibv_query_device) \
	X(ibv_query_ece) X(ibv_query_gid) X(ibv_query_pkey) X(ibv_query_port) X(ibv_query_srq) \
	X(ibv_reg_mr) X(ibv_reg_mr_iova2) X(ibv_set_ece) X(ibv_wc_status_str) \
	X(nla_get_u64) X(nla_put_string) X(nla_strlcpy) X(nlmsg_alloc_simple) X(nlmsg_free) \
	X(nlmsg_hdr) X(nlmsg_ok) X(nlmsg_parse)
/* clang-format on */

typedef long any_function(long, long, long, long, long, long);

enum {
#define NUMBER(name) NUMBER_OF_##name,
	LATE_FUNCTIONS(NUMBER) FUNCTION_COUNT
};

/* Two threads that load at once store the same values. */
static any_function *_Atomic functions[FUNCTION_COUNT];
static _Atomic bool loaded;

static bool load(void)
{
#define NAME(name) #name,
	static const char *const names[] = {LATE_FUNCTIONS(NAME)};
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	void *netlink = verbs ? dlopen("libnl-3.so.200", RTLD_NOW | RTLD_LOCAL) : NULL;
	size_t found = 0;

	for (; netlink && found < FUNCTION_COUNT; found++) {
		any_function *function =
			dlsym(names[found][0] == 'n' ? netlink : verbs, names[found]);

		if (!function)
			break;
		functions[found] = function;
	}
	if (found == FUNCTION_COUNT) {
		loaded = true;
		return true;
	}
	const char *cause = dlerror();
	log_info("verbs cannot be used: %s", cause);
	errno = ENODEV;
	return false;
}

#define STAND_IN(name)                                                                             \
	any_function stand_in_##name __asm__(#name);                                               \
	long stand_in_##name(long a, long b, long c, long d, long e, long f)                       \
	{                                                                                          \
		return loaded || load() ? functions[NUMBER_OF_##name](a, b, c, d, e, f) : 0;       \
	}

LATE_FUNCTIONS(STAND_IN)
