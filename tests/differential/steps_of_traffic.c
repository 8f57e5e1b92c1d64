/* Steps that move bytes, and look at them. */
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/sys.h"
#include "forced.h"
#include "sides.h"
#include "steps.h"

#define ORDER_TURNS 4
#define MOST_EXCHANGES 6
/* What a new connection on loopback takes before anybody reads. */
#define CROSSING_LIMIT 2000000
/* Milliseconds. After a setback a lane may rightly stay away for longer than a round can wait. */
#define FIRST_LANE_PATIENCE (stage.verbs_address ? 5000 : 1000)
#define RETURN_PATIENCE (FIRST_LANE_PATIENCE / 5)

void pause_briefly(void)
{
	usleep(below(stage.verbs_address ? 5000 : 400));
}

void settle_both(void)
{
	settle(CLIENT);
	settle(SERVER);
}

void step_send(int end)
{
	int room = (connection.is_ending ? SURE_BUFFER : capacity) - backlog(!end);
	int size = draw_size(room > 0 ? room : 0);

	compare_send(end, draw_transfer(CALL_SEND, size, one_in(3) ? MSG_NOSIGNAL : 0));
}

void step_recv(int end)
{
	uint32_t flags = (one_in(5) ? MSG_PEEK : 0) | (one_in(5) ? MSG_WAITALL : 0) |
			 (one_in(10) ? MSG_TRUNC : 0);
	const struct end *self = &connection.ends[end];
	int in_sight = self->is_congested ? self->shown : SURE_BUFFER;
	int size = draw_size(flags & MSG_PEEK ? in_sight : LARGEST_CALL);

	compare_recv(end, draw_transfer(CALL_RECV, size, flags));
}

void drain(int end)
{
	if (!backlog(end))
		return;
	struct request request = draw_transfer(CALL_RECV, backlog(end), MSG_WAITALL);
	request.timeout = PATIENCE;
	compare_recv(end, request);
}

void step_look(int end)
{
	static const enum call calls[] = {CALL_POLL, CALL_SELECT, CALL_FIONREAD};
	struct request request = draw(calls[below(ARRAY_SIZE(calls))]);

	request.flags = draw_events();
	compare_state(end, request);
}

void register_for(int end, uint32_t events)
{
	struct end *self = &connection.ends[end];
	struct request request =
		draw_with(CALL_EPOLL_CTL, self->registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);

	request.flags = self->registered = events | EPOLLERR;
	self->owes_output_edge = true;
	self->arrivals_at_edge = 0;
	compare_exactly(end, request);
}

void step_epoll(int end)
{
	if (!connection.ends[end].registered || one_in(5))
		register_for(end, draw_events() | (one_in(2) ? EPOLLET : 0) |
					  (one_in(4) ? EPOLLONESHOT : 0));
	else if (one_in(15))
		forget_registration(end);
	if (!one_in(4))
		compare_epoll_wait(end);
}

void step_option(int end)
{
	static const int names[] = {SO_ERROR, SO_ERROR, SO_LINGER, SO_KEEPALIVE};
	struct end *self = &connection.ends[end];
	struct request request = draw(CALL_GET_OPTION);

	if (one_in(6)) {
		self->low_water = one_in(2) ? 1 : 1 + draw_size(SURE_BUFFER - 1);
		request = draw_with(CALL_LOW_WATER, self->low_water);
	} else if (one_in(4) && !self->has_stand_in) {
		request = draw(CALL_IDENTITY);
	} else if (one_in(4)) {
		request = draw_with(CALL_LINGER, below(3) - 1);
		self->aborts = !request.value;
	} else {
		request.flags = names[below(ARRAY_SIZE(names))];
	}
	compare_exactly(end, request);
}

void start_in_both(int end, struct request request)
{
	stage_start(KERNEL, end, request);
	stage_start(LANES, end, request);
}

void finish_in_both(int end)
{
	if (stage_finish(KERNEL, end).result != stage_finish(LANES, end).result)
		stage_fail("the results differ");
}

/* Enough to wake a reader that has nothing unread. */
void send_surely(int end, int least)
{
	struct request send = draw_transfer(CALL_SEND, least + draw_size(SURE_BUFFER - least), 0);

	send.timeout = PATIENCE;
	compare_send(end, send);
}

static bool may_have_lane(int end)
{
	const struct end *self = &connection.ends[end];

	return !self->is_plain && !self->avoids_lanes && !is_held_elsewhere(end) &&
	       self->low_water == 1;
}

/* Returns whether the kernel's counters show a lane. */
static bool has_found_lane(int end)
{
	int found = 0;

	if (connection.is_ending || !may_have_lane(end) || !may_have_lane(!end))
		return false;
	drain(end);
	drain(!end);
	for (enum world world = KERNEL; world <= LANES; world++) {
		struct request ping = draw(CALL_PING);

		if (world == LANES && stage.preload)
			ping.timeout =
				connection.lanes_sought ? RETURN_PATIENCE : FIRST_LANE_PATIENCE;
		stage_start(world, !end, draw(CALL_ECHO));
		found = stage_ask(world, end, ping).result;
		if (found < 0 || stage_finish(world, !end).result)
			stage_fail("an exchange has failed");
	}
	connection.lanes_sought++;
	totals.lanes_sought++;
	totals.lanes += found;
	totals.returns += found && connection.has_left_lane;
	connection.has_left_lane &= !found;
	connection.has_had_lane |= found;
	connection.ends[end].avoids_lanes = !found && stage.preload;
	return found;
}

void seek_lane(int end)
{
	has_found_lane(end);
}

/* Bytes stay on a lane only while they are read promptly, so this is what proves that it is used.
 */
void step_talk(int end)
{
	if (!has_found_lane(end))
		return;
	for (int left = 1 + below(MOST_EXCHANGES); left; left--, end = below(2)) {
		uint64_t before = stage_tcp_received(!end);

		send_surely(end, 1 + below(SURE_BUFFER));
		uint64_t size = backlog(!end);
		if (one_in(2))
			step_recv(!end);
		drain(!end);
		uint64_t by_tcp = stage_tcp_received(!end) - before;
		totals.bytes += size;
		totals.bytes_off_tcp += by_tcp < size ? size - by_tcp : 0;
	}
}

/* Afterwards nothing that happens to the writer can excuse anything. */
void step_age(int end)
{
	if (!backlog(end) || connection.ends[!end].died_with_fresh_bytes)
		return;
	stage_continue(!end);
	await_on_tcp(end);
	connection.has_left_lane = connection.has_had_lane;
}

/* A wait or a read that the preload cannot see. It is like one by a new holder. */
void step_raw_read(int end)
{
	struct end *self = &connection.ends[end];

	if (!connection.is_ending && !backlog(end))
		send_surely(!end, self->low_water);
	if (backlog(end) < self->low_water || self->is_congested ||
	    connection.ends[!end].died_with_fresh_bytes)
		return;
	if (connection.is_ending)
		settle(end);
	if (has_fresh_bytes(end))
		allow_for_unseen_reader(end);
	struct request request = {
		.call = CALL_POLL, .form = FORM_RAW, .flags = POLLIN, .timeout = PATIENCE};
	if (one_in(2)) {
		if (!(stage_ask(LANES, end, request).result & POLLIN))
			stage_fail("a wait that we cannot see does not end");
	} else {
		request = draw_transfer(CALL_RECV, 1 + below(backlog(end)), MSG_WAITALL);
		request.form = FORM_RAW;
		request.timeout = PATIENCE;
		compare_recv(end, request);
		self->avoids_lanes = true;
	}
	connection.has_left_lane = connection.has_had_lane;
}

void step_raw_write(int end)
{
	struct request send = {
		.call = CALL_SEND, .form = FORM_RAW, .size = 1 + below(1000), .timeout = PATIENCE};

	if (connection.is_ending || backlog(!end) + send.size > capacity)
		return;
	compare_send(end, send);
	allow_for_raw_call(end);
}

/* A write that is larger than any buffer, while the reader does other things between its reads. */
void step_flood(int end)
{
	int size = 1 + below(stage.verbs_address ? LARGEST_CALL / 4 : LARGEST_CALL);
	struct request send = draw_transfer(CALL_SEND, size, 0);

	/* The kernel wakes no reader for the last few bytes, if they are below its mark. */
	if (connection.is_ending || connection.ends[!end].low_water > 1)
		return;
	send.timeout = NO_TIMEOUT;
	send.value = one_in(2);
	send.position = connection.ends[end].sent;
	connection.ends[end].sent += size;
	start_in_both(end, send);
	while (backlog(!end)) {
		int part = 1 + below(size);
		struct request recv = draw_transfer(
			CALL_RECV, part < backlog(!end) ? part : backlog(!end), MSG_WAITALL);

		for (enum world world = KERNEL; world <= LANES && send.value; world++)
			stage_signal(world, end, part & 1 ? INTERRUPTING_SIGNAL : RESTARTING_SIGNAL,
				     0);
		if (one_in(30))
			step_pin(!end);
		recv.timeout = NO_TIMEOUT;
		recv.position = connection.ends[!end].received;
		start_in_both(!end, recv);
		int expected = stage_finish(KERNEL, !end).result;
		reconcile_recv(!end, recv, expected, stage_finish(LANES, !end).result);
	}
	finish_in_both(end);
}

/* Both ends write megabytes before either reads. */
void step_cross(int end)
{
	struct end *ends = connection.ends;

	if (connection.is_ending || ends[end].low_water > 1 || ends[!end].low_water > 1)
		return;
	drain(end);
	drain(!end);
	for (end = CLIENT; end <= SERVER; end++) {
		struct request send = draw_transfer(CALL_SEND, 1 + below(CROSSING_LIMIT), 0);

		send.timeout = NO_TIMEOUT;
		send.position = ends[end].sent;
		ends[end].sent += send.size;
		ends[!end].is_congested = true;
		start_in_both(end, send);
	}
	for (end = CLIENT; end <= SERVER; end++)
		finish_in_both(end);
	for (end = CLIENT; end <= SERVER; end++) {
		struct request recv = draw_transfer(CALL_RECV, backlog(end), MSG_WAITALL);

		recv.timeout = NO_TIMEOUT;
		recv.position = ends[end].received;
		start_in_both(end, recv);
		int expected = stage_finish(KERNEL, end).result;
		reconcile_recv(end, recv, expected, stage_finish(LANES, end).result);
	}
}

static void open_sides(void)
{
	struct request request = draw(CALL_SIDES_OPEN);

	request.variant |= one_in(2) ? ~0U : 0;
	for (enum world world = KERNEL; world <= LANES; world++) {
		request.value = world == KERNEL ? KERNEL_LISTENER : route;
		request.timeout = world == LANES && stage.preload ? RETURN_PATIENCE : 0;
		for (request.flags = CLIENT; request.flags <= SERVER; request.flags++)
			stage_start(world, (int)request.flags, request);
		if (stage_finish(world, CLIENT).result || stage_finish(world, SERVER).result)
			stage_fail("there are no further connections");
	}
}

/* One byte goes on each of a few other connections, some on lanes and some on TCP. */
void step_order(int end)
{
	open_sides();
	for (int turn = 0; turn < ORDER_TURNS; turn++, end = below(2)) {
		int order[SIDE_COUNT] = {0};

		for (int i = 0; i < SIDE_COUNT; i++) {
			int place = below(i + 1);

			order[i] = order[place];
			order[place] = i;
		}
		compare_exactly(!end, draw(CALL_SIDES_GATHER));
		for (int i = 0; i < SIDE_COUNT; i++) {
			struct request arrival = draw_with(CALL_SIDES_AWAIT, order[i]);

			arrival.timeout = PATIENCE;
			compare_exactly(end, draw_with(CALL_SIDES_SEND, order[i]));
			/* A network keeps no order among connections. */
			if (stage.verbs_address)
				compare_exactly(!end, arrival);
		}
		int expected = stage_ask(KERNEL, !end, draw(CALL_SIDES_GATHER)).result;
		int got = stage_ask(LANES, !end, draw(CALL_SIDES_GATHER)).result;
		if (got < 0 ||
		    allow_for_guessed_order(expected, got) != allow_for_guessed_order(got, got))
			stage_fail("the order differs");
	}
	compare_exactly(CLIENT, draw(CALL_SIDES_CLOSE));
	compare_exactly(SERVER, draw(CALL_SIDES_CLOSE));
}
