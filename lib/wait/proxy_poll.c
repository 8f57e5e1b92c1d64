#include "wait/proxy_poll.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/heap.h"
#include "base/own_fd.h"
#include "wait/endpoint.h"
#include "wait/service.h"
#include "wait/waiter.h"

#define BUCKETS 256
#define EVENTS_AT_ONCE 64

/* One thread's interest in one descriptor. */
struct interest {
	struct proxy_poll *proxy_poll;
	struct link link;
	int fd;
	unsigned events;
};

static struct proxy {
	/* Guards the rest, and every interest. Taken before a waiter's lock and the service's. */
	struct lock lock;
	bool is_open;
	int fd;
	unsigned users;
	struct list buckets[BUCKETS]; /* of the interests that still wait, by descriptor */
} proxy;

static struct list *bucket_of(int fd)
{
	return &proxy.buckets[(unsigned)fd % BUCKETS];
}

/*
 * Registers what the descriptor's interests wait for. It fires once, for them all, so one that
 * outlasts them does no harm.
 */
static long update(int fd)
{
	struct epoll_event event = {.events = EPOLLONESHOT, .data.fd = fd};

	list_each(interest, bucket_of(fd), struct interest, link)
		event.events |= interest->fd == fd ? interest->events : 0;
	if (event.events == EPOLLONESHOT)
		return 0;
	long error = sys_call(SYS_epoll_ctl, proxy.fd, EPOLL_CTL_MOD, fd, &event);
	return error == -ENOENT ? sys_call(SYS_epoll_ctl, proxy.fd, EPOLL_CTL_ADD, fd, &event)
				: error;
}

static void wake(struct interest *interest)
{
	list_remove(&interest->link);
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

static struct job wake_job = {.run = wake_sleepers};

static void close_set(struct job *job)
{
	lock_acquire(&proxy.lock);
	/* A thread may have begun since the last hold was released. */
	if (proxy.users) {
		service_on_stop(job);
	} else {
		service_unwatch(proxy.fd);
		service_cancel(&wake_job);
		own_fd_close(proxy.fd);
		proxy.is_open = false;
	}
	lock_release(&proxy.lock);
}

static bool open_set(void)
{
	static struct job cleanup = {.run = close_set};

	if (proxy.is_open)
		return true;
	proxy.fd = own_fd((int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC));
	proxy.is_open = proxy.fd >= 0 && !service_watch(proxy.fd, EPOLLIN, &wake_job);
	if (proxy.is_open)
		service_on_stop(&cleanup);
	else
		own_fd_close(proxy.fd);
	return proxy.is_open;
}

void proxy_poll_prepare(void)
{
	lock_acquire(&proxy.lock);
	open_set();
	lock_release(&proxy.lock);
}

static bool take_interest(struct interest *interest)
{
	list_append(bucket_of(interest->fd), &interest->link);
	long error = update(interest->fd);

	/* poll() reports a closed one. One that epoll refuses is a file, which never changes. */
	if (error == -EBADF)
		wake(interest);
	return !error || error == -EBADF || error == -EPERM;
}

bool proxy_poll_begin(struct proxy_poll *proxy_poll, struct waiter *waiter,
		      const struct pollfd *fds, size_t count)
{
	struct interest *interests = heap_take(count * sizeof(*interests));

	if (!interests || service_hold()) {
		heap_give(interests);
		return false;
	}
	*proxy_poll = (struct proxy_poll){.waiter = waiter, .count = count, .interests = interests};
	lock_acquire(&proxy.lock);
	proxy.users++;
	bool works = open_set();
	for (size_t i = 0; works && i < count; i++) {
		interests[i] =
			(struct interest){.proxy_poll = proxy_poll,
					  .fd = fds[i].fd,
					  .events = (unsigned short)fds[i].events | POLL_ALWAYS};
		works = fds[i].fd < 0 || take_interest(&interests[i]);
	}
	lock_release(&proxy.lock);
	if (!works)
		proxy_poll_end(proxy_poll);
	return works;
}

bool proxy_poll_end(struct proxy_poll *proxy_poll)
{
	if (!proxy_poll->interests)
		return false;
	lock_acquire(&proxy.lock);
	proxy.users--;
	for (size_t i = 0; i < proxy_poll->count; i++)
		list_remove(&proxy_poll->interests[i].link);
	lock_release(&proxy.lock);
	heap_give(proxy_poll->interests);
	proxy_poll->interests = NULL;
	service_release();
	return proxy_poll->was_woken;
}

static void forget_in_child(void)
{
	if (proxy.is_open || proxy.users || lock_is_held(&proxy.lock))
		proxy = (struct proxy){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_PROXY_POLL, (struct fork_hooks){.child = forget_in_child});
}
