#include "pair.h"

#include <arpa/inet.h>
#include <check.h>
#include <errno.h>
#include <linux/tcp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CLIENT_SEED 1
#define SERVER_SEED 2
#define PROBE_BYTES 3
/* An emulated host can be too slow for two pairings in a row, and is then shunned for 30 s. */
#define LANE_PATIENCE_SECONDS (verbs_expected() ? 70 : 20)

/* Unlike Check's assertions, this costs no system call when it holds. */
#define MUST(condition)                                                                            \
	((condition) ? (void)0 : (void)ck_abort_msg("%s: %s", #condition, strerror(errno)))

struct request {
	end_action *action; /* NULL to exit */
	size_t argument;
};

static bool transport_is(const char *name)
{
	const char *transport = getenv("TEST_TRANSPORT");

	return strcmp(transport ? transport : "tcp", name) == 0;
}

bool lanes_expected(void)
{
	return !transport_is("tcp");
}

bool verbs_expected(void)
{
	return transport_is("verbs");
}

const char *test_host(int family)
{
	if (!verbs_expected())
		return family == AF_INET ? "127.0.0.1" : "::1";
	const char *host = getenv(family == AF_INET ? "TEST_RDMA_ADDRESS" : "TEST_RDMA_ADDRESS6");
	MUST(host);
	return host;
}

socklen_t test_address(int family, unsigned port, struct sockaddr_storage *address)
{
	struct sockaddr_in *four = (struct sockaddr_in *)address;
	struct sockaddr_in6 *six = (struct sockaddr_in6 *)address;

	*address = (struct sockaddr_storage){.ss_family = (sa_family_t)family};
	if (family == AF_INET) {
		four->sin_port = htons((uint16_t)port);
		MUST(inet_pton(family, test_host(family), &four->sin_addr) == 1);
		return sizeof(*four);
	}
	six->sin6_port = htons((uint16_t)port);
	MUST(inet_pton(family, test_host(family), &six->sin6_addr) == 1);
	return sizeof(*six);
}

static socklen_t mapped_address(struct sockaddr_storage *address)
{
	struct sockaddr_in6 six = {.sin6_family = AF_INET6,
				   .sin6_addr.s6_addr = {[10] = 0xff, [11] = 0xff}};

	MUST(inet_pton(AF_INET, test_host(AF_INET), &six.sin6_addr.s6_addr[12]) == 1);
	memcpy(address, &six, sizeof(six));
	return sizeof(six);
}

int listener_open(int family)
{
	struct sockaddr_storage address;
	socklen_t length =
		family == AF_UNSPEC ? mapped_address(&address) : test_address(family, 0, &address);
	int fd = socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	MUST(bind(fd, (struct sockaddr *)&address, length) == 0);
	MUST(listen(fd, SOMAXCONN) == 0);
	return fd;
}

unsigned local_port(int fd)
{
	/* The port is at the same place in both families. */
	struct sockaddr_in6 address = {0};
	socklen_t length = sizeof(address);

	MUST(getsockname(fd, (struct sockaddr *)&address, &length) == 0);
	return ntohs(address.sin6_port);
}

/* Nagle's algorithm would make each exchange of mixed sizes wait for a delayed acknowledgement. */
static struct end make_end(int fd, uint64_t out_seed, uint64_t in_seed)
{
	MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
	return (struct end){.fd = fd, .out.seed = out_seed, .in.seed = in_seed};
}

struct end end_connect(int family, unsigned port)
{
	struct sockaddr_storage address;
	socklen_t length = test_address(family, port, &address);
	int fd = socket(family, SOCK_STREAM, 0);

	MUST(connect(fd, (struct sockaddr *)&address, length) == 0);
	return make_end(fd, CLIENT_SEED, SERVER_SEED);
}

struct end end_accept(int listener)
{
	return make_end(accept(listener, NULL, NULL), SERVER_SEED, CLIENT_SEED);
}

uint64_t leg_bytes(int fd)
{
	struct tcp_info info = {0};
	socklen_t length = sizeof(info);

	MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) == 0);
	return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_bytes_received;
}

void end_send(struct end *end, size_t size)
{
	const char *fault = seeded_write(end->fd, &end->out, size);

	if (fault)
		ck_abort_msg("sending at offset %ju: %s", (uintmax_t)end->out.offset, fault);
}

void end_receive(struct end *end, size_t size)
{
	const char *fault = seeded_read(end->fd, &end->in, size);

	if (fault)
		ck_abort_msg("receiving at offset %ju: %s", (uintmax_t)end->in.offset, fault);
}

void end_shut_down(struct end *end, size_t how)
{
	MUST(shutdown(end->fd, (int)how) == 0);
}

void end_close(struct end *end, size_t unused)
{
	(void)unused;
	MUST(close(end->fd) == 0);
	end->fd = -1;
}

void end_expect(struct end *end, size_t error)
{
	char byte;
	ssize_t size = read(end->fd, &byte, 1);

	if (error ? size >= 0 || errno != (int)error : size != 0)
		ck_abort_msg("expected %s, but read() gave %s",
			     error ? strerror((int)error) : "end of file",
			     size < 0 ? strerror(errno) : (size ? "a byte" : "end of file"));
}

static void pause_or_give_up(time_t started)
{
	if (time(NULL) - started > LANE_PATIENCE_SECONDS)
		ck_abort_msg("the connection did not get a lane");
	usleep(500);
}

void pair_connect(struct pair *pair)
{
	int listener = listener_open(AF_INET);

	pair->client = end_connect(AF_INET, local_port(listener));
	pair->server = end_accept(listener);
	close(listener);
}

bool pair_is_on_lane(struct pair *pair)
{
	uint64_t before = leg_bytes(pair->server.fd);

	end_send(&pair->client, PROBE_BYTES);
	end_receive(&pair->server, PROBE_BYTES);
	end_send(&pair->server, PROBE_BYTES);
	end_receive(&pair->client, PROBE_BYTES);
	return leg_bytes(pair->server.fd) == before;
}

void pair_reach_lane(struct pair *pair)
{
	for (time_t started = time(NULL); pair_is_on_lane(pair) != lanes_expected();)
		pause_or_give_up(started);
}

void pair_open(struct pair *pair)
{
	pair_connect(pair);
	pair_reach_lane(pair);
}

void pair_close(struct pair *pair)
{
	end_close(&pair->client, 0);
	end_close(&pair->server, 0);
}

static _Noreturn void serve(int control, struct end end)
{
	struct request request;

	while (read(control, &request, sizeof(request)) == sizeof(request) && request.action) {
		request.action(&end, request.argument);
		MUST(write(control, "", 1) == 1);
	}
	exit(EXIT_SUCCESS);
}

struct end peer_connect(struct peer *peer)
{
	int listener = listener_open(AF_INET);
	unsigned port = local_port(listener);
	int control[2];

	MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, control) == 0);
	*peer = (struct peer){.pid = fork(), .control = control[0]};
	MUST(peer->pid >= 0);
	if (!peer->pid) {
		close(listener);
		close(control[0]);
		serve(control[1], end_connect(AF_INET, port));
	}
	close(control[1]);
	struct end end = end_accept(listener);
	close(listener);
	return end;
}

static void echo_probe(struct end *end, size_t size)
{
	end_receive(end, size);
	end_send(end, size);
}

bool peer_is_on_lane(struct peer *peer, struct end *end)
{
	uint64_t before = leg_bytes(end->fd);

	end_send(end, PROBE_BYTES);
	peer_do(peer, echo_probe, PROBE_BYTES);
	end_receive(end, PROBE_BYTES);
	return leg_bytes(end->fd) == before;
}

void peer_reach_lane(struct peer *peer, struct end *end)
{
	for (time_t started = time(NULL); peer_is_on_lane(peer, end) != lanes_expected();)
		pause_or_give_up(started);
}

struct end peer_open(struct peer *peer)
{
	struct end end = peer_connect(peer);

	peer_reach_lane(peer, &end);
	return end;
}

void peer_begin(const struct peer *peer, end_action *action, size_t argument)
{
	struct request request = {action, argument};

	MUST(send(peer->control, &request, sizeof(request), MSG_NOSIGNAL) == sizeof(request));
}

void peer_await(const struct peer *peer)
{
	char done;

	/* A peer that fails has reported why, and a message from here would replace that one. */
	if (read(peer->control, &done, 1) != 1)
		_exit(EXIT_FAILURE);
}

void peer_do(const struct peer *peer, end_action *action, size_t argument)
{
	peer_begin(peer, action, argument);
	peer_await(peer);
}

void peer_stop(const struct peer *peer)
{
	int status;

	MUST(kill(peer->pid, SIGSTOP) == 0);
	MUST(waitpid(peer->pid, &status, WUNTRACED) == peer->pid && WIFSTOPPED(status));
}

void peer_continue(const struct peer *peer)
{
	MUST(kill(peer->pid, SIGCONT) == 0);
}

void peer_finish(struct peer *peer)
{
	peer_begin(peer, NULL, 0);
	child_await(peer->pid);
	close(peer->control);
}

void child_await(pid_t child)
{
	int status;

	MUST(waitpid(child, &status, 0) == child);
	if (status)
		ck_abort_msg("a child ended with wait status %#x", status);
}
