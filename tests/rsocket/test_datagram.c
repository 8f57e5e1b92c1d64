/* Datagram rsockets. */
#include <pthread.h>

#include "fixture.h"

#define ROUNDS 100

static void send_to(int fd, const void *bytes, size_t size, struct place to)
{
	ck_assert_int_eq(rsendto(fd, bytes, size, 0, &to.any, to.length), size);
}

static void *echo(void *argument)
{
	int fd = *(int *)argument;
	char bytes[2048];
	ssize_t size;

	do {
		struct place from = {.length = sizeof(from.v6)};

		size = rrecvfrom(fd, bytes, sizeof(bytes), 0, &from.any, &from.length);
		ck_assert_int_ge(size, 0);
		send_to(fd, bytes, size, from);
	} while (size);
	return NULL;
}

static void exchange(int client, struct place service, size_t size, int round)
{
	unsigned char sent[2048], got[2048];
	struct place from = {.length = sizeof(from.v6)};

	fill_pattern(sent, size, round);
	send_to(client, sent, size, service);
	await(client, POLLIN);
	ck_assert_int_eq(rrecvfrom(client, got, sizeof(got), 0, &from.any, &from.length), size);
	ck_assert(memcmp(got, sent, size) == 0);
	ck_assert_mem_eq(&from.any, &service.any, service.length);
}

/* The server binds IPv4, IPv6, and then the wildcard for both. */
START_TEST(datagrams_come_back_whole)
{
	struct place service = here(_i == 1 ? AF_INET6 : AF_INET);
	int server = bound_socket(SOCK_DGRAM, _i == 2 ? place_at("::", 0) : service);
	int client = rsocket(service.any.sa_family, SOCK_DGRAM, 0);
	long packets = on_verbs() ? device_packets() : 0;
	pthread_t thread;

	service.v4.sin_port = name_of(server).v4.sin_port;
	assert_ok(pthread_create(&thread, NULL, echo, &server));
	/* iWARP has no datagrams. */
	bool by_device = on_verbs() && !on_iwarp();
	for (int i = 0; by_device && i < 500 && device_packets() - packets < 10; i++) {
		exchange(client, service, 1, i);
		usleep(10000);
	}
	for (int round = 0; round < ROUNDS; round++)
		exchange(client, service, 1 + round * 20, round);
	exchange(client, service, 0, 0);
	pthread_join(thread, NULL);
	if (by_device)
		assert_device_sends(packets, ROUNDS);
	assert_ok(rclose(client));
	assert_ok(rclose(server));
}

START_TEST(a_datagram_can_be_peeked_at_and_cut)
{
	int server = bound_socket(SOCK_DGRAM, here(AF_INET));
	int client = rsocket(AF_INET, SOCK_DGRAM, 0);
	struct place service = name_of(server);
	char got[8] = "";
	struct msghdr message = {.msg_iov = &(struct iovec){got, 2}, .msg_iovlen = 1};

	assert_fails(rwrite(client, "x", 1), EDESTADDRREQ);
	assert_fails(rrecv(server, got, 1, MSG_DONTWAIT), EAGAIN);
	assert_fails(rlisten(server, 1), EOPNOTSUPP);
	ck_assert_int_eq(events_now(server), POLLOUT);
	assert_ok(rconnect(client, &service.any, service.length));
	ck_assert_int_eq(rwritev(client, (struct iovec[]){{"ab", 2}, {"cde", 3}}, 2), 5);
	ck_assert_int_eq(rrecv(server, got, 1, MSG_PEEK | MSG_TRUNC), 5);
	ck_assert_int_eq(rrecvmsg(server, &message, 0), 2);
	ck_assert_int_eq(message.msg_flags, MSG_TRUNC);
	ck_assert_str_eq(got, "ab");
	send_text(client, "next");
	ck_assert_int_eq(rread(server, got, sizeof(got)), 4);
	ck_assert_str_eq(got, "next");
}

START_TEST(an_empty_name_is_none)
{
	int server = bound_socket(SOCK_DGRAM, here(AF_INET));
	int client = rsocket(AF_INET, SOCK_DGRAM, 0);
	struct place service = name_of(server), from;
	char byte = 'x';
	struct msghdr message = {
		.msg_name = &from.any, .msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1};

	assert_ok(rconnect(client, &service.any, service.length));
	ck_assert_int_eq(rsendmsg(client, &message, 0), 1);
	expect_text(server, "x");
	assert_ok(rshutdown(client, SHUT_RD));
	message.msg_namelen = sizeof(from.v6);
	ck_assert_int_eq(rrecvmsg(client, &message, 0), 0);
	ck_assert_uint_eq(message.msg_namelen, 0);
}

START_TEST(a_closed_port_refuses)
{
	int server = bound_socket(SOCK_DGRAM, here(AF_INET));
	int client = rsocket(AF_INET, SOCK_DGRAM, 0);
	struct place service = name_of(server);
	char byte;

	assert_ok(rclose(server));
	assert_ok(rconnect(client, &service.any, service.length));
	send_text(client, "x");
	assert_fails(rread(client, &byte, 1), ECONNREFUSED);
}

START_TEST(a_set_sees_datagrams)
{
	int server = bound_socket(SOCK_DGRAM, here(AF_INET));
	int client = rsocket(AF_INET, SOCK_DGRAM, 0), set = repoll_create(0);
	struct epoll_event event = {.events = EPOLLIN | EPOLLET};

	assert_ok(repoll_ctl(set, EPOLL_CTL_ADD, server, &event));
	for (int i = 0; i < 5; i++) {
		ck_assert_int_eq(repoll_wait(set, &event, 1, 10), 0);
		send_to(client, "x", 1, name_of(server));
		ck_assert_int_eq(repoll_wait(set, &event, 1, PATIENCE), 1);
		expect_text(server, "x");
	}
}

#ifndef ON_KERNEL
START_TEST(the_udp_header_is_the_wires)
{
	static const char header[] = "UUUU\x04\x00\x10\x00\0\0\0\0\0\0\0\0";
	static char largest[2033];
	int ours = bound_socket(SOCK_DGRAM, here(AF_INET)), plain = socket(AF_INET, SOCK_DGRAM, 0);
	struct place to = name_of(ours), from = {.length = sizeof(from.v6)};
	char packet[2048];

	/* A wrong tag, version, operation and length, and then a good one. */
	for (int i = 3; i <= 7; i++) {
		memcpy(packet, header, sizeof(header));
		packet[i] ^= (char)(i < 7 ? 2 : 0);
		packet[16] = (char)('0' + i);
		ck_assert_int_eq(sendto(plain, packet, 17, 0, &to.any, to.length), 17);
	}
	ck_assert_int_eq(rrecvfrom(ours, packet, sizeof(packet), 0, &from.any, &from.length), 1);
	ck_assert_int_eq(packet[0], '7');

	assert_fails(rsendto(ours, largest, 2033, 0, &from.any, from.length), EMSGSIZE);
	send_to(ours, largest, 2032, from);
	ck_assert_int_eq(recv(plain, packet, sizeof(packet), MSG_TRUNC), 2048);
	ck_assert_mem_eq(packet, header, 8);
}
#endif

void add_datagram_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "datagram");

	tcase_add_loop_test(tests, datagrams_come_back_whole, 0, 3);
	tcase_add_test(tests, a_datagram_can_be_peeked_at_and_cut);
	tcase_add_test(tests, an_empty_name_is_none);
	tcase_add_test(tests, a_closed_port_refuses);
	tcase_add_test(tests, a_set_sees_datagrams);
#ifndef ON_KERNEL
	tcase_add_test(tests, the_udp_header_is_the_wires);
#endif
}
