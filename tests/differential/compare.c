#include "compare.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"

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

int backlog(int end)
{
	return (int)(connection.ends[!end].sent - connection.ends[end].received);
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

/* The lane goes first, since it has the smaller buffer; the kernel is given what it took. */
void compare_send(int end, struct request request)
{
	struct end *self = &connection.ends[end];
	struct end *reader = &connection.ends[!end];
	bool must_fit = !reader->is_congested && backlog(!end) + request.size <= SURE_BUFFER;
	struct patience patience = {0};
	struct reply got;

	request.position = self->sent;
	if (must_fit && request.timeout)
		request.timeout = PATIENCE;
	while ((got = stage_ask(LANES, end, request)).result == -EAGAIN) {
		self->owes_output_edge = true;
		if (!must_fit)
			return;
		wait_a_little(&patience, "there is no room in an empty buffer");
	}
	if (got.result > 0) {
		if (got.result > request.size ||
		    (must_fit && request.timeout && got.result < request.size))
			stage_fail("the count is wrong");
		request.size = got.result;
		request.timeout = PATIENCE;
		self->sent += got.result;
		reader->is_congested |= backlog(!end) > SURE_BUFFER;
	}
	expect_same(stage_ask(KERNEL, end, request), got);
}

static void note_received(int end, int size)
{
	struct end *self = &connection.ends[end];

	self->received += size;
	self->is_congested &= backlog(end) > 0;
	self->shown -= least(self->shown, size);
	if (stage_tcp_received(end) > self->tcp_received)
		self->tcp_received = stage_tcp_received(end);
}

void reconcile_recv(int end, struct request request, int expected, int got)
{
	const struct end *self = &connection.ends[end];
	bool peeks = request.flags & MSG_PEEK;
	int due = connection.may_hand_back ? 0 : least(self->shown, expected);

	if (request.timeout == PATIENCE || request.timeout == NO_TIMEOUT)
		due = request.flags & MSG_WAITALL ? expected : least(self->low_water, expected);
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

static void allow_for_debts(int end)
{
	if (backlog(end) && (connection.may_hand_back || connection.ends[end].is_congested))
		stage_continue(!end);
}

void compare_recv(int end, struct request request)
{
	const struct end *self = &connection.ends[end];
	int target =
		request.flags & MSG_WAITALL ? request.size : least(self->low_water, request.size);

	allow_for_debts(end);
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

/* The poll() bits that depend on the sizes of buffers. */
static int open_events(int end)
{
	const struct end *ends = connection.ends;

	return (ends[!end].is_congested || backlog(!end) > SURE_BUFFER / 4 ? POLLOUT : 0) |
	       (ends[end].is_congested && ends[end].low_water > 1 ? POLLIN : 0);
}

static bool states_agree(int end, enum call call, int expected, int got)
{
	if (call != CALL_FIONREAD)
		return !((expected ^ got) & ~open_events(end));
	if (got > backlog(end) || (!connection.may_hand_back && got < connection.ends[end].shown))
		stage_fail("FIONREAD counts bytes that were not sent, or has lost some");
	connection.ends[end].shown = got;
	return got == expected || (connection.ends[end].is_congested && got);
}

int compare_state(int end, struct request request)
{
	struct patience patience = {0};
	int open = POLLOUT | open_events(end);

	allow_for_debts(end);
	for (;; wait_a_little(&patience, "the states differ")) {
		int expected = stage_ask(KERNEL, end, request).result;
		int got = stage_ask(LANES, end, request).result;

		if (states_agree(end, request.call, expected, got))
			return expected;
		/* Being late cannot explain news that comes early. */
		if (request.call != CALL_FIONREAD && got & ~expected & ~open &&
		    got & ~stage_ask(KERNEL, end, request).result & ~open)
			stage_fail("it reports what has not happened");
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
	if (has_edges && (got || expected & ~open))
		expected = level;
	/* A switch or a hand-back that is under way holds up bytes and room for a moment. */
	int late =
		got ? POLLOUT | (connection.may_hand_back ? POLLIN | POLLRDHUP | POLLHUP : 0) : 0;
	if (got & ~expected & ~open || expected & ~got & ~(open | late))
		stage_fail("the events differ");
	self->owes_output_edge &= !(got & POLLOUT);
	if (self->registered & EPOLLONESHOT && !got != !expected)
		forget_registration(end);
}

static int read_to_end(enum world world, int end)
{
	struct request request = {.call = CALL_RECV,
				  .timeout = PATIENCE,
				  .size = LARGEST_CALL,
				  .position = connection.ends[end].received};
	int result;

	while ((result = stage_ask(world, end, request).result) > 0)
		request.position += result;
	if (request.position > connection.ends[!end].sent)
		stage_fail("more was read than sent");
	return result ? result : request.position < connection.ends[!end].sent;
}

void compare_last_words(int end)
{
	allow_for_debts(end);
	if (read_to_end(KERNEL, end) != read_to_end(LANES, end))
		stage_fail("the streams end differently");
}
