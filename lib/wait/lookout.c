#include "wait/lookout.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "wait/service.h"
#include "wait/waiter.h"

#define BUCKETS 256
#define EVENTS_AT_ONCE 64
#define ALWAYS_REPORTED (EPOLLERR | EPOLLHUP)

static struct tower {
	/* Guards the rest, and every interest. A waiter's lock and the service's are taken under
	 * it. */
	struct lock lock;
	bool is_open;
	int fd;
	struct list buckets[BUCKETS]; /* of interests, by descriptor */
} tower;

static void call_sleepers(struct job *job);
static void close_tower(struct job *job);

static struct job call_job = {.run = call_sleepers};
static struct job close_job = {.run = close_tower};

static struct list *bucket_of(int fd)
{
	return &tower.buckets[(unsigned)fd % BUCKETS];
}

/* Registers what all of the descriptor's interests still wait for. It fires once, for them all. */
static int update(int fd)
{
	struct epoll_event event = {.data.fd = fd};

	list_each(interest, bucket_of(fd), struct interest, link)
		event.events |= interest->fd == fd ? interest->events : 0;
	if (!event.events)
		return (int)sys_call(SYS_epoll_ctl, tower.fd, EPOLL_CTL_DEL, fd, NULL);
	event.events |= EPOLLONESHOT;
	long error = sys_call(SYS_epoll_ctl, tower.fd, EPOLL_CTL_ADD, fd, &event);
	if (error == -EEXIST)
		error = sys_call(SYS_epoll_ctl, tower.fd, EPOLL_CTL_MOD, fd, &event);
	return (int)error;
}

static void call(struct interest *interest)
{
	interest->events = 0;
	interest->lookout->was_called = true;
	waiter_wake(interest->lookout->waiter);
}

static void call_sleepers(struct job *job)
{
	struct epoll_event events[EVENTS_AT_ONCE] = {0};
	long count = sys_call(SYS_epoll_pwait, tower.fd, events, EVENTS_AT_ONCE, 0);

	(void)job;
	lock_acquire(&tower.lock);
	for (long i = 0; i < count; i++) {
		int fd = events[i].data.fd;

		list_each(interest, bucket_of(fd), struct interest, link)
			if (interest->fd == fd && interest->events & events[i].events)
				call(interest);
		update(fd);
	}
	lock_release(&tower.lock);
}

static void close_tower(struct job *job)
{
	(void)job;
	lock_acquire(&tower.lock);
	bool is_empty = true;
	for (size_t i = 0; i < BUCKETS; i++)
		is_empty &= !tower.buckets[i].count;
	/* A thread may have posted one since the last hold was released. */
	if (is_empty) {
		service_unwatch(tower.fd);
		service_cancel(&call_job);
		own_fd_close(tower.fd);
		tower.is_open = false;
	} else {
		service_on_stop(&close_job);
	}
	lock_release(&tower.lock);
}

static int open_tower(void)
{
	if (tower.is_open)
		return 0;
	int fd = own_fd((int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC));
	if (fd < 0)
		return fd;
	tower.fd = fd;
	int error = service_watch(fd, EPOLLIN, &call_job);
	if (error)
		own_fd_close(fd);
	else
		service_on_stop(&close_job);
	tower.is_open = !error;
	return error;
}

void lookout_prepare(void)
{
	lock_acquire(&tower.lock);
	open_tower();
	lock_release(&tower.lock);
}

static int take_interest(struct interest *interest)
{
	list_append(bucket_of(interest->fd), &interest->link);
	int error = update(interest->fd);

	/* poll() reports a closed one. One that epoll refuses is a file, which never changes. */
	if (error == -EBADF)
		call(interest);
	return error == -EBADF || error == -EPERM ? 0 : error;
}

int lookout_begin(struct lookout *lookout, struct waiter *waiter, const struct pollfd *fds,
		  size_t count)
{
	int error = service_hold();

	if (error)
		return error;
	*lookout = (struct lookout){.waiter = waiter, .count = count};
	lookout->interests = count > LOOKOUT_INLINE_INTERESTS
				     ? pages_take(count * sizeof(struct interest))
				     : lookout->inline_interests;
	lock_acquire(&tower.lock);
	error = lookout->interests ? open_tower() : -ENOMEM;
	for (size_t i = 0; !error && i < count; i++) {
		lookout->interests[i] = (struct interest){.lookout = lookout,
							  .fd = fds[i].fd,
							  .events = (unsigned short)fds[i].events |
								    ALWAYS_REPORTED};
		if (fds[i].fd >= 0)
			error = take_interest(&lookout->interests[i]);
	}
	lock_release(&tower.lock);
	if (error)
		lookout_end(lookout);
	return error;
}

bool lookout_end(struct lookout *lookout)
{
	if (!lookout->waiter)
		return false;
	lock_acquire(&tower.lock);
	for (size_t i = 0; lookout->interests && i < lookout->count; i++) {
		struct interest *interest = &lookout->interests[i];

		if (!interest->link.list)
			continue;
		list_remove(&interest->link);
		if (interest->events)
			update(interest->fd);
	}
	lock_release(&tower.lock);
	if (lookout->count > LOOKOUT_INLINE_INTERESTS)
		pages_give(lookout->interests, lookout->count * sizeof(struct interest));
	lookout->waiter = NULL;
	service_release();
	return lookout->was_called;
}

static void forget_in_child(void)
{
	if (tower.is_open || lock_is_held(&tower.lock))
		tower = (struct tower){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_LOOKOUT, &hooks);
}
