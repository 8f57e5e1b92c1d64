#include "forced.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>

#include "compare.h"
#include "draw.h"
#include "sides.h"

#define LATER_BYTES 100

static struct {
	int waits, stand_ins, resets, spurious_edges;
} used;

/* The stream may end early, but only in a reset. The round ends with it. */
static void read_to_end_or_reset(int end, bool may_be_overtaken)
{
	int ending = read_to_end(LANES, end, may_be_overtaken);

	if (ending != read_to_end(KERNEL, end, false)) {
		if (ending != -ECONNRESET)
			stage_fail("the streams end differently");
		used.resets++;
	}
	connection.is_over = true;
}

/* The peer of `end` is dead. Unless that has brought a reset, the round goes on as ever. */
static void allow_reset(int end)
{
	const struct end *self = &connection.ends[end];
	struct request wait = {.call = CALL_POLL, .flags = POLLRDHUP, .timeout = PATIENCE};

	/* In these states the end of the stream shows only to a read. */
	if (self->is_congested || self->shut_read || stage_ask(LANES, end, wait).result & POLLERR)
		read_to_end_or_reset(end, false);
}

bool has_fresh_bytes(int end)
{
	return stage.preload && backlog(end) && kernel_unread(end) < backlog(end);
}

void allow_for_unseen_reader(int end)
{
	used.waits += stage_is_stopped(!end);
	stage_continue(!end);
}

/* A process that goes on reading keeps its own copy, unless it has taken the lane's descriptors. */
static bool loses_the_lane(enum call call)
{
	return call == CALL_EXEC || call == CALL_FORK_SUCCESSOR || call == CALL_DUP_OVER_HIGH;
}

void allow_for_fresh_bytes(int end, enum call call)
{
	struct end *self = &connection.ends[end];

	self->gave_away_fresh_bytes = true;
	if (connection.ends[!end].died_with_fresh_bytes) {
		allow_reset(end);
		self->has_stand_in =
			!stage_ask(LANES, end, (struct request){.call = CALL_IDENTITY}).result;
		used.stand_ins += self->has_stand_in;
	} else if (stage_is_cut()) {
		self->shown = 0;
	} else if (loses_the_lane(call)) {
		allow_for_unseen_reader(end);
		self->shown = self->lasting_events = 0;
		settle(end);
	}
}

void allow_for_unread_fresh_bytes(int end)
{
	struct request request = {.call = CALL_GET_OPTION, .flags = SO_ERROR};

	if (!connection.ends[!end].died_with_fresh_unread || connection.is_over)
		return;
	connection.ends[!end].died_with_fresh_unread = false;
	settle(end);
	int expected = stage_ask(KERNEL, end, request).result;
	int got = stage_ask(LANES, end, request).result;
	if (got != expected && (expected != ECONNRESET || got != EPIPE))
		stage_fail("the errors differ");
	used.resets += got != expected;
}

void allow_for_killed_verbs_writer(int end)
{
	if (stage.verbs_address && !connection.ends[!end].is_plain)
		allow_reset(end);
}

void allow_for_raw_call(int end)
{
	struct end *self = &connection.ends[end];

	if (!stage.preload || self->is_plain)
		return;
	/* The reset may come at any time from now on, so the stream is ended and read. */
	struct request send = {.call = CALL_SEND,
			       .size = LATER_BYTES,
			       .timeout = PATIENCE,
			       .position = self->sent};
	bool writes_on = self->is_open && one_in(2);

	self->sent += writes_on ? send.size : 0;
	for (enum world world = KERNEL; world <= LANES && self->is_open; world++) {
		if (writes_on)
			stage_ask(world, end, send);
		stage_ask(world, end, (struct request){.call = CALL_SHUTDOWN, .value = SHUT_WR});
	}
	/* Later bytes may overtake the raw ones before anything can know. Then it must reset. */
	read_to_end_or_reset(!end, writes_on);
}

int allow_for_spurious_edge(int expected, int got, int level)
{
	used.spurious_edges += got && !expected;
	return got || expected ? level : 0;
}

int allow_for_guessed_order(int order, int by_lanes)
{
	int by_tcp = 0, present = 0, result = 0;

	for (; by_lanes > 0; by_lanes >>= 4)
		if (by_lanes & SIDE_BY_TCP)
			by_tcp |= 1 << by_lanes % SIDE_BY_TCP;
	for (int shift = 4 * (SIDE_COUNT - 1); shift >= 0; shift -= 4) {
		int digit = (order >> shift) % SIDE_BY_TCP;

		present |= 1 << digit;
		if (!(by_tcp >> digit & 1))
			result = result << 4 | digit;
	}
	for (int digit = 1; digit <= SIDE_COUNT; digit++)
		if ((by_tcp & present) >> digit & 1)
			result = result << 4 | digit;
	return result;
}

void forced_report(void)
{
	printf("forced differences: %d waits for a stopped writer, %d stand-ins, %d resets, "
	       "%d spurious edges\n",
	       used.waits, used.stand_ins, used.resets, used.spurious_edges);
}
