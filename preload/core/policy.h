/* Every constant that decides whether a connection is worth a lane, and how long it keeps one. */
#pragma once

#include "base/clock.h"

/* A connection is busy after either of the first two, if they take no longer than the third. */
#define BUSY_BYTES ((uint64_t)64 * 1024)
#define BUSY_CALLS 32
#define BUSY_SPAN (32 * SECOND)

/* A connection that is over this soon could not have used its lane. */
#define BUSY_AGE (2 * MILLISECOND)

/* Where pairing that early has been wasted, it waits until this age. */
#define YOUTH (250 * MILLISECOND)

/* Calls this large gain only while the lane's memory stays warm: within a pause this long. */
#define BURST_BYTES ((uint64_t)128 * 1024)
#define BURST_PAUSE (250 * MILLISECOND)

/* A request and its reply are still one burst, however long a busy host takes over them. */
#define CALLS_OF_BURST 2

/* After a failure, pairing is tried at these byte counts, and at whole multiples of a period. */
#define FIRST_RETRY_BYTES 256
#define RETRY_FACTOR 4
#define SHORTEST_PERIOD (2 * SECOND)
#define LONGEST_PERIOD (256 * SECOND)
#define LONGEST_PERIOD_AFTER_LANE (16 * SECOND)

/* Long enough for the peer to have learnt that its lane is gone. */
#define PAUSE_AFTER_LANE (100 * MILLISECOND)

/* A lane that waits longer than this for its next lease is not worth its memory. */
#define IDLE_LIMIT (30 * SECOND)

/* A reader that only polls with recv() has shown that after so many calls in a row found nothing.
 */
#define POLLING_READS 16

/* Unread bytes are checked this often. They are stale if none is read between two checks, */
#define FRESH_PERIOD (20 * MILLISECOND)

/* or if one is still there after this many, which alone counts while other lanes are being read. */
#define FRESH_CHECKS 8

/*
 * Each lane that is being checked adds this to the period. It is about what leaving one costs, so a
 * busy process is not buried under leaving them all, which would only make more bytes stale.
 */
#define FRESH_PERIOD_FOR_A_LANE (50 * MICROSECOND)

/* A send that cannot wait gives its reader this long to make room, before it goes on over TCP. */
#define ROOM_WAIT (500 * MICROSECOND)

/* For this long after a reader has stalled, such a send is refused instead. */
#define STALL_MEMORY (10 * SECOND)

/*
 * A lease has paid for its start and its end after any of these. An end by stale bytes may have
 * kept the program waiting, and so needs STALL_COST times the calls or bytes.
 */
#define PAYING_CALLS 100
#define PAYING_BYTES ((uint64_t)1024 * 1024)
#define PAYING_TIME (500 * MILLISECOND)
#define STALL_COST 40

/* After so many in a row that did not pay, TCP is kept for a pause that doubles each time. */
#define UNPAID_BY_CHANCE 2
#define FIRST_PAUSE (10 * MILLISECOND)
#define PAUSE_DOUBLINGS 7

/* If they were hardly used, TCP is also kept for BUSY_CALLS, doubled up to so many times. */
#define CALL_DOUBLINGS 5

/* The rest weigh the history of earlier connections between two places. */

/* Processor time at both ends together, against TCP's. Only their ratios matter. */
#define GAIN_OF_CALL (10 * MICROSECOND)
#define BYTES_FOR_A_NANOSECOND 4
#define COST_OF_LEASE (180 * MICROSECOND)
#define COST_OF_PAIRING (600 * MICROSECOND)
/* A first request and its answer are on TCP, unless the server has accepted before it. */
#define CALLS_BEFORE_LEASE 2

/* Calls this large, in a row, are the pieces of one message. */
#define PIECE_BYTES 2048

/* Of a connection's calls, those that a lane would make much cheaper. */
static inline uint64_t policy_calls_that_gain(uint64_t calls, uint64_t receives, uint64_t bytes)
{
	uint64_t turns = 2 * (2 * receives < calls ? receives : calls - receives);

	if (bytes <= calls * PIECE_BYTES)
		return calls;
	return turns > bytes / BURST_BYTES ? turns : bytes / BURST_BYTES;
}

/* What a lane would save a connection that makes these calls. */
static inline uint64_t policy_gain(uint64_t calls, uint64_t bytes)
{
	if (calls <= CALLS_BEFORE_LEASE)
		return 0;
	return (calls - CALLS_BEFORE_LEASE) *
	       (GAIN_OF_CALL + bytes / calls / BYTES_FOR_A_NANOSECOND);
}

/* One long connection among short ones must not outweigh them. */
#define GREATEST_GAIN (4 * COST_OF_LEASE)
#define HISTORY_WEIGHT 8
#define STREAK_TO_TRUST 4
#define STREAK_BREAK (2 * SECOND)

/* After waste, both ends try in the same windows of the wall clock, which get rarer. */
#define RETRY_WINDOW (20 * MILLISECOND)
#define WASTES_FOR_A_DOUBLING 2
#define MOST_WASTES (7 * WASTES_FOR_A_DOUBLING)
