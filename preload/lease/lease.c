/* Making, advancing and ending a lease. */
#include <sys/epoll.h>

#include "base/log.h"
#include "base/pool.h"
#include "lease/internal.h"

/* Any user may enlarge a send buffer for this much, whatever SO_SNDBUF was set to. */
#define SMALL_RESEND ((size_t)256 * 1024)
#define LEAST_WINDOW ((size_t)16 * 1024)

static struct pool lease_pool = {.size = sizeof(struct lease)};

/* Whatever the lane keeps has to fit into the leg at a resend. */
void lease_finish_resize(struct lease *lease)
{
	struct lane *lane = lease->machine.lane;
	size_t room = leg_sure_room(lease->terms.leg->fd);

	if (!lease->terms.has_fixed_buffer)
		lane->ops->limit(lane, room > LEAST_WINDOW ? room : LEAST_WINDOW);
}

void lease_prepare_resize(struct lease *lease)
{
	struct kept kept = machine_kept(&lease->machine);

	if (kept.to - kept.from <= SMALL_RESEND || lease->own_reason)
		return;
	lease->own_reason = REASON_STALLED;
	lease_advance(lease);
}

struct lease *lease_create(const struct lease_terms *terms, struct lane *lane)
{
	struct lease *lease = pool_take(&lease_pool);

	if (!lease)
		return NULL;
	lease->terms = *terms;
	machine_start(&lease->machine, lane, terms->leg, &lease->wishes);
	lease->puts_off_watch = terms->is_brief && lane->ops->is_lossless;
	lease_watch_leg(lease);
	if (!lease->watches_leg && !lease->puts_off_watch) {
		pool_give(&lease_pool, lease);
		return NULL;
	}
	lease_finish_resize(lease);
	lease_timers_start(lease);
	return lease;
}

void lease_destroy(struct lease *lease)
{
	INVARIANT(lease->stopped);
	lease_timers_stop(lease);
	pool_give(&lease_pool, lease);
}

void lease_forget(struct lease *lease)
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

/* Any other course, and any wish, may have to wait for the leg. */
static bool can_put_off_watch(const struct lease *lease)
{
	const struct wishes *wishes = lease->terms.wishes;

	return (lease->machine.course == COURSE_RUNNING || lease->rx_is_last) && !wishes->closed &&
	       !wishes->leave && !wishes->shut_read && !wishes->shut_write;
}

void lease_watch_leg(struct lease *lease)
{
	uint32_t events = machine_leg_interest(&lease->machine) | EPOLLET;

	lease->puts_off_watch &= can_put_off_watch(lease);
	if (events == lease->watched_events || lease->stopped || lease->puts_off_watch)
		return;
	lease->watches_leg |= !(lease->watches_leg ? service_watch : service_watch_new)(
		lease->terms.leg->fd, events, lease->terms.job);
	lease->watched_events = events;
	if (!lease->watches_leg && !lease->own_reason)
		lease->own_reason = REASON_NO_MEMORY;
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

static void take_wishes(struct lease *lease)
{
	lease->wishes = *lease->terms.wishes;
	if (!lease->wishes.leave)
		lease->wishes.leave = lease->own_reason;
}

void lease_advance(struct lease *lease)
{
	struct machine *machine = &lease->machine;
	uint64_t changes = machine->changes;

	if (lease->stopped) {
		take_wishes(lease);
		return;
	}
	lease_timers_run(lease);
	take_wishes(lease);
	machine_run(machine);
	lease->owes_tries = lease_owes_tries(lease);
	if (machine_is_finished(machine) && !lease->owes_tries)
		stop(lease);
	lease->rx_is_last = machine->course == COURSE_PEER_GONE && machine->rx == RX_LANE &&
			    !lease->wishes.closed;
	lease_watch_leg(lease);
	lease_review_leg(lease);

	bool is_calm = machine->course == COURSE_RUNNING && !lease->wishes.closed;
	lease->rx_settled = is_calm && machine->rx == RX_LANE;
	lease->tx_settled = is_calm && machine->tx == TX_LANE && !lease->wishes.shut_write;
	if (machine->changes == changes && !lease->stopped)
		return;
	log_debug("descriptor %d: course %d, tx %d, rx %d, news %#x, leg %#x", machine->leg->fd,
		  machine->course, machine->tx, machine->rx, machine->news, machine->leg_events);
	endpoint_notify(lease->terms.endpoint);
	if (machine->course < COURSE_LEFT || service_is_current())
		return;
	/* After CLOSED, all that the job has to do is to put the lane by. */
	if ((machine->told | machine->news) & LANE_HEARD(LANE_NOTE_CLOSED))
		service_post_unhurried(lease->terms.job);
	else
		service_post(lease->terms.job);
}

void lease_unsettle(struct lease *lease)
{
	lease->rx_settled = lease->tx_settled = lease->rx_is_last = false;
}

void lease_reset(struct lease *lease, enum reason reason)
{
	if (!lease->stopped)
		machine_reset(&lease->machine, reason);
	lease_advance(lease);
	service_post(lease->terms.job);
}

void lease_note_input_edge(struct lease *lease)
{
	lease->input_edges++;
}

void lease_note_output_edge(struct lease *lease)
{
	lease->output_edges++;
}

void lease_note_shutdown(struct lease *lease)
{
	machine_note_change(&lease->machine);
}

static size_t bytes_on_leg(const struct machine *machine, int fd)
{
	return machine->rx == RX_READY ? size_min(leg_unread(fd), machine_tcp_left(machine)) : 0;
}

static bool leg_is_whole(const struct machine *machine, int fd)
{
	return machine->rx != RX_READY || bytes_on_leg(machine, fd) == machine_tcp_left(machine);
}

size_t lease_remainder_size(const struct lease *lease, int fd)
{
	const struct machine *machine = &lease->machine;

	return bytes_on_leg(machine, fd) +
	       (leg_is_whole(machine, fd) ? machine_lane_unread(machine) : 0);
}

void lease_copy_remainder(const struct lease *lease, int fd, struct remainder *into)
{
	const struct machine *machine = &lease->machine;
	struct iovec space = {into->bytes, into->size};
	struct io io = {.part = &space, .parts = 1, .left = space.iov_len};
	size_t on_leg = bytes_on_leg(machine, fd);
	bool is_whole = into->size == lease_remainder_size(lease, fd) && leg_is_whole(machine, fd);

	if (on_leg && io.left &&
	    leg_recv(&(struct leg){.fd = fd}, &io, on_leg, MSG_PEEK) != (ssize_t)on_leg)
		is_whole = false;
	else if (io.left)
		machine->lane->ops->recv(machine->lane, &io, MSG_PEEK);
	into->size -= io.left;
	into->is_cut = !is_whole || io.left || machine->cut ||
		       (machine->leg_events & POLLERR && !machine->saw_end);
}

void lease_drop_remainder(struct lease *lease)
{
	machine_drop_remainder(&lease->machine);
	lease_advance(lease);
}
