#include "rsocket/single_fd.h"

#include <sys/epoll.h>

#include "base/own_fd.h"
#include "rsocket/internal.h"
#include "wait/descriptor.h"

#define SETTABLE_FLAGS (O_APPEND | O_ASYNC | O_NONBLOCK)

/* Gives the Unix socket a new number. With -1, the peer counts as gone. Hold both locks. */
static void renumber(struct rsocket *rsocket, int fd)
{
	lock_acquire(&rsocket->iomap.lock);
	service_unwatch(rsocket->unix_fd);
	rsocket->unix_fd = fd;
	lock_release(&rsocket->iomap.lock);

	uint32_t events = EPOLLIN | (rsocket->iomap.write_is_pending ? EPOLLOUT : 0);
	if (rsocket->state == RSOCKET_CONNECTED &&
	    (fd < 0 || service_watch_new(fd, events, &rsocket->job)))
		rsocket->flow.lane->ops->abandon(rsocket->flow.lane);
}

void single_fd_begin(struct rsocket *rsocket)
{
	struct single_fd *single = &rsocket->single_fd;

	lock_acquire(&single->lock);
	int ours = single->is_allowed ? rsocket->unix_fd : -1;
	if (ours >= 0) {
		single->status_flags = sys_fcntl(rsocket->fd, F_GETFL, 0);
		single->descriptor_flags = sys_fcntl(rsocket->fd, F_GETFD, 0);
		usual_options_read(&single->options, rsocket->fd);
		/* Always close-on-exec, so that the peer notices an exec. */
		single->is_in_force = sys_call(SYS_dup3, ours, rsocket->fd, O_CLOEXEC) >= 0;
	}
	if (single->is_in_force) {
		rsocket_lock(rsocket);
		renumber(rsocket, rsocket->fd);
		rsocket_unlock(rsocket);
		own_fd_close(ours);
	}
	lock_release(&single->lock);
}

static int remake_placeholder(const struct rsocket *rsocket)
{
	int fd = rsocket_open_placeholder(rsocket->family, SOCK_CLOEXEC);

	if (fd >= 0) {
		sys_fcntl(fd, F_SETFL, rsocket->single_fd.status_flags);
		usual_options_write(&rsocket->single_fd.options, fd);
	}
	return fd;
}

static void put_in_place(const struct rsocket *rsocket, int placeholder)
{
	if (placeholder != rsocket->fd) {
		sys_call(SYS_dup3, placeholder, rsocket->fd, O_CLOEXEC);
		sys_close(placeholder);
	}
	sys_fcntl(rsocket->fd, F_SETFD, rsocket->single_fd.descriptor_flags);
}

static int restore_placeholder(struct rsocket *rsocket)
{
	int ours = own_fd_duplicate(rsocket->fd);
	int placeholder = ours < 0 ? ours : remake_placeholder(rsocket);

	if (placeholder < 0) {
		own_fd_close(ours);
		return placeholder;
	}
	rsocket_lock(rsocket);
	renumber(rsocket, ours);
	rsocket_unlock(rsocket);
	put_in_place(rsocket, placeholder);
	return 0;
}

int single_fd_end(struct rsocket *rsocket)
{
	struct single_fd *single = &rsocket->single_fd;

	lock_acquire(&single->lock);
	int error = single->is_in_force ? restore_placeholder(rsocket) : 0;
	if (!error)
		single->is_allowed = single->is_in_force = false;
	lock_release(&single->lock);
	return error;
}

void single_fd_let_go(struct rsocket *rsocket, bool goes_on)
{
	struct single_fd *single = &rsocket->single_fd;

	if (single->is_in_force) {
		int ours = goes_on ? own_fd_duplicate(rsocket->fd) : -1;

		renumber(rsocket, ours < 0 ? -1 : ours);
	}
	single->is_allowed = single->is_in_force = false;
}

int single_fd_borrow_placeholder(struct rsocket *rsocket, int fd)
{
	lock_acquire(&rsocket->single_fd.lock);
	int placeholder = rsocket->single_fd.is_in_force ? remake_placeholder(rsocket) : fd;
	if (placeholder < 0)
		lock_release(&rsocket->single_fd.lock);
	return placeholder;
}

void single_fd_return_placeholder(struct rsocket *rsocket, int placeholder)
{
	if (rsocket->single_fd.is_in_force) {
		usual_options_read(&rsocket->single_fd.options, placeholder);
		sys_close(placeholder);
	}
	lock_release(&rsocket->single_fd.lock);
}

int single_fd_control(struct rsocket *rsocket, int fd, int command, int value)
{
	struct single_fd *single = &rsocket->single_fd;
	int result = 0;

	lock_acquire(&single->lock);
	if (!single->is_in_force)
		result = sys_fcntl(fd, command, value);
	else if (command == F_SETFL)
		single->status_flags =
			(single->status_flags & ~SETTABLE_FLAGS) | (value & SETTABLE_FLAGS);
	else if (command == F_SETFD)
		single->descriptor_flags = value & FD_CLOEXEC;
	else
		result = command == F_GETFL ? single->status_flags : single->descriptor_flags;
	lock_release(&single->lock);
	return result;
}

/* fork() copies descriptors and memory at different moments, so `is_in_force` may be wrong. */
void single_fd_disown_in_child(struct rsocket *rsocket)
{
	struct single_fd *single = &rsocket->single_fd;

	if (single->is_allowed && descriptor_peek(rsocket->fd) == &rsocket->endpoint &&
	    sys_get_int_option(rsocket->fd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX) {
		/* Closing first makes room, even at the descriptor limit. */
		sys_close(rsocket->fd);

		int placeholder = remake_placeholder(rsocket);
		if (placeholder >= 0)
			put_in_place(rsocket, placeholder);
	}
	single->lock = (struct lock){0};
	single->is_in_force = false;
}
