/*
 * The switch machine, on a real TCP leg, against a peer that tells any note and sends any header at
 * any time. It must stop stepping, tell its own notes in order, ask only for bytes that the lane
 * has, and finish once both ends have gone.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "lease/machine.h"
#include "script.h"

#define LANE_BYTES 4096

static struct scripted_lane {
	struct lane lane;
	struct lane_ops ops;
	struct lane_status status;
	uint64_t sent, released, notes[LANE_NOTE_COUNT];
	uint32_t told;
	bool is_undelivered;
	bool consumed_before_reached; /* such a peer is resent what the ring holds by then */
} scripted;

static struct requests requests;
static char bytes[LANE_BYTES];

/* NOLINTBEGIN(misc-unused-parameters) */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static uint32_t news(struct lane *lane)
{
	return scripted.status.news;
}

static void status(struct lane *lane, uint32_t wanted, bool arm, struct lane_status *result)
{
	*result = scripted.status;
}

static void refresh(struct lane *lane)
{
}

static bool has_told(enum lane_note note)
{
	return scripted.told & LANE_HEARD(note);
}

static bool may_tell(enum lane_note note)
{
	bool has_left = has_told(LANE_NOTE_LEAVE) || has_told(LANE_NOTE_FOLLOW);

	switch (note) {
	case LANE_NOTE_END:
	case LANE_NOTE_CLOSED:
		return !has_left && (requests.closed || requests.shut_write);
	case LANE_NOTE_READY:
		return !has_left && requests.may_switch_rx;
	case LANE_NOTE_SWITCH:
		return !has_left && requests.may_switch_tx;
	case LANE_NOTE_REACHED:
		return has_told(LANE_NOTE_READY);
	case LANE_NOTE_LEAVE:
	case LANE_NOTE_FOLLOW:
		return !has_told(LANE_NOTE_FOLLOW) && !has_told(LANE_NOTE_RESEND);
	case LANE_NOTE_RESEND:
		return has_told(LANE_NOTE_SWITCH);
	case LANE_NOTE_RESENT:
		return scripted.ops.is_lossless;
	default:
		return false;
	}
}

static void tell(struct lane *lane, enum lane_note note, uint64_t value)
{
	REQUIRE(!has_told(note) && may_tell(note));
	REQUIRE(note != LANE_NOTE_RESEND || value <= scripted.sent);
	scripted.told |= LANE_HEARD(note);
	scripted.is_undelivered = !scripted.ops.is_lossless;
}

static uint64_t heard(struct lane *lane, enum lane_note note)
{
	return scripted.notes[note];
}

static bool delivered(struct lane *lane)
{
	return !scripted.is_undelivered;
}

static void sent(struct lane *lane, uint64_t *total, uint64_t *released)
{
	*total = scripted.sent;
	*released = scripted.released;
}

static struct iovec kept(struct lane *lane, uint64_t from)
{
	REQUIRE(from < scripted.sent);
	REQUIRE(scripted.sent - from <= LANE_BYTES || scripted.consumed_before_reached);
	return (struct iovec){bytes, size_min(scripted.sent - from, LANE_BYTES)};
}

static void report(struct lane *lane)
{
	scripted.is_undelivered = !scripted.ops.is_lossless;
}

static void abandon(struct lane *lane)
{
	scripted.status.news |= LANE_BROKEN;
}
/* NOLINTEND(misc-unused-parameters) */

enum move {
	PEER_TELLS,
	PEER_SENDS_ON_LANE,
	PEER_CONSUMES,
	PEER_SENDS_ON_LEG,
	PEER_SENDS_RESYNC,
	PEER_HANGS_UP,
	LANE_DELIVERS,
	LANE_FAILS,
	PROGRAM_SENDS,
	PROGRAM_RECEIVES,
	PROGRAM_RECEIVES_UNSEEN,
	PROGRAM_ASKS,
	PROGRAM_TAKES_STAND_IN,
	TIME_PASSES,
	MOVE_COUNT,
};

static void hear_note(const struct machine *machine, struct script *script)
{
	enum lane_note note = script_number(script, 1) % LANE_NOTE_COUNT;
	uint64_t value =
		script_number_near(script, note == LANE_NOTE_RESEND ? scripted.status.consumed
								    : machine->leg->received);

	/* In shared memory a value can change after it has been heard. */
	if (scripted.ops.is_lossless || !(scripted.status.news & LANE_HEARD(note)))
		scripted.notes[note] = value;
	scripted.status.news |= LANE_HEARD(note);
}

static void send_resync(const struct machine *machine, int peer, struct script *script)
{
	uint64_t switch_offset = script_number_near(script, machine->leg->received);
	struct resync header =
		resync_encode(switch_offset, script_number_near(script, scripted.status.consumed));

	sys_send(peer, &header, sizeof(header) - script_number(script, 1) % sizeof(header),
		 MSG_DONTWAIT);
}

static size_t moved(ssize_t result)
{
	return result > 0 ? (size_t)result : 0;
}

static void program_sends(struct machine *machine, size_t size)
{
	if (requests.closed || requests.shut_write)
		return;
	if (machine_sends(machine) == OVER_LEG)
		machine->leg->sent += moved(sys_send(machine->leg->fd, bytes, size, MSG_DONTWAIT));
	else if (machine_sends(machine) == OVER_LANE)
		scripted.sent = size_min(scripted.sent + size, scripted.released + LANE_BYTES);
}

static void program_receives(struct machine *machine, size_t size)
{
	enum route_now route = machine_receives(machine);

	if (route == OVER_LEG_THEN_LANE)
		size = size_min(size, machine_tcp_left(machine));
	if (route == OVER_LEG || route == OVER_LEG_THEN_LANE)
		machine->leg->received +=
			moved(sys_recv(machine->leg->fd, bytes, size, MSG_DONTWAIT));
	else if (route == OVER_LANE)
		scripted.status.consumed += size_min(size, machine_lane_unread(machine));
}

static void program_asks(size_t choice)
{
	bool is_stale = false;
	bool *all[] = {&requests.may_switch_tx, &requests.may_switch_rx,
		       &requests.hands_over,	&requests.shut_write,
		       &requests.shut_read,	&requests.closed,
		       &requests.forsakes,	&is_stale};

	*all[choice % ARRAY_SIZE(all)] = true;
	if (!requests.leave && (is_stale || requests.hands_over || requests.forsakes))
		requests.leave = is_stale ? REASON_STALLED : REASON_EXEC;
}

/* What the lease asks between two runs. */
static void check_answers(const struct machine *machine)
{
	REQUIRE(machine_unsent(machine) <= scripted.sent);
	REQUIRE(!machine_is_released(machine) || machine_sends(machine) == OVER_LEG);
	REQUIRE(!machine_is_running(machine) ||
		!(requests.leave || requests.closed || requests.shut_write || requests.shut_read));
	REQUIRE(!machine_awaits_return(machine) || machine_lane_unread(machine));
	REQUIRE(!machine_shows_hang_up(machine) || !machine_is_running(machine));
	REQUIRE(!scripted.ops.is_lossless || !machine->leg->options.aborts || requests.closed);
}

static void make_move(struct machine *machine, int peer, enum move move, struct script *script)
{
	switch (move) {
	case PEER_TELLS:
		hear_note(machine, script);
		break;
	case PEER_SENDS_ON_LANE:
		scripted.status.arrived += script_number(script, 1);
		break;
	case PEER_CONSUMES:
		scripted.consumed_before_reached |=
			!(scripted.status.news & LANE_HEARD(LANE_NOTE_REACHED));
		scripted.released =
			size_min(scripted.released + script_number(script, 1), scripted.sent);
		break;
	case PEER_SENDS_ON_LEG:
		sys_send(peer, bytes, script_number(script, 1), MSG_DONTWAIT);
		break;
	case PEER_SENDS_RESYNC:
		send_resync(machine, peer, script);
		break;
	case PEER_HANGS_UP:
		if (script_number(script, 1) & 1)
			leg_reset(peer);
		else
			shutdown(peer, SHUT_WR);
		break;
	case LANE_DELIVERS:
		scripted.is_undelivered = false;
		break;
	case LANE_FAILS:
		scripted.status.news |= script_number(script, 1) & 1 ? LANE_CRAMPED : LANE_BROKEN;
		break;
	case PROGRAM_SENDS:
		program_sends(machine, script_number(script, 1));
		break;
	case PROGRAM_RECEIVES:
		program_receives(machine, script_number(script, 1));
		break;
	case PROGRAM_RECEIVES_UNSEEN:
		sys_recv(machine->leg->fd, bytes, script_number(script, 1), MSG_DONTWAIT);
		break;
	case PROGRAM_TAKES_STAND_IN:
		if (machine_is_orphaned(machine))
			machine_drop_unread(machine);
		break;
	case TIME_PASSES:
		requests.has_waited |= machine->course == COURSE_LEAVING;
		machine_stop_lingering(machine);
		if (machine_may_wait_in_vain(machine))
			machine_reset(machine, REASON_LANE_FAILED);
		break;
	default:
		program_asks(script_number(script, 1));
		break;
	}
}

/* Another loopback address each time keeps clear of earlier connections in TIME_WAIT. */
static bool connect_leg(int *leg, int *peer)
{
	static uint16_t count;
	struct sockaddr_in address = {.sin_family = AF_INET,
				      .sin_addr.s_addr = htonl(INADDR_LOOPBACK + count++)};
	struct sockaddr *name = (struct sockaddr *)&address;
	socklen_t length = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	REQUIRE(!bind(listener, name, length) && !listen(listener, 1) &&
		!getsockname(listener, name, &length));
	*peer = socket(AF_INET, SOCK_STREAM, 0);
	sys_set_int_option(*peer, IPPROTO_TCP, TCP_NODELAY, true);
	*leg = connect(*peer, name, length) ? -1 : accept(listener, NULL, NULL);
	REQUIRE(*leg >= 0 || errno == EINTR);
	if (*leg < 0)
		close(*peer);
	close(listener);
	return *leg >= 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, size};
	struct machine machine;
	struct leg leg = {0};
	int peer;

	scripted = (struct scripted_lane){
		.lane.ops = &scripted.ops,
		.ops = {.is_lossless = !(script_number(&script, 1) & 1),
			.news = news,
			.status = status,
			.refresh = refresh,
			.tell = tell,
			.heard = heard,
			.delivered = delivered,
			.sent = sent,
			.kept = kept,
			.report = report,
			.abandon = abandon},
	};
	/* libFuzzer's timer can interrupt a call. */
	while (!connect_leg(&leg.fd, &peer))
		;
	requests = (struct requests){0};
	machine_start(&machine, &scripted.lane, &leg, &requests);
	while (script.left && !machine_is_finished(&machine)) {
		uint64_t choice = script_number(&script, 1);

		make_move(&machine, peer, (choice & INT8_MAX) % MOVE_COUNT, &script);
		/* Several things may happen before the machine next looks. */
		if (choice > INT8_MAX)
			continue;
		machine_run(&machine);
		check_answers(&machine);
	}

	leg_reset(peer);
	while (poll(&(struct pollfd){leg.fd, POLLRDHUP, 0}, 1, -1) < 0)
		;
	requests.closed = requests.has_waited = true;
	/* A real lane delivers a note in the end, or breaks, and a probe finds a dead peer. */
	for (int look = 0; look < 4 && !machine_is_finished(&machine); look++) {
		if (scripted.is_undelivered)
			make_move(&machine, peer, size % 2 ? LANE_DELIVERS : LANE_FAILS, &script);
		else if (!scripted.ops.is_lossless && machine_needs_probes(&machine))
			abandon(&scripted.lane);
		machine_run(&machine);
	}
	REQUIRE(machine_is_finished(&machine));
	machine_stop(&machine);
	close(leg.fd);
	close(peer);
	return 0;
}
