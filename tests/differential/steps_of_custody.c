/* Steps that change who holds a socket, or end the connection. */
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>

#include "forced.h"
#include "steps.h"

#define MOST_ACTS_WHILE_CUT 3

bool is_held_elsewhere(int end)
{
	const struct end *self = &connection.ends[end];

	return self->holders[KERNEL] ||
	       (self->successors && self->parent_holds[self->successors - 1]);
}

/* The call must return, whatever the peer's process does. */
static void give_away(int end, struct request request)
{
	bool is_fresh = has_fresh_bytes(end);

	if (request.call == CALL_FORK_HOLDER) {
		for (enum world world = KERNEL; world <= LANES; world++)
			connection.ends[end].holders[world] = stage_ask(world, end, request).result;
	} else {
		compare_exactly(end, request);
	}
	connection.has_left_lane = connection.has_had_lane;
	if (is_fresh)
		allow_for_fresh_bytes(end, request.call);
	allow_for_unread_fresh_bytes(end);
}

void step_dup(int end)
{
	if (one_in(4)) {
		give_away(end, draw(CALL_DUP_OVER_HIGH));
		return;
	}
	forget_registration(end);
	compare_exactly(end, draw(CALL_DUP));
}

static struct request draw_pin(int end)
{
	struct request request = draw_with(CALL_PIN, below(PIN_COUNT));

	connection.ends[end].avoids_lanes = true;
	connection.ends[end].is_plain |= request.value == PIN_BY_PASSING;
	return request;
}

void step_pin(int end)
{
	struct request request = draw_pin(end);

	if (request.value == PIN_BY_OPTION)
		compare_exactly(end, request);
	else
		give_away(end, request);
}

void step_pin_both(int end)
{
	if (!connection.ends[!end].is_open)
		return;
	bool is_fresh = has_fresh_bytes(!end);
	start_in_both(!end, draw_pin(!end));
	step_pin(end);
	finish_in_both(!end);
	if (is_fresh)
		allow_for_fresh_bytes(!end, CALL_PIN);
}

void step_exec(int end)
{
	forget_registration(end);
	connection.ends[end].is_plain = true;
	give_away(end, draw(CALL_EXEC));
}

void step_spawn(int end)
{
	give_away(end, draw(CALL_SPAWN));
}

void end_holder(int end)
{
	struct request request = draw(CALL_END_HOLDER);

	for (enum world world = KERNEL; world <= LANES; world++) {
		request.value = connection.ends[end].holders[world];
		connection.ends[end].holders[world] = 0;
		stage_ask(world, end, request);
	}
}

void step_holder(int end)
{
	if (connection.ends[end].holders[KERNEL])
		end_holder(end);
	else
		give_away(end, draw(CALL_FORK_HOLDER));
}

void fork_successor(int end, bool parent_holds)
{
	struct end *self = &connection.ends[end];

	forget_registration(end);
	self->parent_holds[self->successors++] = parent_holds;
	give_away(end, draw_with(CALL_FORK_SUCCESSOR, parent_holds));
}

void step_successor(int end)
{
	if (!is_held_elsewhere(end) && connection.ends[end].successors < 2)
		fork_successor(end, one_in(2));
}

void step_limit(int end)
{
	int resource = one_in(2) ? RLIMIT_NOFILE : RLIMIT_AS;

#ifdef __SANITIZE_ADDRESS__
	resource = RLIMIT_NOFILE;
#endif
	compare_exactly(end, draw_with(CALL_LIMIT, one_in(4) ? -1 : resource));
}

/* The steps that follow are this end's, until one of them needs the other. */
void step_stop(int end)
{
	if (stage_is_stopped(!end))
		stage_continue(!end);
	else
		stage_stop(!end);
}

/* What waits at the sender hides the end of the stream, so a large backlog is read at once. */
void begin_ending(void)
{
	connection.is_ending = true;
	for (int end = CLIENT; end <= SERVER && !connection.is_over; end++) {
		if (connection.ends[end].is_congested && connection.ends[end].is_open) {
			if (one_in(5))
				step_pin(end);
			if (!connection.is_over)
				drain(end);
		}
	}
}

static void shut_down(int end, int how)
{
	struct end *self = &connection.ends[end];

	compare_exactly(end, draw_with(CALL_SHUTDOWN, how));
	self->shut_read |= how != SHUT_WR;
	self->shut_write |= how != SHUT_RD;
}

void step_shutdown(int end)
{
	int how = one_in(4) ? SHUT_RDWR : one_in(4) ? SHUT_RD : SHUT_WR;

	/* Bytes that are still on their way would draw a reset. */
	if (how != SHUT_WR) {
		begin_ending();
		settle_both();
	}
	shut_down(end, how);
	begin_ending();
}

/* Returns whether the end will be a reset, which would overtake bytes that are on their way. */
static bool prepare_to_let_go(int end)
{
	bool is_shared = is_held_elsewhere(end);
	bool resets = !is_shared && (backlog(end) || connection.ends[end].aborts);

	if (is_shared)
		begin_ending();
	if (resets || is_shared)
		settle_both();
	return resets;
}

static void have_let_go(int end, bool resets)
{
	connection.ends[end].is_open = false;
	connection.ends[end].registered = 0;
	if (connection.is_over)
		return;
	connection.is_over = resets && connection.ends[!end].is_congested;
	if (!connection.is_over)
		begin_ending();
	else if (read_to_end(KERNEL, !end, false) != read_to_end(LANES, !end, false))
		stage_fail("the streams end differently");
}

void step_close(int end)
{
	struct request request = draw(CALL_CLOSE);

	if (one_in(2))
		drain(end);
	/* An entry outlives the descriptor if another process has the socket. */
	if (is_held_elsewhere(end))
		forget_registration(end);
	else if (connection.ends[!end].is_open && one_in(8))
		request.form = FORM_RAW;
	bool resets = prepare_to_let_go(end);
	compare_exactly(end, request);
	connection.ends[end].is_open = false;
	if (request.form == FORM_RAW)
		allow_for_raw_call(end);
	have_let_go(end, resets);
}

static void have_ended_process(int end)
{
	stage_replace(end);
	if (connection.ends[end].successors)
		connection.ends[end].successors--;
}

void end_process(int end)
{
	start_in_both(end, draw(CALL_EXIT));
	have_ended_process(end);
}

/* A holder dies with its parent, and at no moment that could be known. */
static void prepare_to_end_process(int end)
{
	if (connection.ends[end].holders[KERNEL])
		end_holder(end);
	forget_registration(end);
	if (one_in(2))
		drain(end);
}

void step_exit(int end)
{
	prepare_to_end_process(end);
	if (is_held_elsewhere(end)) {
		end_process(end);
		return;
	}
	bool resets = prepare_to_let_go(end);
	end_process(end);
	have_let_go(end, resets);
}

static void kill_in_both(int end)
{
	stage_note("  the %s is killed", end == CLIENT ? "client" : "server");
	stage_signal(KERNEL, end, SIGKILL, 0);
	stage_signal(LANES, end, SIGKILL, 0);
	have_ended_process(end);
	totals.deaths++;
}

/* It dies idle, stopped or in a call, and its peer may be in one too. */
void step_kill(int end)
{
	struct end *self = &connection.ends[end], *peer = &connection.ends[!end];

	prepare_to_end_process(end);
	if (is_held_elsewhere(end)) {
		kill_in_both(end);
		return;
	}
	if (!connection.is_ending && !backlog(!end) && one_in(2))
		send_surely(end, 1);
	bool resets = prepare_to_let_go(end);
	if (peer->shut_read)
		settle(!end);
	bool is_fresh = peer->is_open && has_fresh_bytes(!end);
	bool leaves_fresh_unread = has_fresh_bytes(end);
	bool peer_acts = peer->is_open && one_in(3);
	bool peer_gives_away = false;
	if (peer_acts) {
		struct request act = one_in(2) ? draw_pin(!end) : draw(CALL_SPAWN);

		peer_gives_away = act.call == CALL_SPAWN || act.value != PIN_BY_OPTION;
		start_in_both(!end, act);
	}
	if (one_in(4)) {
		stage_stop(end);
	} else if (one_in(3)) {
		start_in_both(end, one_in(2) ? draw_with(CALL_PIN, PIN_BY_OPTION)
					     : (struct request){.call = CALL_POLL,
								.flags = POLLPRI,
								.timeout = NO_TIMEOUT});
		pause_briefly();
	}
	kill_in_both(end);
	self->is_open = false;
	self->died_with_fresh_bytes = is_fresh;
	self->died_with_fresh_unread = leaves_fresh_unread;
	if (peer_acts)
		finish_in_both(!end);
	if (is_fresh && (peer_gives_away || peer->gave_away_fresh_bytes))
		allow_for_fresh_bytes(!end, CALL_PIN);
	if (peer->is_open && !connection.is_over)
		allow_for_killed_verbs_writer(!end);
	have_let_go(end, resets);
	if (peer_gives_away)
		allow_for_unread_fresh_bytes(!end);
}

static void act_while_cut(int end)
{
	struct end *self = &connection.ends[end];
	int room = SURE_BUFFER - backlog(!end);

	if (one_in(4))
		(one_in(2) ? step_pin : step_spawn)(end);
	else if (self->shown >= self->low_water && one_in(2))
		compare_recv(end, draw_transfer(CALL_RECV, 1 + below(self->shown), 0));
	else if (room > 0 && !connection.ends[!end].is_congested)
		compare_send(end, draw_transfer(CALL_SEND, draw_size(room), 0));
}

/* No call waits for the packets, and all that they carried arrives in the end. */
void step_lose(int end)
{
	if (connection.is_ending)
		return;
	settle_both();
	if (!stage_cut(route))
		return;
	totals.losses++;
	for (int left = 1 + below(MOST_ACTS_WHILE_CUT); left; left--)
		act_while_cut(below(2));
	bool ends = one_in(3);
	if (ends &&
	    (one_in(2) || backlog(end) || connection.ends[end].aborts || is_held_elsewhere(end))) {
		shut_down(end, SHUT_WR);
	} else if (ends) {
		compare_exactly(end, draw(CALL_CLOSE));
		connection.ends[end].is_open = false;
		connection.ends[end].registered = 0;
	}
	stage_heal();
	if (ends)
		begin_ending();
	settle_both();
}
