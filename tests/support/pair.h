/*
 * Connections for Check programs that run under the preload. $TEST_TRANSPORT says what to expect:
 * `shm`, `verbs` (at $TEST_RDMA_ADDRESS), or `tcp` for a run without the preload. Meson's
 * `lane_env` and `default_env` have the environment for each. Whatever goes wrong here fails the
 * test.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/types.h>

#include "seeded.h"

/* One end of a connection, and its places in the two streams. */
struct end {
	int fd;
	struct seeded out, in;
};

/* Both ends in this process. */
struct pair {
	struct end client, server;
};

/* The other end in a process of its own, which does what it is asked. */
struct peer {
	pid_t pid;
	int control;
};

typedef void end_action(struct end *end, size_t argument);

bool lanes_expected(void);
bool verbs_expected(void);

/* The address that tests use in this family, with the port in host order. Returns its length. */
socklen_t test_address(int family, unsigned port, struct sockaddr_storage *address);
const char *test_host(int family);

/* A listener on a free port. AF_UNSPEC gives an IPv6 one that takes IPv4 clients too. */
int listener_open(int family);
unsigned local_port(int fd);
struct end end_connect(int family, unsigned port);
struct end end_accept(int listener);

/* The payload that the kernel has sent and received on the socket. */
uint64_t leg_bytes(int fd);

/* Blocking transfers of the seeded streams, in mixed sizes. Receiving checks every byte. */
void end_send(struct end *end, size_t size);
void end_receive(struct end *end, size_t size);
void end_shut_down(struct end *end, size_t how);
void end_close(struct end *end, size_t unused);

/* The next read gives end of file if `error` is 0, and otherwise fails with it. */
void end_expect(struct end *end, size_t error);

/* Connects over IPv4, and moves nothing. */
void pair_connect(struct pair *pair);

/* One small exchange. True if the kernel carried none of it. */
bool pair_is_on_lane(struct pair *pair);

/* Exchanges until it is on a lane, where lanes are expected. pair_open() connects first. */
void pair_reach_lane(struct pair *pair);
void pair_open(struct pair *pair);
void pair_close(struct pair *pair);

/* The same with a peer, which connects; the end that is returned has accepted. */
struct end peer_connect(struct peer *peer);
bool peer_is_on_lane(struct peer *peer, struct end *end);
void peer_reach_lane(struct peer *peer, struct end *end);
struct end peer_open(struct peer *peer);

/* Has the peer call `action` on its end. Requests queue, and each needs one peer_await(). */
void peer_begin(const struct peer *peer, end_action *action, size_t argument);
void peer_await(const struct peer *peer);
void peer_do(const struct peer *peer, end_action *action, size_t argument);

/* As a debugger would. peer_stop() returns once every thread of the peer has stopped. */
void peer_stop(const struct peer *peer);
void peer_continue(const struct peer *peer);

/* Has it exit(), with its end open if it still is, and checks its status. */
void peer_finish(struct peer *peer);

/* Waits for a child, which must exit with 0. */
void child_await(pid_t child);
