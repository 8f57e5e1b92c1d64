#include "round.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/io.h"
#include "compare.h"
#include "sides.h"

#define MOST_STEPS 60
#define ORDER_TURNS 4
#define SHORT_TIMEOUT 1
#define WARM_UP_TRIES (CALLS_BEFORE_A_LANE + (stage.verbs_address ? 220 : 40))
/* What a new connection on loopback takes before anybody reads. */
#define CROSSING_LIMIT 2000000

static unsigned short random_state[3];
static int capacity, route, returns;
/* For each reader. Crossings are meant to overflow a lane, and are left out of the totals. */
static struct crossed {
	uint64_t bytes, on_tcp;
} crossed[2];
static bool is_over, has_handed_back;

/* Each step has numbers of its own, so that a short count in one does not change the next. */
static void seed_step(uint64_t seed, int step)
{
	uint64_t mixed = (seed * 1000 + step) * UINT64_C(0x9e3779b97f4a7c15);

	mixed = (mixed ^ mixed >> 31) * UINT64_C(0xbf58476d1ce4e5b9) >> 16;
	memcpy(random_state, &mixed, sizeof(random_state));
}

static int below(int limit)
{
	return (int)(erand48(random_state) * limit);
}

static bool one_in(int count)
{
	return !below(count);
}

/* Every order of magnitude is as likely, and so are sizes beside a power of two. */
static int draw_size(int most)
{
	int power = 1 << below(21);
	int size = one_in(3) ? power - 1 + below(3) : 1 + below(power);

	return size < most ? size : most;
}

static struct request draw(enum call call)
{
	return (struct request){.call = call, .variant = below(INT32_MAX)};
}

static struct request draw_with(enum call call, int value)
{
	struct request request = draw(call);

	request.value = value;
	return request;
}

static struct request draw_transfer(enum call call, int size, uint32_t flags)
{
	struct request request = draw(call);

	request.form = flags ? FORM_PLAIN + below(FORM_COUNT - FORM_PLAIN) : below(FORM_COUNT);
	request.flags = flags;
	request.size = size;
	request.timeout = one_in(3) ? SHORT_TIMEOUT : 0;
	return request;
}

static uint32_t draw_events(void)
{
	return (one_in(4) ? 0 : POLLIN) | (one_in(2) ? POLLOUT : 0) | (one_in(2) ? POLLRDHUP : 0) |
	       (one_in(4) ? POLLPRI : 0);
}

static void pause_briefly(void)
{
	usleep(below(stage.verbs_address ? 5000 : 400));
}

static void settle_both(void)
{
	settle(CLIENT);
	settle(SERVER);
}

static void step_send(int end)
{
	int room = (connection.is_ending ? SURE_BUFFER : capacity) - backlog(!end);
	int size = draw_size(room > 0 ? room : 0);

	compare_send(end, draw_transfer(CALL_SEND, size, one_in(3) ? MSG_NOSIGNAL : 0));
}

static void step_recv(int end)
{
	uint32_t flags = (one_in(5) ? MSG_PEEK : 0) | (one_in(5) ? MSG_WAITALL : 0) |
			 (one_in(10) ? MSG_TRUNC : 0);
	const struct end *self = &connection.ends[end];
	int in_sight = self->is_congested ? self->shown : SURE_BUFFER;
	int size = draw_size(flags & MSG_PEEK ? in_sight : LARGEST_CALL);

	compare_recv(end, draw_transfer(CALL_RECV, size, flags));
}

static void drain(int end)
{
	if (!backlog(end))
		return;
	struct request request = draw_transfer(CALL_RECV, backlog(end), MSG_WAITALL);
	request.timeout = PATIENCE;
	compare_recv(end, request);
}

static void step_look(int end)
{
	static const enum call calls[] = {CALL_POLL, CALL_SELECT, CALL_FIONREAD};
	struct request request = draw(calls[below(ARRAY_SIZE(calls))]);

	request.flags = draw_events();
	compare_state(end, request);
}

static void register_for(int end, uint32_t events)
{
	struct end *self = &connection.ends[end];
	struct request request =
		draw_with(CALL_EPOLL_CTL, self->registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);

	request.flags = self->registered = events | EPOLLERR;
	self->owes_output_edge = true;
	self->arrivals_at_edge = 0;
	compare_exactly(end, request);
}

static void step_epoll(int end)
{
	if (!connection.ends[end].registered || one_in(5))
		register_for(end, draw_events() | (one_in(2) ? EPOLLET : 0) |
					  (one_in(4) ? EPOLLONESHOT : 0));
	else if (one_in(15))
		forget_registration(end);
	if (!one_in(4))
		compare_epoll_wait(end);
}

static void step_option(int end)
{
	static const int names[] = {SO_ERROR, SO_ERROR, SO_LINGER, SO_KEEPALIVE};
	struct end *self = &connection.ends[end];
	struct request request = draw(CALL_GET_OPTION);

	if (one_in(4)) {
		self->low_water = one_in(2) ? 1 : 1 + draw_size(HIGHEST_LOW_WATER - 1);
		request = draw_with(CALL_LOW_WATER, self->low_water);
	} else if (one_in(4)) {
		request = draw_with(CALL_LINGER, below(3) - 1);
		self->aborts = !request.value;
	} else {
		request.flags = names[below(ARRAY_SIZE(names))];
	}
	compare_exactly(end, request);
}

static void step_dup(int end)
{
	forget_registration(end);
	compare_exactly(end, draw(CALL_DUP));
}

static void expect_hand_back(void)
{
	const struct end *ends = connection.ends;

	has_handed_back |=
		!connection.may_hand_back && (ends[CLIENT].received > ends[CLIENT].tcp_received ||
					      ends[SERVER].received > ends[SERVER].tcp_received);
	connection.may_hand_back = true;
}

static bool has_gone(const struct end *end)
{
	return !end->is_open || (end->shut_read && end->shut_write);
}

/* What a peer has left behind is handed on in a local socket, which is alike only for reading. */
static void check_remainder(int end)
{
	if (!has_gone(&connection.ends[!end]) || !backlog(end))
		return;
	compare_last_words(end);
	is_over = true;
}

/* A shutdown for reading cannot be handed on while unread bytes are on their way back to TCP. */
static void prepare_to_forsake(int end)
{
	if (connection.ends[end].shut_read && backlog(end))
		compare_recv(end, draw_transfer(CALL_RECV, backlog(end), 0));
	expect_hand_back();
}

static void step_pin(int end)
{
	prepare_to_forsake(end);
	connection.is_pinned = true;
	compare_exactly(end, draw(CALL_PIN));
	check_remainder(end);
}

static void step_pin_both(int end)
{
	struct request request = draw(CALL_PIN);

	if (has_gone(&connection.ends[CLIENT]) || has_gone(&connection.ends[SERVER]))
		return;
	prepare_to_forsake(end);
	prepare_to_forsake(!end);
	connection.is_pinned = true;
	stage_start(LANES, !end, request);
	compare_exactly(end, request);
	if (stage_finish(LANES, !end).result != stage_ask(KERNEL, !end, request).result)
		stage_fail("the results differ");
}

static void step_exec(int end)
{
	forget_registration(end);
	prepare_to_forsake(end);
	connection.is_pinned = true;
	compare_exactly(end, draw(CALL_EXEC));
	check_remainder(end);
}

static bool is_held_elsewhere(const struct end *self)
{
	return self->holders[KERNEL] || (self->heirs && self->parent_holds[self->heirs - 1]);
}

/* What waits at the sender hides the end of the stream, so a large backlog is read at once. */
static void begin_ending(void)
{
	connection.is_ending = true;
	for (int end = CLIENT; end <= SERVER; end++) {
		if (connection.ends[end].is_congested && connection.ends[end].is_open) {
			if (one_in(5))
				step_pin(end);
			if (!is_over)
				drain(end);
		}
	}
}

static void step_shutdown(int end)
{
	struct end *self = &connection.ends[end];
	int how = one_in(4) ? SHUT_RDWR : one_in(4) ? SHUT_RD : SHUT_WR;

	if (how != SHUT_WR) {
		begin_ending();
		settle_both();
	}
	compare_exactly(end, draw_with(CALL_SHUTDOWN, how));
	self->shut_read |= how != SHUT_WR;
	self->shut_write |= how != SHUT_RD;
	/* A direction that has yet to switch, or a shutdown of both, takes the lane with it. */
	connection.may_hand_back = true;
	begin_ending();
}

/* `request` takes the socket from the actor. */
static void let_go(int end, struct request request)
{
	struct end *self = &connection.ends[end];
	bool is_shared = is_held_elsewhere(self);

	if (is_shared) {
		expect_hand_back();
		begin_ending();
	}
	bool resets = !is_shared && (backlog(end) || self->aborts);
	if (resets || is_shared)
		settle_both();
	compare_exactly(end, request);
	self->is_open = false;
	self->registered = 0;
	is_over = resets && connection.ends[!end].is_congested;
	if (is_over)
		compare_last_words(!end);
	else
		begin_ending();
}

static void step_close(int end)
{
	if (one_in(2))
		drain(end);
	/* An entry outlives the descriptor if another process has the socket. */
	if (is_held_elsewhere(&connection.ends[end]))
		forget_registration(end);
	let_go(end, draw(CALL_CLOSE));
}

static void end_holder(int end)
{
	struct request request = draw(CALL_END_HOLDER);

	for (enum world world = KERNEL; world <= LANES; world++) {
		request.value = connection.ends[end].holders[world];
		connection.ends[end].holders[world] = 0;
		stage_ask(world, end, request);
	}
}

static void step_holder(int end)
{
	struct end *self = &connection.ends[end];
	struct request request = draw(CALL_FORK_HOLDER);

	if (self->holders[KERNEL]) {
		end_holder(end);
		return;
	}
	for (enum world world = KERNEL; world <= LANES; world++)
		self->holders[world] = stage_ask(world, end, request).result;
	/* A holder that is killed is still counted, which costs a hand-back at the close. */
	connection.may_hand_back = true;
}

static void fork_heir(int end, bool parent_holds)
{
	struct end *self = &connection.ends[end];

	forget_registration(end);
	self->parent_holds[self->heirs++] = parent_holds;
	compare_exactly(end, draw_with(CALL_FORK_HEIR, parent_holds));
}

static void step_heir(int end)
{
	struct end *self = &connection.ends[end];

	if (self->holders[KERNEL] || is_held_elsewhere(self) || self->heirs == 2)
		return;
	expect_hand_back();
	fork_heir(end, one_in(2));
	/* Its first use is what takes the socket over. */
	stage_ask(LANES, end, (struct request){.call = CALL_FIONREAD});
	check_remainder(end);
}

static void step_exit(int end)
{
	struct end *self = &connection.ends[end];

	if (!self->heirs || self->holders[KERNEL])
		return;
	forget_registration(end);
	if (is_held_elsewhere(self)) {
		compare_exactly(end, draw(CALL_END_HEIR));
	} else {
		/* A death resets a verbs lane, and a connection that is being handed back. */
		bool dies = one_in(2) && !stage.verbs_address && !connection.may_hand_back;

		let_go(end, draw_with(CALL_END_HEIR, dies ? SIGKILL : 0));
	}
	self->heirs--;
}

static void start_in_both(int end, struct request request)
{
	stage_start(KERNEL, end, request);
	stage_start(LANES, end, request);
}

/* Nothing shows when the call has begun, so the signal is repeated. */
static void interrupt(int end)
{
	for (enum world world = KERNEL; world <= LANES; world++) {
		for (int i = 0; i < PATIENCE && !stage_has_answered(world, end, i > 0); i++)
			stage_signal(world, end, INTERRUPTING_SIGNAL);
		if (stage_finish(world, end).result != -EINTR)
			stage_fail("a signal did not interrupt the call");
	}
}

static struct request draw_sleep(int end)
{
	static const enum call calls[] = {CALL_RECV, CALL_RECV, CALL_POLL, CALL_SELECT,
					  CALL_EPOLL_WAIT};
	struct request request = draw(calls[below(ARRAY_SIZE(calls))]);

	request.flags = POLLIN;
	if (request.call == CALL_RECV)
		request = draw_transfer(CALL_RECV, 1 + draw_size(SURE_BUFFER), 0);
	if (request.call == CALL_EPOLL_WAIT)
		register_for(end, EPOLLIN | (one_in(2) ? EPOLLET : 0));
	request.position = connection.ends[end].received;
	request.timeout = one_in(2) ? NO_TIMEOUT : PATIENCE;
	return request;
}

/* One end sleeps, and is woken by a signal, by bytes or by the end of the stream. */
static void step_sleep(int end)
{
	if (connection.is_ending)
		return;
	drain(end);
	bool ends = one_in(15);
	if (ends)
		drain(!end);
	struct request request = draw_sleep(end);
	start_in_both(end, request);
	if (one_in(2))
		pause_briefly();
	if (!ends && one_in(5)) {
		interrupt(end);
		return;
	}
	if (request.call == CALL_RECV && request.timeout == NO_TIMEOUT && one_in(2)) {
		stage_signal(KERNEL, end, RESTARTING_SIGNAL);
		stage_signal(LANES, end, RESTARTING_SIGNAL);
	}
	if (one_in(20))
		step_pin(!end);
	if (ends) {
		compare_exactly(!end, draw_with(CALL_SHUTDOWN, SHUT_WR));
		connection.is_ending = connection.may_hand_back = true;
		connection.ends[!end].shut_write = true;
	} else {
		int least = connection.ends[end].low_water;
		struct request send =
			draw_transfer(CALL_SEND, least + draw_size(SURE_BUFFER - least), 0);

		send.timeout = PATIENCE;
		compare_send(!end, send);
	}

	int expected = stage_finish(KERNEL, end).result;
	int got = stage_finish(LANES, end).result;
	if (request.call != CALL_RECV) {
		if (got != expected)
			stage_fail("the events differ");
	} else if (got > expected && expected > 0) {
		/* The kernel too may return before the whole of a write is there. */
		request.position += expected;
		request.size = got - expected;
		request.form = FORM_PLAIN;
		request.flags = MSG_WAITALL;
		reconcile_recv(end, request, expected + stage_ask(KERNEL, end, request).result,
			       got);
	} else {
		reconcile_recv(end, request, expected, got);
	}
}

/* A write that is larger than any buffer, while the reader does other things between its reads. */
static void step_flood(int end)
{
	int size = 1 + below(stage.verbs_address ? LARGEST_CALL / 4 : LARGEST_CALL);
	struct request send = draw_transfer(CALL_SEND, size, 0);

	/* The kernel wakes no reader for the last few bytes, if they are below its mark. */
	if (connection.is_ending || connection.ends[!end].low_water > 1)
		return;
	send.timeout = NO_TIMEOUT;
	send.position = connection.ends[end].sent;
	connection.ends[end].sent += size;
	start_in_both(end, send);
	while (backlog(!end)) {
		int part = 1 + below(size);
		struct request recv = draw_transfer(
			CALL_RECV, part < backlog(!end) ? part : backlog(!end), MSG_WAITALL);

		if (one_in(30))
			step_pin(!end);
		recv.timeout = NO_TIMEOUT;
		recv.position = connection.ends[!end].received;
		start_in_both(!end, recv);
		int expected = stage_finish(KERNEL, !end).result;
		reconcile_recv(!end, recv, expected, stage_finish(LANES, !end).result);
	}
	if (stage_finish(KERNEL, end).result != stage_finish(LANES, end).result)
		stage_fail("the results differ");
}

/* Both ends write megabytes before either reads. */
static void step_cross(int end)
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
		crossed[!end].bytes += send.size;
		crossed[!end].on_tcp -= ends[!end].tcp_received;
		start_in_both(end, send);
	}
	for (end = CLIENT; end <= SERVER; end++)
		if (stage_finish(KERNEL, end).result != stage_finish(LANES, end).result)
			stage_fail("the results differ");
	for (end = CLIENT; end <= SERVER; end++) {
		struct request recv = draw_transfer(CALL_RECV, backlog(end), MSG_WAITALL);

		recv.timeout = NO_TIMEOUT;
		recv.position = ends[end].received;
		start_in_both(end, recv);
		int expected = stage_finish(KERNEL, end).result;
		reconcile_recv(end, recv, expected, stage_finish(LANES, end).result);
		crossed[end].on_tcp += ends[end].tcp_received;
	}
}

/* Sends single bytes until one has come by the lane, and returns whether one has. */
static bool warm_up(int end)
{
	const struct end *reader = &connection.ends[!end];

	drain(!end);
	for (int i = 0; i < WARM_UP_TRIES; i++) {
		uint64_t before = reader->tcp_received;

		compare_send(end,
			     (struct request){.call = CALL_SEND, .size = 1, .timeout = PATIENCE});
		drain(!end);
		if (reader->tcp_received == before)
			return true;
		warm_up_pause(i);
	}
	return false;
}

static void step_return(int end)
{
	const struct end *ends = connection.ends;

	if (!connection.is_ending && !connection.is_pinned && !is_held_elsewhere(&ends[end]) &&
	    !is_held_elsewhere(&ends[!end]) && ends[end].low_water == 1 &&
	    ends[!end].low_water == 1)
		returns += warm_up(end) && warm_up(!end) && has_handed_back;
}

static void step_spawn(int end)
{
	prepare_to_forsake(end);
	compare_exactly(end, draw(CALL_SPAWN));
	check_remainder(end);
	if (!is_over && !stage_is_stopped(!end) && one_in(2))
		step_return(end);
}

/* The steps that follow are this end's, until one of them needs the other. */
static void step_stop(int end)
{
	if (connection.is_ending || stage_is_stopped(!end))
		stage_continue(!end);
	else
		stage_stop(!end);
}

static void step_limit(int end)
{
	int resource = one_in(2) ? RLIMIT_NOFILE : RLIMIT_AS;

#ifdef __SANITIZE_ADDRESS__
	resource = RLIMIT_NOFILE;
#endif
	/* Lanes that no longer fit are given up. */
	if (resource == RLIMIT_AS)
		prepare_to_forsake(end);
	compare_exactly(end, draw_with(CALL_LIMIT, one_in(4) ? -1 : resource));
	if (resource == RLIMIT_AS)
		check_remainder(end);
}

static void open_sides(void)
{
	struct request request = draw(CALL_SIDES_OPEN);

	request.variant |= one_in(2) ? ~0U : 0;
	for (enum world world = KERNEL; world <= LANES; world++) {
		request.value = world == KERNEL ? KERNEL_LISTENER : route;
		request.size = world == KERNEL ? 0 : WARM_UP_TRIES;
		for (request.flags = CLIENT; request.flags <= SERVER; request.flags++)
			stage_start(world, (int)request.flags, request);
		if (stage_finish(world, CLIENT).result || stage_finish(world, SERVER).result)
			stage_fail("there are no further connections");
	}
}

/* One byte goes on each of a few other connections, some on lanes and some on TCP. */
static void step_order(int end)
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
			/* A fabric keeps no order among connections. */
			if (stage.verbs_address)
				compare_exactly(!end, arrival);
		}
		/* The kernel tells no time of arrival, so a byte that came by TCP has no sure
		 * place. */
		struct request gather = draw(CALL_SIDES_GATHER);
		gather.flags = stage_ask(LANES, !end, draw(CALL_SIDES_PATHS)).result;
		compare_exactly(!end, gather);
	}
	compare_exactly(CLIENT, draw(CALL_SIDES_CLOSE));
	compare_exactly(SERVER, draw(CALL_SIDES_CLOSE));
}

static void step_pause(int end)
{
	(void)end;
	pause_briefly();
}

static const struct step {
	const char *name;
	void (*take)(int end);
	int weight, late_weight; /* in the first two thirds of a round, and in the last */
} steps[] = {
	{"send", step_send, 250, 200},	    {"recv", step_recv, 200, 200},
	{"drain", drain, 50, 30},	    {"look", step_look, 80, 60},
	{"epoll", step_epoll, 120, 120},    {"option", step_option, 40, 60},
	{"sleep", step_sleep, 60, 30},	    {"flood", step_flood, 15, 5},
	{"pause", step_pause, 20, 10},	    {"dup", step_dup, 15, 15},
	{"holder", step_holder, 5, 12},	    {"pin", step_pin, 2, 12},
	{"pin both", step_pin_both, 1, 6},  {"exec", step_exec, 0, 3},
	{"heir", step_heir, 1, 10},	    {"exit", step_exit, 2, 60},
	{"shutdown", step_shutdown, 3, 70}, {"close", step_close, 1, 50},
	{"stop", step_stop, 40, 60},	    {"spawn", step_spawn, 15, 15},
	{"return", step_return, 10, 10},    {"cross", step_cross, 6, 3},
	{"limit", step_limit, 8, 15},	    {"order", step_order, 3, 0},
};

static const struct step *draw_step(bool is_late)
{
	const struct step *chosen = NULL;
	int total = 0;

	for (const struct step *step = steps; step < steps + ARRAY_SIZE(steps); step++) {
		int weight = is_late ? step->late_weight : step->weight;

		total += weight;
		if (below(total) < weight)
			chosen = step;
	}
	return chosen;
}

static void open_connection(void)
{
	route = stage.only_defaults ? DEFAULT_ROUTE
				    : below(one_in(2) ? ROUTE_COUNT : EAGER_ROUTE_COUNT);
	returns = 0;
	connection = (struct connection){0};
	is_over = has_handed_back = false;
	for (int end = CLIENT; end <= SERVER; end++) {
		struct request request =
			draw_with(end == CLIENT ? CALL_CONNECT : CALL_ACCEPT, route);

		if (one_in(8))
			fork_heir(end, false);
		int error = stage_ask(LANES, end, request).result;
		request.value = KERNEL_LISTENER;
		request.size = KERNEL_BUFFER;
		if (error || stage_ask(KERNEL, end, request).result)
			stage_fail("there is no connection");
		connection.ends[end].is_open = true;
		connection.ends[end].low_water = 1;
	}
	if ((route < EAGER_ROUTE_COUNT || route == DEFAULT_ROUTE) && !one_in(4)) {
		warm_up(CLIENT);
		warm_up(SERVER);
	}
}

static void close_connection(struct totals *totals)
{
	for (int end = CLIENT; end <= SERVER; end++) {
		struct end *self = &connection.ends[end];

		if (self->is_open) {
			forget_registration(end);
			compare_exactly(end, draw(CALL_CLOSE));
		}
		if (self->holders[KERNEL])
			end_holder(end);
		while (self->heirs) {
			compare_exactly(end, draw(CALL_END_HEIR));
			if (self->parent_holds[--self->heirs])
				compare_exactly(end, draw(CALL_CLOSE));
		}
		compare_exactly(end, draw_with(CALL_LIMIT, -1));
		uint64_t bytes = self->received - crossed[end].bytes;
		totals->bytes += bytes;
		totals->bytes_off_tcp +=
			bytes - size_min(bytes, self->tcp_received - crossed[end].on_tcp);
		crossed[end] = (struct crossed){0};
	}
	totals->rounds++;
	totals->returns += returns;
	totals->hand_backs += has_handed_back;
}

void play_round(uint64_t seed, int kernel_capacity, struct totals *totals)
{
	capacity = kernel_capacity < LARGEST_CALL / 2 ? kernel_capacity : LARGEST_CALL / 2;
	stage_begin_round(seed);
	seed_step(seed, 0);
	int count = 3 + below(MOST_STEPS);
	open_connection();
	for (int i = 1; i <= count && !is_over; i++) {
		seed_step(seed, i);
		const struct step *step = draw_step(3 * i > 2 * count || connection.is_ending);
		int end = stage_is_stopped(CLIENT) || (!stage_is_stopped(SERVER) && below(2));

		if (connection.is_ending)
			settle_both();
		if (!connection.ends[end].is_open && connection.ends[end].holders[KERNEL] &&
		    one_in(3)) {
			stage_note("step %d: the last holder goes", i);
			end_holder(end);
			continue;
		}
		end ^= !connection.ends[end].is_open;
		if (!connection.ends[end].is_open)
			break;
		stage_note("step %d: %s", i, step->name);
		step->take(end);
		totals->steps++;
	}
	if (connection.is_ending && !is_over)
		settle_both();
	close_connection(totals);
}
