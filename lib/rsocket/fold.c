#include "rsocket/fold.h"

#include <sys/epoll.h>

#include "base/own_fd.h"
#include "rsocket/internal.h"
#include "wait/descriptor.h"

#define SETTABLE_FLAGS (O_APPEND | O_ASYNC | O_NONBLOCK)

/* Makes `fd` the number of the Unix socket. Without one, the peer counts as gone. Hold both locks.
 */
static void renumber(struct rsocket *rsocket, int fd)
{
	lock_acquire(&rsocket->iomap.lock);
	service_unwatch(rsocket->unix_fd);
	rsocket->unix_fd = fd;
	lock_release(&rsocket->iomap.lock);

	uint32_t events = EPOLLIN | (rsocket->iowrite_pending ? EPOLLOUT : 0);
	if (rsocket->state == RSOCKET_CONNECTED &&
	    (fd < 0 || service_watch_new(fd, events, &rsocket->job)))
		rsocket->lane->ops->abandon(rsocket->lane);
}

void rsocket_fold(struct rsocket *rsocket)
{
	struct fold *fold = &rsocket->fold;

	lock_acquire(&fold->lock);
	int ours = fold->fd < 0 ? -1 : rsocket->unix_fd;
	if (ours >= 0) {
		fold->status_flags = sys_fcntl(fold->fd, F_GETFL, 0);
		fold->descriptor_flags = sys_fcntl(fold->fd, F_GETFD, 0);
		usual_options_read(&fold->options, fold->fd);
		/* Whatever the program has asked for, exec ends the connection. */
		fold->is_folded = sys_call(SYS_dup3, ours, fold->fd, O_CLOEXEC) >= 0;
	}
	if (fold->is_folded) {
		rsocket_lock(rsocket);
		renumber(rsocket, fold->fd);
		rsocket_unlock(rsocket);
		own_fd_close(ours);
	}
	lock_release(&fold->lock);
}

static int open_stand_in(const struct rsocket *rsocket)
{
	int fd = rsocket_open_placeholder(rsocket->family, SOCK_CLOEXEC);

	if (fd >= 0) {
		sys_fcntl(fd, F_SETFL, rsocket->fold.status_flags);
		usual_options_write(&rsocket->fold.options, fd);
	}
	return fd;
}

static void put_in_place(const struct fold *fold, int stand_in)
{
	if (stand_in != fold->fd) {
		sys_call(SYS_dup3, stand_in, fold->fd, O_CLOEXEC);
		sys_close(stand_in);
	}
	sys_fcntl(fold->fd, F_SETFD, fold->descriptor_flags);
}

static int unfold(struct rsocket *rsocket)
{
	int ours = own_fd_duplicate(rsocket->fold.fd);
	int stand_in = ours < 0 ? ours : open_stand_in(rsocket);

	if (stand_in < 0) {
		own_fd_close(ours);
		return stand_in;
	}
	rsocket_lock(rsocket);
	renumber(rsocket, ours);
	rsocket_unlock(rsocket);
	put_in_place(&rsocket->fold, stand_in);
	return 0;
}

static void never_fold(struct fold *fold)
{
	fold->fd = -1;
	fold->is_folded = false;
}

int rsocket_unfold(struct rsocket *rsocket)
{
	struct fold *fold = &rsocket->fold;

	lock_acquire(&fold->lock);
	int error = fold->is_folded ? unfold(rsocket) : 0;
	if (!error)
		never_fold(fold);
	lock_release(&fold->lock);
	return error;
}

void fold_let_go(struct rsocket *rsocket, bool goes_on)
{
	struct fold *fold = &rsocket->fold;

	if (fold->is_folded) {
		int ours = goes_on ? own_fd_duplicate(fold->fd) : -1;

		renumber(rsocket, ours < 0 ? -1 : ours);
	}
	never_fold(fold);
}

int fold_borrow_placeholder(struct rsocket *rsocket, int fd)
{
	lock_acquire(&rsocket->fold.lock);
	int placeholder = rsocket->fold.is_folded ? open_stand_in(rsocket) : fd;
	if (placeholder < 0)
		lock_release(&rsocket->fold.lock);
	return placeholder;
}

void fold_return_placeholder(struct rsocket *rsocket, int placeholder)
{
	if (rsocket->fold.is_folded) {
		usual_options_read(&rsocket->fold.options, placeholder);
		sys_close(placeholder);
	}
	lock_release(&rsocket->fold.lock);
}

int fold_control(struct rsocket *rsocket, int fd, int command, int value)
{
	struct fold *fold = &rsocket->fold;
	int result = 0;

	lock_acquire(&fold->lock);
	if (!fold->is_folded)
		result = sys_fcntl(fd, command, value);
	else if (command == F_SETFL)
		fold->status_flags =
			(fold->status_flags & ~SETTABLE_FLAGS) | (value & SETTABLE_FLAGS);
	else if (command == F_SETFD)
		fold->descriptor_flags = value & FD_CLOEXEC;
	else
		result = command == F_GETFL ? fold->status_flags : fold->descriptor_flags;
	lock_release(&fold->lock);
	return result;
}

/* fork() copies descriptors and memory at different moments, so the kernel is asked. */
void fold_disown_in_child(struct rsocket *rsocket)
{
	struct fold *fold = &rsocket->fold;

	if (descriptor_peek(fold->fd) == &rsocket->endpoint &&
	    sys_get_int_option(fold->fd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX) {
		/* Closing first makes room, even at the descriptor limit. */
		sys_close(fold->fd);

		int stand_in = open_stand_in(rsocket);
		if (stand_in >= 0)
			put_in_place(fold, stand_in);
	}
	fold->lock = (struct lock){0};
	fold->is_folded = false;
}
