/* Binding, listening, connecting, names and options. */
#include <pthread.h>

#include "fixture.h"

static struct place peer_of(int fd)
{
	struct place place = {.length = sizeof(place.v6)};

	assert_ok(rgetpeername(fd, &place.any, &place.length));
	return place;
}

static void assert_same(struct place a, struct place b)
{
	ck_assert_int_eq(a.length, b.length);
	ck_assert_mem_eq(&a.any, &b.any, a.length);
}

static struct place with_port(struct place place, int port)
{
	place.v4.sin_port = htons(port);
	return place;
}

START_TEST(both_ends_agree_on_the_names)
{
	int family = _i ? AF_INET6 : AF_INET;
	int listener = listener_at(place_at(_i ? "::" : "0.0.0.0", 0));
	struct place service = with_port(here(family), port_of(name_of(listener)));
	struct place from = {.length = sizeof(from.v6)};
	int client = client_of(service);
	int server = raccept(listener, &from.any, &from.length);

	ck_assert_int_ne(port_of(from), 0);
	assert_same(from, name_of(client));
	assert_same(from, peer_of(server));
	assert_same(service, peer_of(client));
	assert_same(service, name_of(server));
	send_text(client, "hello");
	expect_text(server, "hello");

	from = (struct place){.length = 2};
	assert_ok(rgetsockname(server, &from.any, &from.length));
	ck_assert_int_eq(from.length, service.length);
	ck_assert_int_eq(port_of(from), 0);
}

START_TEST(a_dual_stack_listener_sees_mapped_addresses)
{
	int listener = listener_at(place_at("::", 0));
	int client = client_of(with_port(here(AF_INET), port_of(name_of(listener))));
	int server = raccept(listener, NULL, NULL);
	struct place from = peer_of(server), own = name_of(client);

	ck_assert(IN6_IS_ADDR_V4MAPPED(&from.v6.sin6_addr));
	ck_assert_uint_eq(from.v6.sin6_addr.s6_addr32[3], own.v4.sin_addr.s_addr);

	client = client_of(name_of(server));
	assert_same(peer_of(client), name_of(server));
}

START_TEST(an_ipv6_only_listener_refuses_ipv4)
{
	int listener = rsocket(AF_INET6, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0);
	struct place place = place_at("::", 0);

	set_number(listener, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	assert_ok(rbind(listener, &place.any, place.length));
	assert_ok(rlisten(listener, 1));
	place = with_port(here(AF_INET), port_of(name_of(listener)));
	assert_fails(rconnect(client, &place.any, place.length), ECONNREFUSED);
	listener_at(place_at("0.0.0.0", port_of(place)));
	assert_ok(rconnect(client, &place.any, place.length));
}

START_TEST(a_bound_client_keeps_its_port)
{
	int listener = listener_at(here(AF_INET));
	int client = bound_socket(SOCK_STREAM, here(AF_INET));
	struct place service = name_of(listener), own = name_of(client);

	assert_ok(rconnect(client, &service.any, service.length));
	assert_same(peer_of(raccept(listener, NULL, NULL)), own);
}

START_TEST(overlapping_binds_conflict)
{
	const struct place places[] = {here(AF_INET), place_at("0.0.0.0", 0), place_at("::", 0)};
	int first = listener_at(places[_i / 3]);
	struct place place = with_port(places[_i % 3], port_of(name_of(first)));
	int second = rsocket(place.any.sa_family, SOCK_STREAM, 0);

	assert_fails(rbind(second, &place.any, place.length), EADDRINUSE);
	assert_ok(rclose(first));
	assert_ok(rbind(second, &place.any, place.length));
	assert_fails(rbind(second, &place.any, place.length), EINVAL);
}

START_TEST(a_nonblocking_connect_ends_later)
{
	int listener = listener_at(here(AF_INET));
	int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	struct place service = name_of(listener);

	assert_fails(rconnect(client, &service.any, service.length), EINPROGRESS);
	ck_assert_int_ne(port_of(name_of(client)), 0);
	await(client, POLLOUT);
	ck_assert_int_eq(get_number(client, SOL_SOCKET, SO_ERROR), 0);
	assert_ok(rconnect(client, &service.any, service.length));
	assert_fails(rconnect(client, &service.any, service.length), EISCONN);
	await(listener, POLLIN);
}

START_TEST(a_nonblocking_refusal_is_reported_once)
{
	struct place service = name_of(bound_socket(SOCK_STREAM, here(AF_INET)));
	int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);

	assert_fails(rconnect(client, &service.any, service.length), EINPROGRESS);
	await(client, POLLOUT | POLLERR | POLLHUP);
	ck_assert_int_eq(get_number(client, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
	ck_assert_int_eq(get_number(client, SOL_SOCKET, SO_ERROR), 0);
}

START_TEST(clients_wait_in_order_and_may_have_closed)
{
	int listener = listener_at(here(AF_INET));
	enum {
		CLIENTS = 12
	};

	for (int i = 0; i < CLIENTS; i++) {
		int client = client_of(name_of(listener));

		ck_assert_int_eq(rwrite(client, &(char){(char)i}, 1), 1);
		assert_ok(rclose(client));
	}
	for (int i = 0; i < CLIENTS; i++) {
		int server = raccept(listener, NULL, NULL);
		char got[2];

		ck_assert_int_eq(rrecv(server, got, 2, MSG_WAITALL), 1);
		ck_assert_int_eq(got[0], i);
		assert_ok(rclose(server));
	}
	assert_ok(rfcntl(listener, F_SETFL, O_NONBLOCK));
	assert_fails(raccept(listener, NULL, NULL), EAGAIN);
}

START_TEST(closing_a_listener_resets_its_queue)
{
	int listener = listener_at(here(AF_INET));
	int client = client_of(name_of(listener));
	char byte;

	await(listener, POLLIN);
	assert_ok(rclose(listener));
	assert_fails(rread(client, &byte, 1), ECONNRESET);
}

START_TEST(an_accept_with_a_bad_length_drops_its_client)
{
	int listener = listener_at(here(AF_INET));
	struct place from = {.length = (socklen_t)-1};
	socklen_t *volatile length = _i ? NULL : &from.length;
	char byte;

	assert_ok(rfcntl(listener, F_SETFL, O_NONBLOCK));
	assert_fails(raccept(listener, &from.any, length), EAGAIN);
	int client = client_of(name_of(listener));
	await(listener, POLLIN);
	assert_fails(raccept(listener, &from.any, length), _i ? EFAULT : EINVAL);
	assert_fails(raccept(listener, NULL, NULL), EAGAIN);
	ck_assert_int_eq(rread(client, &byte, 1), 0);
}

static void *accept_in_vain(void *argument)
{
	assert_fails(raccept(*(int *)argument, NULL, NULL), EINVAL);
	return NULL;
}

START_TEST(shutdown_wakes_accept)
{
	int listener = listener_at(here(AF_INET));
	pthread_t acceptor;

	assert_ok(pthread_create(&acceptor, NULL, accept_in_vain, &listener));
	usleep(20000);
	assert_ok(rshutdown(listener, SHUT_RDWR));
	pthread_join(acceptor, NULL);
}

START_TEST(options_are_kept_and_inherited)
{
	int listener = listener_at(here(AF_INET));

	set_number(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_number(listener, IPPROTO_TCP, TCP_KEEPIDLE, 77);
	set_number(listener, IPPROTO_TCP, TCP_NODELAY, 1);
	set_number(listener, SOL_SOCKET, SO_RCVBUF, 32768);
	ck_assert_int_eq(get_number(listener, SOL_SOCKET, SO_ACCEPTCONN), 1);
	client_of(name_of(listener));

	int server = raccept(listener, NULL, NULL);
	ck_assert_int_eq(get_number(server, SOL_SOCKET, SO_KEEPALIVE), 1);
	ck_assert_int_eq(get_number(server, IPPROTO_TCP, TCP_KEEPIDLE), 77);
	ck_assert_int_eq(get_number(server, IPPROTO_TCP, TCP_NODELAY), 1);
	ck_assert_int_eq(get_number(server, SOL_SOCKET, SO_RCVBUF), 65536);
	ck_assert_int_eq(get_number(server, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
	ck_assert_int_eq(get_number(server, SOL_SOCKET, SO_ACCEPTCONN), 0);
}

START_TEST(an_unconnected_socket_refuses_what_needs_a_peer)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	struct place place = name_of(fd);
	char byte;

	assert_same(place, place_at("0.0.0.0", 0));
	ck_assert_int_eq(events_now(fd), POLLOUT | POLLHUP);
	assert_fails(rread(fd, &byte, 1), ENOTCONN);
	assert_fails(rsend(fd, &byte, 1, MSG_NOSIGNAL), EPIPE);
	assert_fails(rgetpeername(fd, &place.any, &place.length), ENOTCONN);
	assert_fails(raccept(fd, NULL, NULL), EINVAL);
	assert_fails(rshutdown(fd, SHUT_RDWR), ENOTCONN);
	assert_fails(rlisten(connected_pair().client, 1), EINVAL);
}

START_TEST(bad_arguments_set_errno)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0), value = 1;
	struct place own = here(AF_INET), other = here(AF_INET6);
	struct place foreign = place_at("203.0.113.1", 0);
	void *volatile nothing = NULL;

	assert_fails(rsocket(AF_MAX, SOCK_STREAM, 0), EAFNOSUPPORT);
	assert_fails(rsocket(AF_INET, SOCK_RDM, 0), ESOCKTNOSUPPORT);
	assert_fails(rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP), EPROTONOSUPPORT);
	assert_fails(rbind(fd, (struct sockaddr *)nothing, own.length), EFAULT);
	assert_fails(rbind(fd, &own.any, 3), EINVAL);
	assert_fails(rbind(fd, &other.any, other.length), EAFNOSUPPORT);
	assert_fails(rbind(fd, &foreign.any, foreign.length), EADDRNOTAVAIL);
	assert_fails(rconnect(fd, (struct sockaddr *)nothing, own.length), EFAULT);
	assert_fails(rconnect(fd, &own.any, 3), EINVAL);
	assert_fails(rgetsockname(fd, &own.any, nothing), EFAULT);
	assert_fails(rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, nothing, sizeof(value)), EFAULT);
	assert_fails(rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, &value, 1), EINVAL);
	assert_fails(rsetsockopt(fd, SOL_SOCKET, 9999, &value, sizeof(value)), ENOPROTOOPT);
	assert_fails(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &value, nothing), EFAULT);
	assert_fails(rfcntl(fd, 9999), EINVAL);
}

void add_connection_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "connection");

	tcase_add_loop_test(tests, both_ends_agree_on_the_names, 0, 2);
	/* siw turns away an IPv4 client of an IPv6 listener. */
	if (!on_iwarp())
		tcase_add_test(tests, a_dual_stack_listener_sees_mapped_addresses);
	tcase_add_test(tests, an_ipv6_only_listener_refuses_ipv4);
	tcase_add_test(tests, a_bound_client_keeps_its_port);
	tcase_add_loop_test(tests, overlapping_binds_conflict, 0, 9);
	tcase_add_test(tests, a_nonblocking_connect_ends_later);
	tcase_add_test(tests, a_nonblocking_refusal_is_reported_once);
	tcase_add_test(tests, clients_wait_in_order_and_may_have_closed);
	tcase_add_test(tests, closing_a_listener_resets_its_queue);
	tcase_add_loop_test(tests, an_accept_with_a_bad_length_drops_its_client, 0, 2);
	tcase_add_test(tests, shutdown_wakes_accept);
	tcase_add_test(tests, options_are_kept_and_inherited);
	tcase_add_test(tests, an_unconnected_socket_refuses_what_needs_a_peer);
	tcase_add_test(tests, bad_arguments_set_errno);
}
