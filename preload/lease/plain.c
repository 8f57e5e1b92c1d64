#include "lease/plain.h"

#define INPUT (POLLIN | POLLRDNORM | POLLRDHUP | POLLPRI)
#define OUTPUT (POLLOUT | POLLWRNORM)
/* Keeps the events apart from the byte count in an edge. */
#define EVENTS_SHIFT 48

/*
 * Without a leg, the number may name another file by now, and the call starts again. With one, the
 * process is exiting, and the call waits until the lease has left.
 */
static bool is_closed(const struct lease_terms *terms)
{
	return terms->requests->closed || terms->leg->fd < 0;
}

static ssize_t refuse_after_close(const struct lease_terms *terms)
{
	if (!terms->requests->closed)
		return -ERESTART;
	return terms->leg->fd < 0 ? -EBADF : -EAGAIN;
}

static ssize_t report_error(struct leg *leg, int flags)
{
	return flags & IO_KEEP_ERROR ? -leg->error : leg_take_error(leg);
}

/* The kernel would use its error up on a call whose result nobody looks at. */
static bool must_keep_kernels_error(const struct leg *leg, int flags)
{
	return flags & IO_KEEP_ERROR && leg_poll(leg, 0) & POLLERR;
}

/* An error can also come between that look and the call. */
static ssize_t keep_error(struct leg *leg, ssize_t result, int flags)
{
	if (flags & IO_KEEP_ERROR && (result == -ECONNRESET || result == -ETIMEDOUT))
		leg->error = (int)-result;
	return result;
}

ssize_t plain_send(const struct lease_terms *terms, struct io *io, int flags)
{
	struct leg *leg = terms->leg;

	if (is_closed(terms))
		return refuse_after_close(terms);
	if (leg->error)
		return report_error(leg, flags);
	if (must_keep_kernels_error(leg, flags))
		return -EPIPE;
	ssize_t size = leg_send(leg, io, flags);
	if (size > 0)
		terms->record->tcp_sent += (size_t)size;
	return keep_error(leg, size, flags);
}

ssize_t plain_recv_some(const struct lease_terms *terms, struct io *io, size_t limit, int flags)
{
	ssize_t size = leg_recv(terms->leg, io, limit, flags);

	if (size > 0 && !(flags & MSG_PEEK))
		terms->record->tcp_received += (size_t)size;
	return size;
}

/* For a call that has read something. It stops at urgent data, which a new call would pass over. */
static ssize_t recv_more(const struct lease_terms *terms, struct io *io, int flags)
{
	struct leg *leg = terms->leg;
	size_t unread = leg_unread(leg->fd);
	bool has_ended = !unread && (leg->error || leg_poll(leg, POLLRDHUP));

	if (leg_is_at_mark(leg->fd) || (has_ended && !leg_unread(leg->fd)))
		return 0;
	if (!unread && !has_ended)
		return -EAGAIN;
	return keep_error(leg, plain_recv_some(terms, io, SIZE_MAX, flags), flags);
}

ssize_t plain_recv(const struct lease_terms *terms, struct io *io, int flags)
{
	struct leg *leg = terms->leg;

	if (is_closed(terms))
		return refuse_after_close(terms);
	if (flags & IO_KEEP_ERROR)
		return recv_more(terms, io, flags);
	if (leg->error && !leg_unread(leg->fd))
		return leg_take_error(leg);
	return plain_recv_some(terms, io, SIZE_MAX, flags);
}

void plain_poll(const struct lease_terms *terms, uint32_t wanted, struct readiness *ready)
{
	const struct leg *leg = terms->leg;

	if (is_closed(terms)) {
		ready->events = leg->fd < 0 ? POLLHUP : 0;
		return;
	}
	ready->events = leg_poll(leg, INPUT | OUTPUT) | (leg->error ? POLLERR : 0);
	ready->kernel_events = (wanted & (INPUT | (ready->events & OUTPUT ? 0 : OUTPUT))) | POLLHUP;
	ready->has_kernel_fd = true;
	ready->kernel_fd = leg->fd;
	ready->output_edge = (uint64_t)(ready->events & ~(uint32_t)(POLLIN | POLLRDNORM))
			     << EVENTS_SHIFT;
	ready->input_edge = ready->output_edge + leg->received + leg_unread(leg->fd);
}
