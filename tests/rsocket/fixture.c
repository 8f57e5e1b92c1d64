#include "fixture.h"

#include <arpa/inet.h>
#include <glob.h>
#include <stdio.h>

#define TIME_LIMIT 90

bool on_verbs(void)
{
	const char *via = getenv("RSPRELOAD_VIA");

	return via && strcmp(via, "verbs") == 0;
}

bool on_iwarp(void)
{
	const char *kind = getenv("TEST_RDMA_KIND");

	return on_verbs() && kind && strcmp(kind, "siw") == 0;
}

/* siw counts nothing, but these tests send nothing else by TCP. */
static long tcp_segments_sent(void)
{
	FILE *file = fopen("/proc/net/snmp", "r");
	char line[512];
	long sent = 0;

	ck_assert_ptr_nonnull(file);
	while (fgets(line, sizeof(line), file))
		/* NOLINTNEXTLINE(cert-err34-c): the kernel wrote the numbers. */
		(void)sscanf(line, "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld", &sent);
	(void)fclose(file);
	return sent;
}

long device_packets(void)
{
	glob_t files;
	long total = 0;

	/* A segment to this host holds as much as 16 RoCE packets. */
	if (on_iwarp())
		return 16 * tcp_segments_sent();
	assert_ok(glob("/sys/class/infiniband/*/ports/*/{hw_counters/sent_pkts,"
		       "counters/port_xmit_packets}",
		       GLOB_BRACE, NULL, &files));
	for (size_t i = 0; i < files.gl_pathc; i++) {
		FILE *file = fopen(files.gl_pathv[i], "r");
		char line[32];

		if (file && fgets(line, sizeof(line), file))
			total += strtol(line, NULL, 10);
		if (file)
			(void)fclose(file);
	}
	globfree(&files);
	return total;
}

/* The kernel caches the counters for a few milliseconds. */
void assert_device_sends(long since, long packets)
{
	for (int i = 0; i < 200 && device_packets() - since < packets; i++)
		usleep(10000);
	ck_assert_int_ge(device_packets() - since, packets);
}

struct place place_at(const char *host, int port)
{
	struct place place = {.v6 = {.sin6_port = htons(port)}};

	ck_assert_ptr_nonnull(host);
	if (inet_pton(AF_INET, host, &place.v4.sin_addr) == 1) {
		place.any.sa_family = AF_INET;
		place.length = sizeof(place.v4);
	} else {
		ck_assert_int_eq(inet_pton(AF_INET6, host, &place.v6.sin6_addr), 1);
		place.any.sa_family = AF_INET6;
		place.length = sizeof(place.v6);
	}
	return place;
}

struct place here(int family)
{
	if (on_verbs())
		return place_at(
			getenv(family == AF_INET ? "TEST_RDMA_ADDRESS" : "TEST_RDMA_ADDRESS6"), 0);
	return place_at(family == AF_INET ? "127.0.0.1" : "::1", 0);
}

struct place name_of(int fd)
{
	struct place place = {.length = sizeof(place.v6)};

	assert_ok(rgetsockname(fd, &place.any, &place.length));
	return place;
}

int port_of(struct place place)
{
	return ntohs(place.v4.sin_port);
}

int bound_socket(int type, struct place place)
{
	int fd = rsocket(place.any.sa_family, type, 0);

	ck_assert_int_ge(fd, 0);
	assert_ok(rbind(fd, &place.any, place.length));
	return fd;
}

int listener_at(struct place place)
{
	int fd = bound_socket(SOCK_STREAM, place);

	assert_ok(rlisten(fd, 64));
	return fd;
}

int client_of(struct place place)
{
	int fd = rsocket(place.any.sa_family, SOCK_STREAM, 0);

	assert_ok(rconnect(fd, &place.any, place.length));
	return fd;
}

struct pair connected_pair(void)
{
	int listener = listener_at(here(AF_INET));
	struct pair pair = {.client = client_of(name_of(listener))};

	pair.server = raccept(listener, NULL, NULL);
	ck_assert_int_ge(pair.server, 0);
	assert_ok(rclose(listener));
	return pair;
}

int get_number(int fd, int level, int name)
{
	int value = -1;
	socklen_t length = sizeof(value);

	assert_ok(rgetsockopt(fd, level, name, &value, &length));
	ck_assert_uint_eq(length, sizeof(value));
	return value;
}

void set_number(int fd, int level, int name, int value)
{
	assert_ok(rsetsockopt(fd, level, name, &value, sizeof(value)));
}

int events_now(int fd)
{
	struct pollfd entry = {.fd = fd, .events = POLLIN | POLLOUT | POLLRDHUP};

	ck_assert_int_ge(rpoll(&entry, 1, 0), 0);
	return entry.revents;
}

void await(int fd, int events)
{
	struct pollfd entry = {.fd = fd, .events = (short)events};

	ck_assert_int_eq(rpoll(&entry, 1, PATIENCE), 1);
	ck_assert_int_eq(entry.revents & events, events);
}

void expect_text(int fd, const char *text)
{
	char got[64] = "";

	ck_assert_msg(rrecv(fd, got, strlen(text), MSG_WAITALL) == (ssize_t)strlen(text), "%s: %s",
		      text, strerror(errno));
	ck_assert_str_eq(got, text);
}

void send_text(int fd, const char *text)
{
	ck_assert_int_eq(rsend(fd, text, strlen(text), 0), strlen(text));
}

void fill_pattern(unsigned char *bytes, size_t size, size_t position)
{
	for (size_t i = 0; i < size; i++)
		bytes[i] = (position + i) * 2654435761U >> 13;
}

size_t fill_up(int fd)
{
	static const char block[16384];
	struct pollfd entry = {.fd = fd, .events = POLLOUT};
	size_t total = 0;
	ssize_t size;

	do {
		while ((size = rsend(fd, block, sizeof(block), MSG_DONTWAIT)) > 0)
			total += size;
		ck_assert_int_eq(errno, EAGAIN);
	} while (rpoll(&entry, 1, on_verbs() ? 500 : 100));
	return total;
}

void expect_exit(pid_t child, int status)
{
	int actual;

	ck_assert_int_eq(waitpid(child, &actual, 0), child);
	ck_assert_int_eq(actual, status);
}

TCase *add_case(Suite *suite, const char *name)
{
	TCase *tests = tcase_create(name);

	tcase_set_timeout(tests, TIME_LIMIT);
	suite_add_tcase(suite, tests);
	return tests;
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("rsocket");

	add_stream_tests(suite);
	add_connection_tests(suite);
	add_waiting_tests(suite);
	add_datagram_tests(suite);
#ifndef ON_KERNEL
	add_extension_tests(suite);
	/* The lab gives root, also to those who do not have it on their own machine. */
	if (getenv("TEST_SHARE"))
		add_trust_tests(suite);
#endif
	return suite;
}
