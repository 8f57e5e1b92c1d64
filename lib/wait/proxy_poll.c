#include "wait/proxy_poll.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "wait/service.h"
#include "wait/waiter.h"

#define BUCKETS 256
#define EVENTS_AT_ONCE 64
#define ALWAYS_REPORTED (EPOLLERR | EPOLLHUP)

static struct proxy {
	/* Guards the rest, and every interest. A waiter's lock and the service's are taken under
	 * it. */
	struct lock lock;
	bool is_open;
	int fd;
	struct list buckets[BUCKETS]; /* of interests, by descriptor */
} proxy;

static void wake_sleepers(struct job *job);
static void close_set(struct job *job);

static struct job wake_job = {.run = wake_sleepers};
static struct job close_job = {.run = close_set};

static struct list *bucket_of(int fd)
{
	return &proxy.buckets[(unsigned)fd % BUCKETS];
}

/* Registers what all of the descriptor's interests still wait for. It fires once, for them all. */
static int update(int fd)
{
	struct epoll_event event = {.data.fd = fd};

	list_each(interest, bucket_of(fd), struct interest, link)
		event.events |= interest->fd == fd ? interest->events : 0;
	if (!event.events)
		return (int)sys_call(SYS_epoll_ctl, proxy.fd, EPOLL_CTL_DEL, fd, NULL);
	event.events |= EPOLLONESHOT;
	long error = sys_call(SYS_epoll_ctl, proxy.fd, EPOLL_CTL_ADD, fd, &event);
	if (error == -EEXIST)
		error = sys_call(SYS_epoll_ctl, proxy.fd, EPOLL_CTL_MOD, fd, &event);
	return (int)error;
}

static void wake(struct interest *interest)
{
	interest->events = 0;
	interest->proxy_poll->was_woken = true;
	waiter_wake(interest->proxy_poll->waiter);
}

static void wake_sleepers(struct job *job)
{
	struct epoll_event events[EVENTS_AT_ONCE] = {0};
	long count = sys_call(SYS_epoll_pwait, proxy.fd, events, EVENTS_AT_ONCE, 0);

	(void)job;
	lock_acquire(&proxy.lock);
	for (long i = 0; i < count; i++) {
		int fd = events[i].data.fd;

		list_each(interest, bucket_of(fd), struct interest, link)
			if (interest->fd == fd && interest->events & events[i].events)
				wake(interest);
		update(fd);
	}
	lock_release(&proxy.lock);
}

static void close_set(struct job *job)
{
	(void)job;
	lock_acquire(&proxy.lock);
	bool is_empty = true;
	for (size_t i = 0; i < BUCKETS; i++)
		is_empty &= !proxy.buckets[i].count;
	/* A thread may have posted one since the last hold was released. */
	if (is_empty) {
		service_unwatch(proxy.fd);
		service_cancel(&wake_job);
		own_fd_close(proxy.fd);
		proxy.is_open = false;
	} else {
		service_on_stop(&close_job);
	}
	lock_release(&proxy.lock);
}

static int open_set(void)
{
	if (proxy.is_open)
		return 0;
	int fd = own_fd((int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC));
	if (fd < 0)
		return fd;
	proxy.fd = fd;
	int error = service_watch(fd, EPOLLIN, &wake_job);
	if (error)
		own_fd_close(fd);
	else
		service_on_stop(&close_job);
	proxy.is_open = !error;
	return error;
}

void proxy_poll_prepare(void)
{
	lock_acquire(&proxy.lock);
	open_set();
	lock_release(&proxy.lock);
}

static int take_interest(struct interest *interest)
{
	list_append(bucket_of(interest->fd), &interest->link);
	int error = update(interest->fd);

	/* poll() reports a closed one. One that epoll refuses is a file, which never changes. */
	if (error == -EBADF)
		wake(interest);
	return error == -EBADF || error == -EPERM ? 0 : error;
}

int proxy_poll_begin(struct proxy_poll *proxy_poll, struct waiter *waiter, const struct pollfd *fds,
		     size_t count)
{
	int error = service_hold();

	if (error)
		return error;
	*proxy_poll = (struct proxy_poll){.waiter = waiter, .count = count};
	proxy_poll->interests = count > PROXY_POLL_INLINE_INTERESTS
					? pages_take(count * sizeof(struct interest))
					: proxy_poll->inline_interests;
	lock_acquire(&proxy.lock);
	error = proxy_poll->interests ? open_set() : -ENOMEM;
	for (size_t i = 0; !error && i < count; i++) {
		proxy_poll->interests[i] = (struct interest){
			.proxy_poll = proxy_poll,
			.fd = fds[i].fd,
			.events = (unsigned short)fds[i].events | ALWAYS_REPORTED};
		if (fds[i].fd >= 0)
			error = take_interest(&proxy_poll->interests[i]);
	}
	lock_release(&proxy.lock);
	if (error)
		proxy_poll_end(proxy_poll);
	return error;
}

bool proxy_poll_end(struct proxy_poll *proxy_poll)
{
	if (!proxy_poll->waiter)
		return false;
	lock_acquire(&proxy.lock);
	for (size_t i = 0; proxy_poll->interests && i < proxy_poll->count; i++) {
		struct interest *interest = &proxy_poll->interests[i];

		if (!interest->link.list)
			continue;
		list_remove(&interest->link);
		if (interest->events)
			update(interest->fd);
	}
	lock_release(&proxy.lock);
	if (proxy_poll->count > PROXY_POLL_INLINE_INTERESTS)
		pages_give(proxy_poll->interests, proxy_poll->count * sizeof(struct interest));
	proxy_poll->waiter = NULL;
	service_release();
	return proxy_poll->was_woken;
}

static void forget_in_child(void)
{
	if (proxy.is_open || lock_is_held(&proxy.lock))
		proxy = (struct proxy){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_PROXY_POLL, &hooks);
}
