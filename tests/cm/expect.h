/* Assertions that the connection manager's tests share. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>

#include "support/suite.h"

#define EVENT_TIMEOUT_MS 20000

#define expect_ok(call) ck_assert_msg((call) == 0, "%s: %s", #call, strerror(errno))

#define expect_errno(call, error)                                                                  \
	do {                                                                                       \
		errno = 0;                                                                         \
		int result_ = (call), errno_ = errno;                                              \
		ck_assert_msg(result_ == -1 && errno_ == (error), "%s gave %d (%s), not %s",       \
			      #call, result_, strerror(errno_), #error);                           \
	} while (0)

static inline bool has_event(struct rdma_event_channel *channel, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

/* The caller acknowledges it. */
static inline struct rdma_cm_event *take_event(struct rdma_event_channel *channel,
					       enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = NULL;

	ck_assert_msg(has_event(channel, EVENT_TIMEOUT_MS), "no %s", rdma_event_str(type));
	expect_ok(rdma_get_cm_event(channel, &event));
	ck_assert_msg(event->event == type, "%s (%d), not %s", rdma_event_str(event->event),
		      event->status, rdma_event_str(type));
	return event;
}

/* Returns its status. */
static inline int expect_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = take_event(id->channel, type);
	int status = event->status;

	ck_assert_ptr_eq(event->id, id);
	expect_ok(rdma_ack_cm_event(event));
	return status;
}

static inline struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	ck_assert_msg(channel, "no channel: %s", strerror(errno));
	return channel;
}

/* On a channel of its own. */
static inline struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id = NULL;

	expect_ok(rdma_create_id(new_channel(), &id, NULL, space));
	return id;
}

static inline void destroy_with_channel(struct rdma_cm_id *id)
{
	struct rdma_event_channel *channel = id->channel;

	rdma_destroy_ep(id);
	rdma_destroy_event_channel(channel);
}

static inline struct ibv_qp_init_attr small_qp(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){.cap = {8, 8, 2, 2, 0}, .qp_type = type, .sq_sig_all = 1};
}

static inline void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = small_qp(id->qp_type);

	expect_ok(rdma_create_qp(id, NULL, &attr));
}

/* Valid until the call after next. The port is in network byte order. */
static inline struct sockaddr *ip(const char *text, __be16 port)
{
	static _Thread_local union {
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} slots[2];
	static _Thread_local int turn;
	struct sockaddr_in *v4 = &slots[turn ^= 1].v4;
	struct sockaddr_in6 *v6 = &slots[turn].v6;

	ck_assert_msg(text, "the test needs the address of an RDMA device");
	*v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = port};
	if (inet_pton(AF_INET6, text, &v6->sin6_addr) == 1)
		return (struct sockaddr *)v6;
	v4->sin_family = AF_INET;
	ck_assert_int_eq(inet_pton(AF_INET, text, &v4->sin_addr), 1);
	return (struct sockaddr *)v4;
}

static inline void expect_address(const struct sockaddr *address, const struct sockaddr *expected)
{
	ck_assert_ptr_nonnull(address);
	ck_assert_mem_eq(address, expected,
			 expected->sa_family == AF_INET ? offsetof(struct sockaddr_in, sin_zero)
							: sizeof(struct sockaddr_in6));
}

static inline void resolve(struct rdma_cm_id *id, struct sockaddr *destination)
{
	expect_ok(rdma_resolve_addr(id, NULL, destination, EVENT_TIMEOUT_MS));
	expect_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	expect_ok(rdma_resolve_route(id, EVENT_TIMEOUT_MS));
	expect_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

/* A case for each test, with time enough for the lab. */
#define SUITE_OF(title, ...)                                                                       \
	Suite *test_suite(void)                                                                    \
	{                                                                                          \
		const TTest *tests[] = {__VA_ARGS__};                                              \
		Suite *suite = suite_create(title);                                                \
		for (size_t at = 0; at < sizeof(tests) / sizeof(tests[0]); at++) {                 \
			TCase *single = tcase_create(tests[at]->name);                             \
			tcase_set_timeout(single, 60);                                             \
			tcase_add_test(single, tests[at]);                                         \
			suite_add_tcase(suite, single);                                            \
		}                                                                                  \
		return suite;                                                                      \
	}
