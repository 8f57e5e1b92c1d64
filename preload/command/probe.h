/*
 * The parts of `rspreload probe`. Two commands, one on each host, take the same steps together, and
 * tell each other every verdict over a TCP connection. For the last steps each starts a carrier: a
 * child under the preload, whose connection to the other gets a lane as any program's would.
 */
#pragma once

#include "command/devices.h"
#include "command/rules.h"

#define VERDICT_TEXT_BYTES 400

/* It goes to the peer as it is, so it holds only text. */
struct probe_verdict {
	char fault[32]; /* a short fixed name; empty if the step passed */
	char text[VERDICT_TEXT_BYTES], remedy[VERDICT_TEXT_BYTES];
};

extern struct probe {
	bool listens;
	int listener, control; /* sockets */
	struct address local, peer;
	uint16_t service; /* the port whose rule is tested */

	/* What earlier steps have found. */
	const struct rule *rule;
	const struct route *route;
	uint8_t mtu, peers_mtu; /* of Ethernet ports, as enum ibv_mtu; else 0 */
	pid_t carrier;
	int carrier_line; /* a socket */
} probe;

struct probe_step {
	const char *name;
	struct probe_verdict (*take)(void);
};

/* probe_steps.c: those after TCP's, in order, and then one without a name. */
extern const struct probe_step probe_steps[];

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
bool carrier_start(void);
/* Has it exchange the large messages. False unless they all came back whole in time. */
bool carrier_send_large(int milliseconds);
void carrier_stop(void);
/* The carrier's own main(). Without a `port`, `place` is the descriptor of a listener. */
int carrier_run(const char *place, const char *port);

/* Whole transfers on a blocking socket. */
bool send_whole(int fd, const void *bytes, size_t size);
bool receive_whole(int fd, void *bytes, size_t size);
