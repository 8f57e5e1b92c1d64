/* Steps in which a call blocks, while signals, other threads and the peer act. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>

#include "base/sys.h"
#include "steps.h"

/* Nothing shows when the call has begun, so the signal is repeated. */
static void interrupt(int end, int signal)
{
	for (enum world world = KERNEL; world <= LANES; world++) {
		for (int i = 0; i < PATIENCE && !stage_has_answered(world, end, i > 0); i++)
			stage_signal(world, end, signal, 0);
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

/* The handler's bytes reach the peer while the read that it has interrupted goes on. */
static void write_from_handler(int end)
{
	struct end *self = &connection.ends[end];

	drain(!end);
	for (enum world world = KERNEL; world <= LANES; world++)
		stage_signal(world, end, WRITING_SIGNAL, (int)(self->sent % PATTERN_PERIOD));
	self->sent += HANDLER_BYTES;
	drain(!end);
}

static void wake(int end, bool ends)
{
	if (!ends) {
		send_surely(!end, connection.ends[end].low_water);
		return;
	}
	compare_exactly(!end, draw_with(CALL_SHUTDOWN, SHUT_WR));
	connection.is_ending = connection.ends[!end].shut_write = true;
}

static void compare_woken(int end, struct request request)
{
	int expected = stage_finish(KERNEL, end).result;
	int got = stage_finish(LANES, end).result;

	request.in_background = false;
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

/* One end sleeps, and is woken by a signal, by bytes or by the end of the stream. */
void step_sleep(int end)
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
	if (!ends && one_in(4)) {
		interrupt(end, one_in(2) ? INTERRUPTING_SIGNAL : JUMPING_SIGNAL);
		return;
	}
	if (request.call == CALL_RECV && request.timeout == NO_TIMEOUT) {
		if (one_in(2)) {
			stage_signal(KERNEL, end, RESTARTING_SIGNAL, 0);
			stage_signal(LANES, end, RESTARTING_SIGNAL, 0);
		}
		if (!ends && connection.ends[!end].low_water == 1 && one_in(2))
			write_from_handler(end);
	}
	if (one_in(20))
		step_pin(!end);
	wake(end, ends);
	compare_woken(end, request);
}

/* What the first thread does while a second is blocked on the socket. */
static void act_beside(int end)
{
	switch (below(8)) {
	case 0:
		step_pin(end);
		break;
	case 1:
		step_spawn(end);
		break;
	case 2:
		compare_exactly(end, draw(CALL_DUP_OVER_HIGH));
		break;
	case 3:
		step_look(end);
		break;
	case 4:
		pause_briefly();
		break;
	default:
		drain(!end);
		send_surely(end, 1);
	}
}

/* A second thread sleeps. It is cancelled, or woken by the peer or by the first one's shutdown. */
void step_thread(int end)
{
	if (connection.is_ending)
		return;
	drain(end);
	struct request request = draw_sleep(end);
	request.in_background = true;
	/* A bare system call is no cancellation point. */
	if (request.form == FORM_SYSCALL)
		request.form = FORM_PLAIN;
	compare_exactly(end, request);
	for (int left = below(4); left; left--)
		act_beside(end);
	if (one_in(3)) {
		if (compare_exactly(end, draw_with(CALL_JOIN, true)) != -ECANCELED)
			stage_fail("the thread was not cancelled");
		return;
	}
	bool ends = one_in(8);
	if (ends)
		drain(!end);
	if (ends && one_in(2)) {
		compare_exactly(end, draw_with(CALL_SHUTDOWN, SHUT_RD));
		connection.is_ending = connection.ends[end].shut_read = true;
	} else {
		wake(end, ends);
	}
	start_in_both(end, draw(CALL_JOIN));
	compare_woken(end, request);
}

/* Each writes one period of the stream. Either order gives the same bytes, unless they mix. */
void step_two_writers(int end)
{
	struct end *self = &connection.ends[end];

	if (connection.is_ending)
		return;
	drain(!end);
	for (int i = 0; i < 2; i++) {
		struct request send = draw_transfer(CALL_SEND, PATTERN_PERIOD, 0);

		/* The kernel too lets go of the socket within a sendfile(). */
		if (send.form == FORM_SENDFILE)
			send.form = FORM_FILE;
		send.timeout = PATIENCE;
		send.position = self->sent;
		send.in_background = !i;
		compare_exactly(end, send);
	}
	compare_exactly(end, draw(CALL_JOIN));
	self->sent += 2 * PATTERN_PERIOD;
}
