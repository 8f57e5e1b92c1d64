/*
 * The parts of `rspreload probe`. Two commands, one on each host, take the same steps together, and
 * tell each other every verdict over a TCP connection. For the last steps each starts a carrier: a
 * child under the preload, whose connection to the other gets a lane as any program's would.
 */
#pragma once

#include <infiniband/verbs.h>

#include "command/command.h"
#include "transport/fabric.h"

#define VERDICT_TEXT_BYTES 400

/* It goes to the peer as it is, so it holds only text. */
struct probe_verdict {
	char fault[32]; /* a short fixed name; empty if the step passed */
	char text[VERDICT_TEXT_BYTES], remedy[VERDICT_TEXT_BYTES];
};

struct probe {
	bool listens;
	int listener, control; /* sockets */
	struct address local, peer;
	uint16_t service; /* the port whose rule is tested */
	const char *program;

	/* What earlier steps have found. */
	const struct rule *rule;
	const struct route *route;
	uint8_t mtu, peers_mtu; /* of Ethernet ports, as enum ibv_mtu; else 0 */
	pid_t carrier;
	int carrier_line; /* a socket */
};

struct probe_step {
	const char *name;
	struct probe_verdict (*take)(struct probe *probe);
};

/* probe_steps.c: those after TCP's, in order. */
extern const struct probe_step probe_steps[];
extern const size_t probe_step_count;

/* A socket that listens there, or is connected there; or -1. `*lookup_error` is getaddrinfo()'s. */
int probe_open(const char *host, const char *port, bool listens, int *lookup_error);

#define probe_pass(...) probe_fault("", "", __VA_ARGS__)
struct probe_verdict probe_fault(const char *fault, const char *remedy, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* probe_carrier.c */

#define CARRIER_OPTION "carry"
#define LARGE_MESSAGE_BYTES ((size_t)256 * 1024)
#define LARGE_MESSAGE_COUNT 4

/* False with errno. */
bool carrier_start(struct probe *probe);
/* Has it exchange the large messages. False unless they all came back whole in time. */
bool carrier_send_large(const struct probe *probe, int milliseconds);
void carrier_stop(struct probe *probe);
/* The carrier's own main(). Without a `host` it accepts. */
int carrier_run(const char *host, const char *port);

/* Whole transfers on a blocking socket. */
bool send_whole(int fd, const void *bytes, size_t size);
bool receive_whole(int fd, void *bytes, size_t size);
