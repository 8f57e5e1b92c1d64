/* Calls give what the system's librdmacm gives, on a machine with RDMA or without. */
#include <dlfcn.h>
#include <infiniband/ib.h>
#include <stdlib.h>

#include "cm/expect.h"

static void *find(const char *name)
{
	void *library = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_LOCAL);

	ck_assert_msg(library, "%s", dlerror());
	return dlsym(library, name);
}

#define THEIRS(function) ((__typeof__(&(function)))find(#function))

/* `failed` is an expression of the call's `result`. */
#define expect_same(failed, function, ...)                                                         \
	do {                                                                                       \
		int errors[2];                                                                     \
		__typeof__(&(function)) both[] = {function, THEIRS(function)};                     \
		ck_assert(both[0] != both[1]);                                                     \
		for (int at_ = 0; at_ < 2; at_++) {                                                \
			__auto_type result = both[at_](__VA_ARGS__);                               \
			errors[at_] = (failed) ? errno : 0;                                        \
		}                                                                                  \
		ck_assert_msg(errors[0] == errors[1], "%s: %d, not %d", #function, errors[0],      \
			      errors[1]);                                                          \
	} while (0)

START_TEST(the_first_calls_fail_or_work_alike)
{
	static struct rdma_cm_id *ids[4];
	static struct rdma_addrinfo *infos[2];
	static void *kept[4];
	struct rdma_addrinfo passive = {
		.ai_flags = RAI_PASSIVE,
		.ai_port_space = RDMA_PS_TCP,
		.ai_qp_type = IBV_QPT_RC,
		.ai_src_len = sizeof(struct sockaddr_in),
		.ai_src_addr = ip("0.0.0.0", 0),
	};
	int counts[2] = {-1, -1};

	expect_same(!(kept[at_] = result), rdma_create_event_channel);
	expect_same(!(kept[2 + at_] = result), rdma_get_devices, &counts[at_]);
	ck_assert_int_eq(counts[0], counts[1]);
	expect_same(result, rdma_create_id, NULL, &ids[at_], NULL, RDMA_PS_TCP);
	expect_same(result, rdma_create_ep, &ids[2 + at_], &passive, NULL, NULL);
	expect_same(result, rdma_getaddrinfo, "127.0.0.1", "1", NULL, &infos[at_]);
	expect_same(result, rdma_getaddrinfo, NULL, NULL, NULL, &infos[at_]);
	expect_same(result, rdma_ack_cm_event, NULL);
}
END_TEST

START_TEST(events_have_the_same_names)
{
	for (int type = 0; type <= RDMA_CM_EVENT_TIMEWAIT_EXIT; type++)
		ck_assert_str_eq(rdma_event_str(type), THEIRS(rdma_event_str)(type));
	ck_assert_str_eq(rdma_event_str(-1), THEIRS(rdma_event_str)(-1));
	ck_assert_str_eq(rdma_event_str(RDMA_CM_EVENT_USER), "RDMA_CM_EVENT_USER");
}
END_TEST

static void describe(char *text, int code, const struct rdma_addrinfo *info)
{
	if (code) {
		sprintf(text, "error %d", code);
		return;
	}
	text += sprintf(text, "flags %d family %d qp %d space %d more %d from ", info->ai_flags,
			info->ai_family, info->ai_qp_type, info->ai_port_space, !!info->ai_next);
	for (size_t at = 0; at < info->ai_src_len; at++)
		text += sprintf(text, "%02x", ((uint8_t *)info->ai_src_addr)[at]);
	text += sprintf(text, " to ");
	for (size_t at = 0; at < info->ai_dst_len; at++)
		text += sprintf(text, "%02x", ((uint8_t *)info->ai_dst_addr)[at]);
}

START_TEST(lookups_agree)
{
	const int native = RAI_FAMILY | RAI_NUMERICHOST;
	const struct {
		const char *node, *service;
		int flags, family, qp_type, space;
	} cases[] = {
		{"192.0.2.7", "80", 0, 0, 0, 0},
		{"192.0.2.7", NULL, RAI_NUMERICHOST, 0, 0, RDMA_PS_TCP},
		{"192.0.2.7", "80", 0, 0, 0, RDMA_PS_UDP},
		{"192.0.2.7", "80", 0, 0, IBV_QPT_UD, 0},
		{"192.0.2.7", "80", 0, 0, IBV_QPT_UD, RDMA_PS_TCP},
		{"192.0.2.7", "80", 0, 0, IBV_QPT_UD, RDMA_PS_IB},
		{"192.0.2.7", "80", 0, 0, IBV_QPT_XRC_SEND, RDMA_PS_IB},
		{"192.0.2.7", "80", 0, 0, 0, RDMA_PS_IPOIB},
		{"192.0.2.7", "80", RAI_NUMERICHOST, AF_INET6, 0, 0},
		{"2001:db8::7", "80", RAI_NOROUTE, 0, 0, 0},
		{"2001:db8::7", "80", RAI_NUMERICHOST, AF_INET, 0, 0},
		{"2001:db8::7", "80", native, AF_INET, 0, 0},
		{NULL, "80", 0, 0, 0, 0},
		{NULL, "80", RAI_PASSIVE, 0, 0, RDMA_PS_TCP},
		{NULL, "80", RAI_PASSIVE, AF_INET6, 0, 0},
		{NULL, "80", RAI_PASSIVE | RAI_FAMILY, AF_INET6, 0, 0},
		{NULL, "80", RAI_PASSIVE, AF_IB, 0, RDMA_PS_IB},
		{"fe80::7", "80", native, AF_IB, 0, RDMA_PS_TCP},
		{"fe80::7", "80", RAI_NUMERICHOST, AF_IB, 0, RDMA_PS_IB},
		{"fe80::7", "80", 0, AF_IB, 0, RDMA_PS_IB},
		{"fe80::7", NULL, native | RAI_PASSIVE, AF_IB, 0, RDMA_PS_IB},
		{"192.0.2.7", "80", 0, AF_IB, 0, RDMA_PS_TCP},
		{"no address", "80", RAI_NUMERICHOST, 0, 0, 0},
		{"192.0.2.7", "no service", 0, 0, 0, 0},
	};
	int differences = 0;

	for (size_t at = 0; at < sizeof(cases) / sizeof(cases[0]); at++) {
		struct rdma_addrinfo *info[2] = {0}, hints = {
							     .ai_flags = cases[at].flags,
							     .ai_family = cases[at].family,
							     .ai_qp_type = cases[at].qp_type,
							     .ai_port_space = cases[at].space,
						     };
		char texts[2][512];

		for (int who = 0; who < 2; who++) {
			int code = (who ? THEIRS(rdma_getaddrinfo) : rdma_getaddrinfo)(
				cases[at].node, cases[at].service, &hints, &info[who]);

			describe(texts[who], code, info[who]);
			if (!code)
				(who ? THEIRS(rdma_freeaddrinfo) : rdma_freeaddrinfo)(info[who]);
		}
		if (strcmp(texts[0], texts[1]) != 0) {
			fprintf(stderr, "case %zu\nours:   %s\ntheirs: %s\n", at, texts[0],
				texts[1]);
			differences++;
		}
	}
	ck_assert_int_eq(differences, 0);
}
END_TEST

SUITE_OF("like-system", the_first_calls_fail_or_work_alike, events_have_the_same_names,
	 lookups_agree)
