#include "compare.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "forced.h"

#define LONGEST_NAP_MICROSECONDS 20000

struct connection connection;

struct patience {
	uint64_t deadline;
	unsigned nap;
};

static void wait_a_little(struct patience *patience, const char *complaint)
{
	if (!patience->deadline)
		patience->deadline = clock_after(PATIENCE * MILLISECOND);
	if (!clock_until(patience->deadline))
		stage_fail("%s", complaint);
	if (patience->nap < LONGEST_NAP_MICROSECONDS)
		patience->nap += 20 + patience->nap / 2;
	usleep(patience->nap);
}

static int least(int a, int b)
{
	return a < b ? a : b;
}

static int most(int a, int b)
{
	return a > b ? a : b;
}

int backlog(int end)
{
	return (int)(connection.ends[!end].sent - connection.ends[end].received);
}

int kernel_unread(int end)
{
	return stage_ask(LANES, end, (struct request){.call = CALL_FIONREAD, .form = FORM_RAW})
		.result;
}

static void expect_same(struct reply expected, struct reply got)
{
	if (expected.result != got.result || expected.sigpipes != got.sigpipes)
		stage_fail("the results differ");
}

int compare_exactly(int end, struct request request)
{
	struct reply expected = stage_ask(KERNEL, end, request);

	expect_same(expected, stage_ask(LANES, end, request));
	return expected.result;
}

/* Room that comes late must wake a waiter. */
static void send_the_rest(int end, struct request request, int got)
{
	struct request wait = {.call = CALL_POLL, .flags = POLLOUT, .timeout = PATIENCE};

	while (got != request.size) {
		if (got == -EAGAIN) {
			connection.ends[end].owes_output_edge = true;
			if (stage_ask(LANES, end, wait).result != POLLOUT)
				stage_fail("no room comes");
		} else if (got > 0 && got < request.size) {
			request.size -= got;
			request.position += got;
		} else {
			stage_fail("the results differ");
		}
		got = stage_ask(LANES, end, request).result;
	}
}

void compare_send(int end, struct request request)
{
	struct end *self = &connection.ends[end];
	struct end *reader = &connection.ends[!end];
	bool must_fit = !reader->is_congested && backlog(!end) + request.size <= SURE_BUFFER;

	request.position = self->sent;
	struct request patient = request;
	patient.timeout = PATIENCE;
	struct reply expected = stage_ask(KERNEL, end, must_fit ? request : patient);
	struct reply got = stage_ask(LANES, end, request);
	if (must_fit || expected.result <= 0 || request.timeout == PATIENCE)
		expect_same(expected, got);
	else
		send_the_rest(end, request, got.result);
	if (expected.result > 0) {
		if (expected.result != request.size)
			stage_fail("the kernel's own buffer is too small");
		self->sent += expected.result;
		reader->is_congested |= backlog(!end) > SURE_BUFFER;
	}
}

static void note_received(int end, int size)
{
	struct end *self = &connection.ends[end];

	self->received += size;
	self->is_congested &= backlog(end) > 0;
	self->gave_away_fresh_bytes &= backlog(end) > 0;
	self->shown -= least(self->shown, size);
}

void reconcile_recv(int end, struct request request, int expected, int got)
{
	const struct end *self = &connection.ends[end];
	bool peeks = request.flags & MSG_PEEK;
	int due = request.form == FORM_RAW ? 0 : least(self->shown, expected);

	if (request.timeout == PATIENCE || request.timeout == NO_TIMEOUT)
		due = request.flags & MSG_WAITALL ? expected
						  : most(due, least(self->low_water, expected));
	if (expected > 0 && got < expected && (got == -EAGAIN ? !due : got && got >= due)) {
		int taken = got > 0 && !peeks ? got : 0;
		struct request rest = {.call = CALL_RECV,
				       .form = FORM_PLAIN,
				       .flags = request.flags | MSG_WAITALL,
				       .timeout = PATIENCE,
				       .size = expected - taken,
				       .position = request.position + taken};

		got = taken + stage_ask(LANES, end, rest).result;
	}
	if (got != expected)
		stage_fail("the results differ");
	if (expected > 0 && !peeks)
		note_received(end, expected);
}

static void await_kernel(int end)
{
	struct patience patience = {0};

	while (backlog(end) > SURE_BUFFER &&
	       stage_ask(KERNEL, end, (struct request){.call = CALL_FIONREAD}).result <
		       backlog(end))
		wait_a_little(&patience, "the kernel's own bytes do not arrive");
}

void compare_recv(int end, struct request request)
{
	const struct end *self = &connection.ends[end];
	int target =
		request.flags & MSG_WAITALL ? request.size : least(self->low_water, request.size);

	await_kernel(end);
	request.position = self->received;
	int expected = stage_ask(KERNEL, end, request).result;
	if (request.timeout && expected > 0 && expected >= target)
		request.timeout = PATIENCE;
	/* A read of nothing says whether anything has arrived. */
	if (!request.size)
		settle(end);
	reconcile_recv(end, request, expected, stage_ask(LANES, end, request).result);
}

/* The kernel reports bytes below the low-water mark when its window is nearly closed. */
static int open_events(int end)
{
	const struct end *self = &connection.ends[end];

	return self->is_congested && self->low_water > 1 ? POLLIN : 0;
}

/* The poll() bits that cannot be late. */
static int due_events(int end)
{
	const struct end *self = &connection.ends[end];
	bool has_room = !connection.ends[!end].is_congested && backlog(!end) <= SURE_BUFFER / 2;

	return self->lasting_events | (self->shown >= self->low_water ? POLLIN : 0) |
	       (has_room ? POLLOUT : 0);
}

static bool counts_agree(int end, int expected, int got)
{
	struct end *self = &connection.ends[end];

	if (got > backlog(end) || got < self->shown)
		stage_fail("FIONREAD counts bytes that were not sent, or has lost some");
	self->shown = got;
	return got == expected || (self->is_congested && got);
}

static bool events_agree(int end, struct request request, int expected, int got)
{
	/* Being late cannot explain news that comes early, unless the kernel's own is late. */
	int early = got & ~expected & ~open_events(end);

	if (early && early & ~stage_ask(KERNEL, end, request).result) {
		request.timeout = PATIENCE / 10;
		request.flags &= early;
		if (early & ~stage_ask(KERNEL, end, request).result)
			stage_fail("it reports what has not happened");
	}
	if (expected & ~got & due_events(end))
		stage_fail("it does not report what must be there");
	connection.ends[end].lasting_events |= got & (POLLRDHUP | POLLHUP);
	return !((expected ^ got) & ~open_events(end));
}

int compare_state(int end, struct request request)
{
	for (struct patience patience = {0};; wait_a_little(&patience, "the states differ")) {
		int expected = stage_ask(KERNEL, end, request).result;
		int got = stage_ask(LANES, end, request).result;

		if (request.call == CALL_FIONREAD ? counts_agree(end, expected, got)
						  : events_agree(end, request, expected, got))
			return expected;
	}
}

static int settled_events(int end)
{
	await_kernel(end);
	compare_state(end, (struct request){.call = CALL_FIONREAD});
	return compare_state(end, (struct request){.call = CALL_POLL, .flags = ALL_EVENTS});
}

void settle(int end)
{
	if (connection.ends[end].is_open)
		settled_events(end);
}

void await_on_tcp(int end)
{
	int unread = stage_ask(KERNEL, end, (struct request){.call = CALL_FIONREAD}).result;
	int least_unread = connection.ends[end].is_congested ? least(unread, 1) : unread;

	for (struct patience patience = {0}; kernel_unread(end) < least_unread;)
		wait_a_little(&patience, "unread bytes stay on the lane");
}

void forget_registration(int end)
{
	if (connection.ends[end].registered)
		compare_exactly(end,
				(struct request){.call = CALL_EPOLL_CTL, .value = EPOLL_CTL_DEL});
	connection.ends[end].registered = 0;
}

void compare_epoll_wait(int end)
{
	struct end *self = &connection.ends[end];
	struct request request = {.call = CALL_EPOLL_WAIT};
	int level = settled_events(end) & (int)(self->registered | POLLERR | POLLHUP);
	int expected = stage_ask(KERNEL, end, request).result;
	int open = open_events(end);
	bool has_edges = self->registered & EPOLLET && !(self->registered & EPOLLONESHOT);

	/* The kernel's buffer is never full here, so it cannot show this edge. */
	if (has_edges && !(expected & ~POLLOUT))
		expected = self->owes_output_edge ? level & POLLOUT : 0;
	/* Nor do bytes that wait at the sender make an edge. */
	if (has_edges && self->shown < backlog(end))
		expected = 0;
	/* The acknowledgement of our own FIN makes an edge whenever the kernel gets round to it. */
	uint64_t arrivals = connection.ends[!end].sent + connection.ends[!end].shut_write +
			    !connection.ends[!end].is_open + 1;
	if (has_edges && self->shut_write && arrivals == self->arrivals_at_edge)
		expected = 0;
	self->arrivals_at_edge = arrivals;
	request.timeout = expected & ~open ? PATIENCE : 0;
	int got = stage_ask(LANES, end, request).result;
	if (has_edges)
		expected = allow_for_spurious_edge(expected & ~open, got, level);
	if ((got ^ expected) & ~open)
		stage_fail("the events differ");
	self->owes_output_edge &= !(got & POLLOUT);
	if (self->registered & EPOLLONESHOT && !got != !expected)
		forget_registration(end);
}

int read_to_end(enum world world, int end, bool waits_for_reset)
{
	struct request request = {.call = CALL_RECV,
				  .value = waits_for_reset,
				  .timeout = PATIENCE,
				  .size = LARGEST_CALL,
				  .position = connection.ends[end].received};
	int result;

	while ((result = stage_ask(world, end, request).result) > 0)
		request.position += result;
	if (result == -EILSEQ) {
		while ((result = stage_ask(world, end, request).result) > 0 || result == -EILSEQ)
			;
		return result ? result : 1;
	}
	if (request.position > connection.ends[!end].sent)
		stage_fail("more was read than sent");
	return result ? result : request.position < connection.ends[!end].sent;
}
