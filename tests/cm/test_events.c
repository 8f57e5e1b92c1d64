/* Channels, acknowledgements, migration and the library's own events, on the real kernel. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "cm/pair.h"

#define WRITERS 3
#define EVENTS_EACH 50

static void expect_user_event(struct rdma_cm_id *id, int status, uint64_t arg)
{
	struct rdma_cm_event *event = take_event(id->channel, RDMA_CM_EVENT_USER);

	ck_assert_ptr_eq(event->id, id);
	ck_assert_int_eq(event->status, status);
	ck_assert_uint_eq(event->param.arg, arg);
	rdma_ack_cm_event(event);
}

START_TEST(user_events_come_in_order_through_the_descriptor)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_cm_event *event;

	fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
	expect_errno(rdma_get_cm_event(id->channel, &event), EAGAIN);
	for (int at = 0; at < 20; at++)
		expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, -at, UINT64_MAX - at));
	for (int at = 0; at < 20; at++)
		expect_user_event(id, -at, UINT64_MAX - at);
	ck_assert(!has_event(id->channel, 0));
	expect_errno(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);

	/* The id itself is untouched, and its unread events go with it. */
	ck_assert_ptr_null(id->verbs);
	resolve(id, ip(HERE, htons(1)));
	struct rdma_event_channel *channel = id->channel;
	expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 0, 0));
	expect_ok(rdma_destroy_id(id));
	ck_assert(!has_event(channel, 0));
	rdma_destroy_event_channel(channel);
}
END_TEST

START_TEST(a_request_takes_user_events_before_it_is_accepted)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);

	add_qp(pair.client);
	expect_ok(rdma_connect(pair.client, NULL));
	rdma_ack_cm_event(take_request(&pair));
	expect_ok(rdma_write_cm_event(pair.server, RDMA_CM_EVENT_USER, 1, 2));
	expect_user_event(pair.server, 1, 2);
	destroy_pair(&pair);
}
END_TEST

static void *write_events(void *id)
{
	for (int at = 0; at < EVENTS_EACH; at++)
		expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 0, 1));
	return NULL;
}

static atomic_int events_read;

/* Until an event with no argument. */
static void *read_events(void *channel)
{
	for (uint64_t arg = 1; arg; events_read += (int)arg) {
		struct rdma_cm_event *event = NULL;

		expect_ok(rdma_get_cm_event(channel, &event));
		arg = event->param.arg;
		rdma_ack_cm_event(event);
	}
	return NULL;
}

START_TEST(threads_write_and_read_at_once)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	pthread_t writers[WRITERS], readers[WRITERS];

	for (int at = 0; at < WRITERS; at++) {
		pthread_create(&readers[at], NULL, read_events, id->channel);
		pthread_create(&writers[at], NULL, write_events, id);
	}
	for (int at = 0; at < WRITERS; at++)
		pthread_join(writers[at], NULL);
	for (int at = 0; at < WRITERS; at++)
		expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 0, 0));
	for (int at = 0; at < WRITERS; at++)
		pthread_join(readers[at], NULL);
	ck_assert_int_eq(events_read, WRITERS * EVENTS_EACH);
	destroy_with_channel(id);
}
END_TEST

START_TEST(a_waiting_thread_can_be_cancelled)
{
	struct rdma_event_channel *channel = new_channel();
	pthread_t thread;
	void *result;

	pthread_create(&thread, NULL, read_events, channel);
	usleep(50000);
	pthread_cancel(thread);
	pthread_join(thread, &result);
	ck_assert_ptr_eq(result, PTHREAD_CANCELED);
	rdma_destroy_event_channel(channel);
}
END_TEST

static atomic_bool acknowledged;

static void *acknowledge_late(void *event)
{
	usleep(100000);
	acknowledged = true;
	rdma_ack_cm_event(event);
	return NULL;
}

START_TEST(destroying_and_migrating_wait_for_acknowledgements)
{
	struct rdma_event_channel *first = new_channel(), *second = new_channel();

	for (int variant = 0; variant < 4; variant++) {
		bool from_user = variant & 1, migrating = variant & 2;
		struct rdma_cm_id *id = NULL;
		pthread_t thread;

		acknowledged = false;
		expect_ok(rdma_create_id(first, &id, NULL, RDMA_PS_TCP));
		expect_ok(from_user ? rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 0, 0)
				    : rdma_resolve_addr(id, NULL, ip(HERE, 0), EVENT_TIMEOUT_MS));
		pthread_create(&thread, NULL, acknowledge_late,
			       take_event(first, from_user ? RDMA_CM_EVENT_USER
							   : RDMA_CM_EVENT_ADDR_RESOLVED));
		expect_ok(migrating ? rdma_migrate_id(id, second) : rdma_destroy_id(id));
		ck_assert(acknowledged);
		pthread_join(thread, NULL);
		if (migrating)
			expect_ok(rdma_destroy_id(id));
	}
	rdma_destroy_event_channel(first);
	rdma_destroy_event_channel(second);
}
END_TEST

START_TEST(migration_takes_unread_events_along)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_event_channel *first = id->channel, *second = new_channel();

	expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 3, 4));
	expect_ok(rdma_migrate_id(id, second));
	ck_assert(id->channel == second && !has_event(first, 0));
	expect_user_event(id, 3, 4);

	expect_ok(rdma_migrate_id(id, NULL));
	expect_errno(rdma_migrate_id(id, NULL), EINVAL);
	expect_ok(rdma_resolve_addr(id, NULL, ip(HERE, 0), EVENT_TIMEOUT_MS));
	ck_assert_int_eq(id->event->event, RDMA_CM_EVENT_ADDR_RESOLVED);

	int own = id->channel->fd;
	expect_ok(rdma_migrate_id(id, first));
	ck_assert_ptr_null(id->event);
	expect_errno(fcntl(own, F_GETFD), EBADF);
	expect_errno(rdma_get_request(id, &(struct rdma_cm_id *){NULL}), EINVAL);
	expect_ok(rdma_resolve_route(id, EVENT_TIMEOUT_MS));
	expect_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	destroy_with_channel(id);
	rdma_destroy_event_channel(second);
}
END_TEST

START_TEST(a_lookup_is_announced_and_collected_once)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_addrinfo *info = NULL, numeric = {.ai_flags = RAI_NUMERICHOST};

	expect_errno(rdma_query_addrinfo(id, &info), ENOENT);
	expect_errno(rdma_resolve_addrinfo(id, "no address", "80", &numeric), ENOENT);
	ck_assert(!has_event(id->channel, 0));
	expect_ok(rdma_resolve_addrinfo(id, HERE, "80", NULL));
	expect_errno(rdma_resolve_addrinfo(id, HERE, "81", NULL), EBUSY);
	ck_assert_int_eq(expect_event(id, RDMA_CM_EVENT_ADDRINFO_RESOLVED), 0);
	expect_ok(rdma_query_addrinfo(id, &info));
	expect_address(info->ai_dst_addr, ip(HERE, htons(80)));
	rdma_freeaddrinfo(info);
	expect_errno(rdma_query_addrinfo(id, &info), ENOENT);

	struct rdma_event_channel *channel = id->channel;
	expect_ok(rdma_migrate_id(id, NULL));
	expect_ok(rdma_resolve_addrinfo(id, HERE, "81", NULL));
	ck_assert_int_eq(id->event->event, RDMA_CM_EVENT_ADDRINFO_RESOLVED);
	expect_ok(rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
}
END_TEST

SUITE_OF("events", user_events_come_in_order_through_the_descriptor,
	 a_request_takes_user_events_before_it_is_accepted, threads_write_and_read_at_once,
	 a_waiting_thread_can_be_cancelled, destroying_and_migrating_wait_for_acknowledgements,
	 migration_takes_unread_events_along, a_lookup_is_announced_and_collected_once)
