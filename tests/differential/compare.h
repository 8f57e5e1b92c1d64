/*
 * Makes one call in both worlds and compares the outcomes, leaving both in the same state. It
 * allows what TCP itself leaves open, which a run without the preload checks:
 *
 *   timing        what the peer has done may show late, but what has shown stays
 *   short counts  a read that need not wait may get less than is on its way
 *   buffer sizes  past SURE_BUFFER, room may come late, and bytes may wait at the sender
 *
 * None of these may need the peer's process. All other allowances are in forced.h.
 */
#pragma once

#include "stage.h"

/* Any connection takes this much at once though nobody reads, and brings it to the reader. */
#define SURE_BUFFER (40 * 1024)
/* A connection on loopback takes this much in time, though nobody reads. */
#define CAPACITY (1024 * 1024)
#define ALL_EVENTS (POLLIN | POLLOUT | POLLPRI | POLLRDHUP)

struct end {
	uint64_t sent, received;
	int shown;	    /* bytes that it has been told are there, and so must get at once */
	int lasting_events; /* POLLRDHUP and POLLHUP, once it has seen them */
	int low_water;
	bool is_congested; /* more than SURE_BUFFER has been unread, and some still is */
	bool is_open, aborts;
	bool shut_read, shut_write;
	bool is_plain;	     /* it can never have a lane again */
	bool avoids_lanes;   /* it need not get one again */
	uint32_t registered; /* with epoll */
	bool owes_output_edge;
	uint64_t arrivals_at_edge; /* changes with all that comes; 0 after a new registration */
	int holders[2];		   /* a process in each world, or 0 */
	int successors;
	bool parent_holds[2]; /* for each successor */
	/* For forced.c. */
	bool gave_away_fresh_bytes, died_with_fresh_bytes, died_with_fresh_unread, has_stand_in;
};

struct connection {
	struct end ends[2];
	bool is_ending; /* there has been a shutdown or a close */
	int lanes_sought;
	bool has_had_lane, has_left_lane;
	bool is_over; /* the two worlds are no longer in the same state */
};

extern struct connection connection;

/* Bytes sent to `end` that it has not read. */
int backlog(int end);

/* How many of those are in its kernel's queue, under the preload. */
int kernel_unread(int end);

/* For a call that leaves nothing open. Returns the result. */
int compare_exactly(int end, struct request request);

void compare_send(int end, struct request request);
void compare_recv(int end, struct request request);

/* For a receive that both worlds have answered. */
void reconcile_recv(int end, struct request request, int expected, int got);

/* For poll(), select() and FIONREAD. Returns the kernel's answer. */
int compare_state(int end, struct request request);

void compare_epoll_wait(int end);
void forget_registration(int end);

/* Waits until whatever is on its way to `end` has arrived in both worlds. */
void settle(int end);

/* Waits until the bytes that `end` has left unread are in its kernel's queue. */
void await_on_tcp(int end);

/*
 * Returns the error that ends the stream, 0 for end of file, or 1 if that comes too early. Wrong
 * bytes are a difference at once, unless `waits_for_reset`: then only if no error follows them.
 */
int read_to_end(enum world world, int end, bool waits_for_reset);
