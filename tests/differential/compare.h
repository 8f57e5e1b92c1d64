/*
 * Makes one call in both worlds and compares the outcomes, leaving both in the same state. It
 * allows what TCP leaves open and nothing else:
 *
 *   timing        an answer that takes nothing from the socket may be late
 *   short counts  a call that need not wait may move less; further calls then make up the rest
 *   buffer sizes  past SURE_BUFFER, bytes may be refused, or wait at the sender
 *   debts         bytes that left a lane unread, or wait at the sender, need the sender to run
 *   edges         an edge-triggered waiter may be told again of what is true
 */
#pragma once

#include "stage.h"

/* Any connection takes this much that nobody reads, and brings it to the reader. */
#define SURE_BUFFER 12000
/* Past this, a lane reports input early. */
#define HIGHEST_LOW_WATER 8192
#define ALL_EVENTS (POLLIN | POLLOUT | POLLPRI | POLLRDHUP)

struct end {
	uint64_t sent, received;
	uint64_t tcp_received; /* the kernel's count, under the preload */
	int shown; /* bytes that the lane has said are there, and so must give at once */
	int low_water;
	bool is_congested; /* more than SURE_BUFFER has been unread, and some still is */
	bool is_open, aborts;
	bool shut_read, shut_write;
	uint32_t registered; /* with epoll */
	bool owes_output_edge;
	uint64_t arrivals_at_edge; /* changes with all that comes; 0 after a change of registration
				    */
	int holders[2];		   /* a process in each world, or 0 */
	int heirs;
	bool parent_holds[2]; /* for each heir */
};

struct connection {
	struct end ends[2];
	bool is_ending;	    /* there has been a shutdown or a close */
	bool is_pinned;	    /* on TCP for good */
	bool may_hand_back; /* bytes that had arrived may be on their way again */
};

extern struct connection connection;

/* Bytes sent to `end` that it has not read. */
int backlog(int end);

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

/* After a reset, which may overtake any number of bytes. */
void compare_last_words(int end);
