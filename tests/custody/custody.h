/* What the tests of this folder share: a peer on a lane, ways to end it, and ways to hand over. */
#pragma once

#include "behaviour/common.h"

extern struct peer peer;
extern struct end end; /* this process's, which has accepted */

/* Also makes `end` close-on-exec. Where lanes are expected, the connection is on one. */
void open_connection(void);

/* For a test that uses the firewall. Call it first. */
void enter_own_network(void);
void lift_firewall_after(TCase *tcase);

/* Waits until the kernel's own queue holds that much: a lane keeps no bytes that lie unread. */
void await_on_tcp(size_t size);

/* One small exchange with a peer that runs echo_to_the_end(). True if the kernel carried none. */
bool exchange(struct end *own);
void echo_to_the_end(struct end *own, size_t unused);
void exchange_until_on_lane(struct end *own);

enum ending {
	BY_CLOSE, /* and it lives on */
	BY_EXIT,
	BY_QUICK_EXIT, /* _exit() */
	BY_SIGTERM,
	BY_SIGKILL,
	ENDING_COUNT,
};

/* An action for the peer. await_ending() returns once it has had its effect. */
void end_by(struct end *own, size_t ending);
void await_ending(enum ending ending);

/*
 * Checks how a stream of `size` bytes has ended for `end`: `error` is 0 for end of file. Over
 * verbs, the last bytes of a killed writer may be lost to a reset.
 */
void expect_whole_stream(int error, size_t size, enum ending ending);

enum way {
	TO_SPAWNED,	      /* a program that has the preload too */
	TO_SPAWNED_BARE,      /* one that does not */
	TO_FORKED_AND_EXECED, /* and this one has not either */
	TO_FORKED,
	TO_PASSED, /* a copy that has come back by SCM_RIGHTS */
	WAY_COUNT,
};

/*
 * Has another holder read `size` bytes of `end`, or as many as there are, and checks them. Returns
 * 0, or the error that ended its reading.
 */
int read_elsewhere(enum way way, size_t size);

void send_descriptor(int channel, int fd);
int receive_descriptor(int channel);
int pass_to_self(int fd);

/* A pipe by which one process lets another go on. */
struct gate {
	int ends[2];
};

struct gate gate_make(void);
void gate_open(struct gate gate);
void gate_pass(struct gate gate);
