/* Whom an rsocket on this host believes. These need root, and make a network of their own. */
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/un.h>

#include "fixture.h"

#define NOBODY 65534
#define PRIVILEGED_PORT 80
#define ORDINARY_PORT 8080

static void enter_private_network(void)
{
	struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};

	unsetenv("RSPRELOAD_VIA");
	assert_ok(unshare(CLONE_NEWNET));
	assert_ok(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &loopback));
}

static socklen_t local_name(struct sockaddr_un *name, int port)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	return offsetof(struct sockaddr_un, sun_path) + 1 +
	       sprintf(name->sun_path + 1, "rsocket/%d/::ffff:127.0.0.1", port);
}

/* Another user's socket, under the name that a listener on the port would have. */
static int stranger_on(int port)
{
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct sockaddr_un name;
	socklen_t length = local_name(&name, port);

	assert_ok(bind(fd, (struct sockaddr *)&name, length));
	assert_ok(seteuid(NOBODY));
	assert_ok(listen(fd, 8));
	assert_ok(seteuid(0));
	return fd;
}

static void expect_to_get_nothing(int stranger)
{
	char byte;

	ck_assert_int_eq(read(accept(stranger, NULL, NULL), &byte, 1), 0);
}

START_TEST(a_privileged_port_needs_privilege)
{
	struct place place = place_at("127.0.0.1", PRIVILEGED_PORT);
	int listener = listener_at(place_at("127.0.0.2", PRIVILEGED_PORT));

	assert_ok(setuid(NOBODY));
	assert_fails(rbind(rsocket(AF_INET, SOCK_STREAM, 0), &place.any, place.length), EACCES);
	client_of(name_of(listener));
}

START_TEST(a_stranger_on_a_privileged_port_is_refused)
{
	struct place place = place_at("127.0.0.1", PRIVILEGED_PORT);
	int stranger = stranger_on(PRIVILEGED_PORT);

	assert_fails(rconnect(rsocket(AF_INET, SOCK_STREAM, 0), &place.any, place.length),
		     ECONNREFUSED);
	expect_to_get_nothing(stranger);
}

START_TEST(a_stranger_beside_a_tcp_listener_is_passed_over)
{
	struct place everywhere = place_at("0.0.0.0", ORDINARY_PORT);
	int tcp = socket(AF_INET, SOCK_STREAM, 0), listener = listener_at(everywhere);
	int stranger = stranger_on(ORDINARY_PORT);

	assert_ok(bind(tcp, &everywhere.any, everywhere.length));
	assert_ok(listen(tcp, 1));
	send_text(client_of(place_at("127.0.0.1", ORDINARY_PORT)), "secret");
	expect_text(raccept(listener, NULL, NULL), "secret");
	expect_to_get_nothing(stranger);
}

START_TEST(a_client_cannot_claim_another_hosts_address)
{
	int listener = listener_at(place_at("127.0.0.1", ORDINARY_PORT));
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct sockaddr_un name;
	socklen_t length = local_name(&name, ORDINARY_PORT);
	struct {
		uint32_t magic;
		uint16_t source_port, destination_port;
		uint32_t scope;
		struct in6_addr source, destination;
	} hello = {0x31736f72,
		   40000,
		   ORDINARY_PORT,
		   0,
		   place_at(_i ? "::ffff:203.0.113.1" : "::ffff:127.0.0.1", 0).v6.sin6_addr,
		   place_at("::ffff:127.0.0.1", 0).v6.sin6_addr};

	assert_ok(connect(fd, (struct sockaddr *)&name, length));
	ck_assert_int_eq(write(fd, &hello, sizeof(hello)), sizeof(hello));
	/* The honest one is left waiting for its next message, and the other is hung up on. */
	ck_assert_int_eq(poll(&(struct pollfd){.fd = fd}, 1, _i ? 5000 : 100), _i);
	ck_assert_int_eq(events_now(listener), 0);
}

void add_trust_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "trust");

	tcase_add_checked_fixture(tests, enter_private_network, NULL);
	tcase_add_test(tests, a_privileged_port_needs_privilege);
	tcase_add_test(tests, a_stranger_on_a_privileged_port_is_refused);
	/* There an rsocket listener has the TCP port too. */
	if (!on_iwarp())
		tcase_add_test(tests, a_stranger_beside_a_tcp_listener_is_passed_over);
	tcase_add_loop_test(tests, a_client_cannot_claim_another_hosts_address, 0, 2);
}
