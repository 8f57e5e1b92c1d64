/* The public calls that write into the peer's buffers, over either transport. */
#include <rdma/rsocket.h>
#include <signal.h>
#include <unistd.h>

#include "rsocket/calls/calls.h"
#include "rsocket/internal.h"

struct iomap_call {
	void *buffer;
	size_t size;
	off_t offset;
	int flags;
	int64_t (*change)(struct rsocket *rsocket, const struct iomap_call *call);
};

static int64_t map(struct rsocket *rsocket, const struct iomap_call *call)
{
	bool remote = call->flags & PROT_WRITE;

	if (call->flags & ~(PROT_READ | PROT_WRITE) || !call->buffer || !call->size ||
	    call->size > UINT32_MAX || call->offset < -1 ||
	    call->offset > INT64_MAX - (int64_t)call->size)
		return -EINVAL;
	return rsocket_is_on_verbs(rsocket)
		       ? verbs_lane_map(rsocket->flow.lane, call->buffer, call->size, remote,
					call->offset)
		       : local_iomap_map(rsocket, call->buffer, call->size, remote, call->offset);
}

static int64_t unmap(struct rsocket *rsocket, const struct iomap_call *call)
{
	return rsocket_is_on_verbs(rsocket)
		       ? verbs_lane_unmap(rsocket->flow.lane, call->buffer, call->size)
		       : local_iomap_unmap(rsocket, call->buffer, call->size);
}

/* It waits for room to tell the peer, even on a socket that does not block. */
static ssize_t run_change(struct endpoint *endpoint, int fd, void *argument)
{
	const struct iomap_call *call = argument;
	struct rsocket *rsocket = rsocket_of(endpoint);
	int64_t result;

	if (!is_stream(endpoint))
		return refusal_of_non_stream(endpoint);
	do {
		lock_acquire(&rsocket->send_lock);
		result = rsocket->state == RSOCKET_CONNECTED ? call->change(rsocket, call)
							     : rsocket_refusal(rsocket, -ENOTCONN);
		lock_release(&rsocket->send_lock);
	} while (result == -EAGAIN && !(result = blocking_wait(endpoint, fd, POLLOUT, FOREVER)));
	return result;
}

off_t riomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset)
{
	(void)flags;
	return public_call(fd, run_change,
			   &(struct iomap_call){buffer, size, offset, protection, map});
}

int riounmap(int fd, void *buffer, size_t size)
{
	return (int)public_call(fd, run_change,
				&(struct iomap_call){buffer, size, .change = unmap});
}

/* The device may read a buffer that is `lent` after this has returned. */
static ssize_t write_some(struct rsocket *rsocket, const struct iomap_call *call, size_t done,
			  bool lent)
{
	const char *buffer = (char *)call->buffer + done;
	size_t size = call->size - done;

	lock_acquire(&rsocket->send_lock);
	ssize_t result = rsocket_check_send(rsocket, done ? IO_KEEP_ERROR : 0);
	if (result > 0) {
		result = -EPIPE;
	} else if (!result && size && rsocket_is_on_verbs(rsocket)) {
		result = verbs_lane_write(rsocket->flow.lane, buffer, size, call->offset + done,
					  lent);
		rsocket->iomap.write_is_pending = verbs_lane_writing(rsocket->flow.lane);
	} else if (!result && size) {
		result = local_iomap_write(rsocket, buffer, size, call->offset + done);
	}
	if (result == -EAGAIN || rsocket->iomap.write_is_pending)
		flow_note_room(&rsocket->flow, false);
	lock_release(&rsocket->send_lock);
	return result;
}

static ssize_t run_write(struct endpoint *endpoint, int fd, void *argument)
{
	const struct iomap_call *call = argument;
	struct rsocket *rsocket = rsocket_of(endpoint);
	/* Once the call has returned, the program may change its buffer. */
	bool lends =
		!(call->flags & MSG_DONTWAIT) && !endpoint->nonblocking && !endpoint->send_timeout;
	uint64_t deadline = FOREVER;
	size_t done = 0;
	ssize_t result;

	if (!is_stream(endpoint))
		return refusal_of_non_stream(endpoint);
	if (!call->buffer && call->size)
		return -EFAULT;
	if (call->size > INT64_MAX || (uint64_t)call->offset > INT64_MAX - call->size)
		return -EINVAL;
	do {
		result = write_some(rsocket, call, done, lends);
		if (result > 0)
			done += (size_t)result;
		else if (result == -EAGAIN)
			result = wait_to_retry(endpoint, fd, POLLOUT, call->flags, &deadline);
	} while (result >= 0 && done < call->size);

	if (done && lends && rsocket->iomap.write_is_pending)
		IGNORE_RESULT(blocking_wait(endpoint, fd, POLLOUT, FOREVER));
	if (result == -EPIPE && !done && !(call->flags & MSG_NOSIGNAL))
		sys_call(SYS_tgkill, getpid(), gettid(), SIGPIPE);
	return done ? (ssize_t)done : result;
}

size_t riowrite(int fd, const void *buffer, size_t size, off_t offset, int flags)
{
	return public_call(fd, run_write,
			   &(struct iomap_call){(void *)buffer, size, offset, .flags = flags});
}
