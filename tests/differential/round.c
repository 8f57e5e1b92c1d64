#include "base/sys.h"
#include "steps.h"

#define MOST_STEPS 60

struct totals totals;
int route, capacity;

static void step_pause(int end)
{
	(void)end;
	pause_briefly();
}

static const struct step {
	const char *name;
	void (*take)(int end);
	int weight, late_weight; /* in the first two thirds of a round, and in the last */
	bool wants_lane;	 /* it is often taken just after a lane has been sought */
} steps[] = {
	{"send", step_send, 250, 200, false},
	{"recv", step_recv, 200, 200, false},
	{"drain", drain, 50, 30, false},
	{"talk", step_talk, 60, 30, false},
	{"age", step_age, 10, 15, true},
	{"look", step_look, 80, 60, false},
	{"epoll", step_epoll, 120, 120, false},
	{"option", step_option, 40, 60, false},
	{"sleep", step_sleep, 60, 30, false},
	{"thread", step_thread, 40, 20, false},
	{"two writers", step_two_writers, 10, 5, false},
	{"flood", step_flood, 15, 5, false},
	{"cross", step_cross, 6, 3, false},
	{"order", step_order, 3, 0, false},
	{"pause", step_pause, 20, 10, false},
	{"raw read", step_raw_read, 4, 15, true},
	{"raw write", step_raw_write, 1, 8, true},
	{"dup", step_dup, 15, 15, false},
	{"holder", step_holder, 5, 12, true},
	{"pin", step_pin, 2, 12, true},
	{"pin both", step_pin_both, 1, 6, true},
	{"exec", step_exec, 0, 6, true},
	{"successor", step_successor, 2, 12, true},
	{"spawn", step_spawn, 15, 15, true},
	{"limit", step_limit, 8, 15, false},
	{"stop", step_stop, 40, 60, false},
	{"lose", step_lose, 2, 4, true},
	{"shutdown", step_shutdown, 3, 60, true},
	{"close", step_close, 1, 40, true},
	{"exit", step_exit, 1, 15, true},
	{"kill", step_kill, 3, 30, true},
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
	route = stage.only_defaults ? DEFAULT_ROUTE : below(ROUTE_COUNT);
	connection = (struct connection){0};
	for (int end = CLIENT; end <= SERVER; end++) {
		struct request request =
			draw_with(end == CLIENT ? CALL_CONNECT : CALL_ACCEPT, route);

		if (one_in(8))
			fork_successor(end, false);
		int error = stage_ask(LANES, end, request).result;
		request.value = KERNEL_LISTENER;
		request.size = KERNEL_BUFFER;
		if (error || stage_ask(KERNEL, end, request).result)
			stage_fail("there is no connection");
		connection.ends[end].is_open = true;
		connection.ends[end].low_water = 1;
	}
	if (!one_in(5))
		step_talk(CLIENT);
}

static void close_connection(void)
{
	for (int end = CLIENT; end <= SERVER; end++) {
		struct end *self = &connection.ends[end];

		if (self->is_open) {
			forget_registration(end);
			compare_exactly(end, draw(CALL_CLOSE));
		}
		if (self->holders[KERNEL])
			end_holder(end);
		while (self->successors) {
			end_process(end);
			if (self->parent_holds[self->successors])
				compare_exactly(end, draw(CALL_CLOSE));
		}
		compare_exactly(end, draw_with(CALL_LIMIT, -1));
	}
	totals.rounds++;
}

/* Left to chance, few steps would meet fresh bytes on a lane, and fewer a stopped peer too. */
static void set_scene(int end)
{
	if (connection.is_ending)
		return;
	seek_lane(end);
	for (int writer = CLIENT; writer <= SERVER; writer++) {
		if (!backlog(!writer) && one_in(2))
			send_surely(writer, 1);
		if (one_in(3))
			step_recv(!writer);
	}
	if (one_in(3))
		stage_stop(!end);
}

void play_round(uint64_t seed, int kernel_capacity)
{
	capacity = kernel_capacity < CAPACITY ? kernel_capacity : CAPACITY;
	stage_begin_round(seed);
	seed_step(seed, 0);
	int count = 3 + below(MOST_STEPS);
	open_connection();
	for (int i = 1; i <= count && !connection.is_over; i++) {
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
		if (step->wants_lane && one_in(2))
			set_scene(end);
		step->take(end);
		totals.steps++;
	}
	if (connection.is_ending && !connection.is_over)
		settle_both();
	close_connection();
}
