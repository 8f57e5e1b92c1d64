/* Making, advancing and ending a lease. */
#include <sys/epoll.h>

#include "base/log.h"
#include "base/pool.h"
#include "lease/internal.h"

#define LEAST_WINDOW ((size_t)16 * 1024)

static struct pool lease_pool = {.size = sizeof(struct lease)};

/* Whatever the lane keeps has to fit into the leg at a resend. */
void lease_resize(struct lease *lease)
{
	struct lane *lane = lease->machine.lane;
	size_t room = leg_sure_room(lease->terms.leg->fd);

	if (!lease->terms.has_fixed_buffer)
		lane->ops->limit(lane, room > LEAST_WINDOW ? room : LEAST_WINDOW);
}

struct lease *lease_create(const struct lease_terms *terms, struct lane *lane)
{
	struct lease *lease = pool_take(&lease_pool);

	if (!lease)
		return NULL;
	lease->terms = *terms;
	lease->flow.lane = lane;
	machine_start(&lease->machine, lane, terms->leg, &lease->requests);
	lease_timers_start(lease);
	lease_resize(lease);
	return lease;
}

void lease_destroy(struct lease *lease)
{
	pool_give(&lease_pool, lease);
}

const struct machine *lease_machine(const struct lease *lease)
{
	return &lease->machine;
}

bool lease_has_stopped(const struct lease *lease)
{
	return lease->stopped;
}

void lease_give_up(struct lease *lease, enum reason reason)
{
	if (!lease->own_reason)
		lease->own_reason = reason;
	service_post(lease->terms.job);
}

void lease_watch_leg(struct lease *lease)
{
	uint32_t events = machine_leg_interest(&lease->machine) | EPOLLET;

	/* Any other course may have to wait for the leg. */
	bool is_put_off = lease->watch_at != FOREVER && machine_is_running(&lease->machine);

	if (events == lease->watched_events || lease->stopped || is_put_off)
		return;
	lease->watches_leg |= !(lease->watches_leg ? service_watch : service_watch_new)(
		lease->terms.leg->fd, events, lease->terms.job);
	lease->watched_events = events;
	if (!lease->watches_leg)
		lease_give_up(lease, REASON_NO_MEMORY);
}

void lease_unwatch_leg(struct lease *lease)
{
	if (lease->watches_leg && !service_unwatch(lease->terms.leg->fd))
		lease->terms.leg->has_stray_watch = true;
	lease->watches_leg = false;
	lease->watched_events = 0;
}

static void stop(struct lease *lease)
{
	lease_unwatch_leg(lease);
	machine_stop(&lease->machine);
	lease->stopped = true;
}

static void take_requests(struct lease *lease)
{
	lease->requests = *lease->terms.requests;
	lease->requests.has_waited = lease->has_waited;
	lease->requests.fin_is_late = lease->ticks_without_fin >= FIN_TICKS;
	lease->requests.is_quiet = lease->is_quiet;
	if (!lease->requests.leave)
		lease->requests.leave = lease->own_reason;
	/* In place of a FIN that a stopped peer cannot send, this gives reads their end of file. */
	lease->requests.shut_read |= machine_lacks_only_fin(&lease->machine);
}

static void show_step(const struct lease *lease)
{
	static const char *const courses[] = {"is running", "is being left",
					      "is being left by the peer", "has been left",
					      "has lost its peer"};
	static const char *const sends[] = {"on tcp", "about to switch", "on the lane",
					    "being resent", "back on tcp"};
	static const char *const reads[] = {"on tcp", "ready to switch", "on the lane",
					    "skipping what is resent", "back on tcp"};
	const struct machine *machine = &lease->machine;
	struct record *record = lease->terms.record;

	/* Status shows a lane only once a direction uses it. */
	if (lease->tx_settled || lease->rx_settled) {
		record->path = record->lane_path;
		record->reason = REASON_NONE;
	}
	log_debug("descriptor %d: the lane %s; sends are %s, reads are %s", machine->leg->fd,
		  courses[machine->course], sends[machine->tx], reads[machine->rx]);
}

void lease_advance(struct lease *lease)
{
	struct machine *machine = &lease->machine;
	uint64_t changes = machine->changes;

	if (lease->stopped) {
		take_requests(lease);
		return;
	}
	lease_timers_run(lease);
	take_requests(lease);
	bool sent_on_lane = machine_sends(machine) == OVER_LANE;

	machine_run(machine);
	/* A lack of room that has passed unnoticed must not refuse sends while the lease leaves. */
	if (sent_on_lane && machine_is_leaving(machine) && lease_has_room(lease))
		flow_note_room(&lease->flow, true);
	if (machine_is_finished(machine))
		stop(lease);
	lease_watch_leg(lease);
	lease_review_leg(lease);

	bool reads_lane = machine_receives(machine) == OVER_LANE;

	/* A writer with bytes in flight gets no keepalive. A brief lease's FIN comes soon enough.
	 */
	if (reads_lane && !lease->has_acknowledged && !lease->terms.is_brief)
		leg_acknowledge(machine->leg->fd);
	lease->has_acknowledged |= reads_lane;
	lease->rx_is_last = reads_lane && machine_is_orphaned(machine) && !lease->requests.closed;
	lease->rx_settled = reads_lane && machine_is_running(machine);
	lease->tx_settled = machine_sends(machine) == OVER_LANE;
	lease->sends_at_once = lease->tx_settled && !lease->is_quiet;
	if (machine->changes == changes && !lease->stopped)
		return;
	show_step(lease);
	endpoint_notify(lease->terms.endpoint);
	if (machine_is_running(machine) || service_is_current())
		return;
	/* After CLOSED, all that the job has to do is to keep the lane as a spare. */
	if (lease->stopped && (machine->told | machine->news) & LANE_HEARD(LANE_NOTE_CLOSED))
		service_post_unhurried(lease->terms.job);
	else
		service_post(lease->terms.job);
}

void lease_unsettle(struct lease *lease)
{
	lease->rx_settled = lease->tx_settled = lease->sends_at_once = lease->rx_is_last = false;
}

void lease_reset(struct lease *lease, enum reason reason)
{
	if (!lease->stopped)
		machine_reset(&lease->machine, reason);
	lease_advance(lease);
	service_post(lease->terms.job);
}

void lease_note_lack_of_room(struct lease *lease)
{
	flow_note_room(&lease->flow, false);
}

void lease_note_shutdown(struct lease *lease)
{
	machine_note_change(&lease->machine);
}

static size_t last_bytes_on_leg(const struct machine *machine)
{
	return machine_receives(machine) == OVER_LEG_THEN_LANE
		       ? size_min(leg_unread(machine->leg->fd), machine_tcp_left(machine))
		       : 0;
}

size_t lease_last_bytes_size(const struct lease *lease)
{
	return last_bytes_on_leg(&lease->machine) + machine_lane_unread(&lease->machine);
}

void lease_take_last_bytes(struct lease *lease, struct last_bytes *into)
{
	struct machine *machine = &lease->machine;
	struct iovec space = {into->bytes, into->size};
	struct io io = io_of(&space);
	size_t on_leg = last_bytes_on_leg(machine);

	if (on_leg && io.left)
		leg_recv(machine->leg, &io, on_leg, 0);

	/* The lane's bytes must not follow a gap. */
	bool is_whole = machine_receives(machine) == OVER_LANE || !machine_tcp_left(machine);

	if (is_whole && io.left)
		flow_recv(&lease->flow, &io, 0);
	into->size -= io.left;
	into->error = sys_get_int_option(machine->leg->fd, SOL_SOCKET, SO_ERROR);
	into->was_reset = leg_poll(machine->leg, 0) & POLLHUP && !machine->sent_fin;
	if (machine->reset_is_ours)
		into->error = into->was_reset = 0;
	if (!is_whole || machine_lane_unread(machine) || machine->cut || machine->leg->error)
		into->error = ECONNRESET;
	machine->leg->error = 0;
	machine_drop_unread(machine);
	lease_advance(lease);
}
