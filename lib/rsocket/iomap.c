/* Writing into the peer's buffers, over either transport. */
#include <signal.h>
#include <unistd.h>

#include "rsocket/internal.h"
#include "wait/blocking.h"

static bool is_on_verbs(const struct rsocket *rsocket)
{
	return rsocket->lane->ops->transport == LANE_VERBS;
}

static int check_connected(const struct rsocket *rsocket)
{
	if (rsocket->state == RSOCKET_CONNECTED)
		return 0;
	return rsocket->state == RSOCKET_INHERITED ? -EBADF : -ENOTCONN;
}

int64_t rsocket_map(struct rsocket *rsocket, int fd, void *buffer, size_t size, bool remote,
		    int64_t offset)
{
	int64_t result;

	if (!buffer || !size || size > UINT32_MAX || offset < -1 ||
	    offset > INT64_MAX - (int64_t)size)
		return -EINVAL;
	do {
		lock_acquire(&rsocket->send_lock);
		result = check_connected(rsocket);
		if (!result && is_on_verbs(rsocket))
			result = verbs_lane_map(rsocket->lane, buffer, size, remote, offset);
		else if (!result)
			result = local_iomap_map(rsocket, buffer, size, remote, offset);
		lock_release(&rsocket->send_lock);
	} while (result == -EAGAIN &&
		 !(result = blocking_wait(&rsocket->endpoint, fd, POLLOUT, FOREVER)));
	return result;
}

int rsocket_unmap(struct rsocket *rsocket, int fd, void *buffer, size_t size)
{
	int result;

	do {
		lock_acquire(&rsocket->send_lock);
		result = check_connected(rsocket);
		if (!result && is_on_verbs(rsocket))
			result = verbs_lane_unmap(rsocket->lane, buffer, size);
		else if (!result)
			result = local_iomap_unmap(rsocket, buffer, size);
		lock_release(&rsocket->send_lock);
	} while (result == -EAGAIN &&
		 !(result = blocking_wait(&rsocket->endpoint, fd, POLLOUT, FOREVER)));
	return result;
}

static ssize_t write_some(struct rsocket *rsocket, const void *buffer, size_t size, uint64_t offset,
			  int flags, bool waits)
{
	lock_acquire(&rsocket->send_lock);
	ssize_t result = rsocket_check_send(rsocket, flags);
	if (result > 0) {
		result = -EPIPE;
	} else if (!result && size && is_on_verbs(rsocket)) {
		/* Once a call has returned, the program may change the buffer. */
		result = verbs_lane_write(rsocket->lane, buffer, size, offset, waits);
		rsocket->iowrite_pending = verbs_lane_writing(rsocket->lane);
	} else if (!result && size) {
		result = local_iomap_write(rsocket, buffer, size, offset);
	}
	if (result == -EAGAIN || rsocket->iowrite_pending)
		rsocket->lacked_room = true;
	lock_release(&rsocket->send_lock);
	return result;
}

ssize_t rsocket_write_mapped(struct rsocket *rsocket, int fd, const void *buffer, size_t size,
			     uint64_t offset, int flags)
{
	struct endpoint *endpoint = &rsocket->endpoint;
	bool waits = !(flags & MSG_DONTWAIT) && !endpoint->nonblocking;
	uint64_t timeout = endpoint->send_timeout;
	uint64_t deadline = timeout ? clock_after(timeout) : FOREVER;
	size_t done = 0;
	ssize_t result;

	if (!buffer && size)
		return -EFAULT;
	if (size > INT64_MAX || offset > INT64_MAX - size)
		return -EINVAL;
	do {
		result = write_some(rsocket, (const char *)buffer + done, size - done,
				    offset + done, done ? IO_KEEP_ERROR : 0, waits && !timeout);
		if (result > 0)
			done += (size_t)result;
		else if (result == -EAGAIN && waits)
			result = blocking_wait(endpoint, fd, POLLOUT, deadline);
	} while (result >= 0 && done < size);

	/* The device may be reading the program's buffer in place. */
	if (done && waits && rsocket->iowrite_pending)
		IGNORE_RESULT(blocking_wait(endpoint, fd, POLLOUT, deadline));
	if (result == -EPIPE && !done && !(flags & MSG_NOSIGNAL))
		sys_call(SYS_tgkill, getpid(), gettid(), SIGPIPE);
	return done ? (ssize_t)done : result;
}
