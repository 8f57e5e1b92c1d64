#include "wait/parking.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "wait/service.h"
#include "wait/waiter.h"

#define BUCKETS 256
#define EVENTS_AT_ONCE 64
#define ALWAYS_REPORTED (EPOLLERR | EPOLLHUP)

static struct lot {
	/* Guards the rest, and every spot. A waiter's lock and the service's are taken under it. */
	struct lock lock;
	bool is_open;
	int fd;
	struct list buckets[BUCKETS]; /* of spots, by descriptor */
} lot;

static void call_sleepers(struct job *job);
static void close_lot(struct job *job);

static struct job call_job = {.run = call_sleepers};
static struct job close_job = {.run = close_lot};

static struct list *bucket_of(int fd)
{
	return &lot.buckets[(unsigned)fd % BUCKETS];
}

/* Registers what all of the descriptor's spots still wait for. It fires once, for them all. */
static int update(int fd)
{
	struct epoll_event event = {.data.fd = fd};

	list_each(spot, bucket_of(fd), struct spot, link)
		event.events |= spot->fd == fd ? spot->events : 0;
	if (!event.events)
		return (int)sys_call(SYS_epoll_ctl, lot.fd, EPOLL_CTL_DEL, fd, NULL);
	event.events |= EPOLLONESHOT;
	long error = sys_call(SYS_epoll_ctl, lot.fd, EPOLL_CTL_ADD, fd, &event);
	if (error == -EEXIST)
		error = sys_call(SYS_epoll_ctl, lot.fd, EPOLL_CTL_MOD, fd, &event);
	return (int)error;
}

static void call(struct spot *spot)
{
	spot->events = 0;
	spot->parking->was_called = true;
	waiter_wake(spot->parking->waiter);
}

static void call_sleepers(struct job *job)
{
	struct epoll_event events[EVENTS_AT_ONCE] = {0};
	long count = sys_call(SYS_epoll_pwait, lot.fd, events, EVENTS_AT_ONCE, 0);

	(void)job;
	lock_acquire(&lot.lock);
	for (long i = 0; i < count; i++) {
		int fd = events[i].data.fd;

		list_each(spot, bucket_of(fd), struct spot, link)
			if (spot->fd == fd && spot->events & events[i].events)
				call(spot);
		update(fd);
	}
	lock_release(&lot.lock);
}

static void close_lot(struct job *job)
{
	(void)job;
	lock_acquire(&lot.lock);
	bool is_empty = true;
	for (size_t i = 0; i < BUCKETS; i++)
		is_empty &= !lot.buckets[i].count;
	/* A thread may have parked since the last hold was released. */
	if (is_empty) {
		service_cancel(&call_job);
		own_fd_close(lot.fd);
		lot.is_open = false;
	} else {
		service_on_stop(&close_job);
	}
	lock_release(&lot.lock);
}

static int open_lot(void)
{
	if (lot.is_open)
		return 0;
	int fd = own_fd((int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC));
	if (fd < 0)
		return fd;
	lot.fd = fd;
	int error = service_watch(fd, EPOLLIN, &call_job);
	if (error)
		own_fd_close(fd);
	else
		service_on_stop(&close_job);
	lot.is_open = !error;
	return error;
}

void parking_prepare(void)
{
	lock_acquire(&lot.lock);
	open_lot();
	lock_release(&lot.lock);
}

static int take_spot(struct spot *spot)
{
	list_append(bucket_of(spot->fd), &spot->link);
	int error = update(spot->fd);

	/* poll() reports a closed one. One that epoll refuses is a file, which never changes. */
	if (error == -EBADF)
		call(spot);
	return error == -EBADF || error == -EPERM ? 0 : error;
}

int parking_begin(struct parking *parking, struct waiter *waiter, const struct pollfd *fds,
		  size_t count)
{
	int error = service_hold();

	if (error)
		return error;
	*parking = (struct parking){.waiter = waiter, .count = count};
	parking->spots = count > PARKING_INLINE_SPOTS ? pages_take(count * sizeof(struct spot))
						      : parking->inline_spots;
	lock_acquire(&lot.lock);
	error = parking->spots ? open_lot() : -ENOMEM;
	for (size_t i = 0; !error && i < count; i++) {
		parking->spots[i] =
			(struct spot){.parking = parking,
				      .fd = fds[i].fd,
				      .events = (unsigned short)fds[i].events | ALWAYS_REPORTED};
		if (fds[i].fd >= 0)
			error = take_spot(&parking->spots[i]);
	}
	lock_release(&lot.lock);
	if (error)
		parking_end(parking);
	return error;
}

bool parking_end(struct parking *parking)
{
	if (!parking->waiter)
		return false;
	lock_acquire(&lot.lock);
	for (size_t i = 0; parking->spots && i < parking->count; i++) {
		struct spot *spot = &parking->spots[i];

		if (!spot->link.list)
			continue;
		list_remove(&spot->link);
		if (spot->events)
			update(spot->fd);
	}
	lock_release(&lot.lock);
	if (parking->count > PARKING_INLINE_SPOTS)
		pages_give(parking->spots, parking->count * sizeof(struct spot));
	parking->waiter = NULL;
	service_release();
	return parking->was_called;
}

static void forget_in_child(void)
{
	if (lot.is_open || lock_is_held(&lot.lock))
		lot = (struct lot){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_PARKING, &hooks);
}
