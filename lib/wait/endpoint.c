#include "wait/endpoint.h"

#include <sys/time.h>

#include "base/clock.h"
#include "wait/epoll_set.h"
#include "wait/waiter.h"

void endpoint_init(struct endpoint *endpoint, const struct endpoint_ops *ops, bool managed)
{
	endpoint->ops = ops;
	atomic_store_explicit(&endpoint->managed, managed, memory_order_relaxed);
	atomic_store_explicit(&endpoint->spin, DEFAULT_SPIN, memory_order_relaxed);
	/* Release: pairs with endpoint_try_get(), which may come through a stale pointer. */
	atomic_store_explicit(&endpoint->references, 1, memory_order_release);
}

bool endpoint_hold_open(struct endpoint *endpoint)
{
	uint32_t seen = endpoint->opens;

	while (seen && !atomic_compare_exchange_weak(&endpoint->opens, &seen, seen + 1))
		;
	return seen;
}

void endpoint_drop_open(struct endpoint *endpoint)
{
	INVARIANT(endpoint->opens);
	if (--endpoint->opens)
		return;
	epoll_transfer(endpoint, NULL);
	endpoint->ops->close(endpoint);
}

bool endpoint_begin_plain_wait(struct endpoint *endpoint)
{
	if (endpoint->managed)
		return false;
	endpoint->plain_input_waits++;
	if (!endpoint->managed)
		return true;
	endpoint_end_plain_wait(endpoint);
	return false;
}

void endpoint_end_plain_wait(struct endpoint *endpoint)
{
	if (--endpoint->plain_input_waits == 0 && endpoint->managed &&
	    endpoint->ops->plain_wait_ended)
		endpoint->ops->plain_wait_ended(endpoint);
}

void endpoint_notify(struct endpoint *endpoint)
{
	lock_acquire(&endpoint->listeners_lock);
	list_each(listener, &endpoint->listeners, struct listener, link)
		waiter_wake(listener->waiter);
	list_each(item, &endpoint->epoll_items, struct epoll_item, in_endpoint)
		epoll_item_wake(item);
	lock_release(&endpoint->listeners_lock);
}

void endpoint_listen(struct endpoint *endpoint, struct listener *listener, struct waiter *waiter)
{
	if (listener->waiter)
		return;
	listener->waiter = waiter;
	lock_acquire(&endpoint->listeners_lock);
	list_append(&endpoint->listeners, &listener->link);
	lock_release(&endpoint->listeners_lock);
}

void endpoint_unlisten(struct endpoint *endpoint, struct listener *listener)
{
	if (!listener->waiter)
		return;
	lock_acquire(&endpoint->listeners_lock);
	list_remove(&listener->link);
	lock_release(&endpoint->listeners_lock);
	listener->waiter = NULL;
}

void endpoint_set_managed(struct endpoint *endpoint, bool managed)
{
	endpoint->managed = managed;
	epoll_reconcile(endpoint);
	endpoint_notify(endpoint);
}

static uint64_t timeout_option(int fd, int name)
{
	struct timeval time = {0};

	sys_getsockopt(fd, SOL_SOCKET, name, &time, sizeof(time));
	return clock_from_timespec((struct timespec){time.tv_sec, time.tv_usec * 1000});
}

void endpoint_load_settings(struct endpoint *endpoint, int fd)
{
	int flags = sys_fcntl(fd, F_GETFL, 0);
	int low_water = sys_get_int_option(fd, SOL_SOCKET, SO_RCVLOWAT);

	if (flags < 0)
		return;
	endpoint->nonblocking = flags & O_NONBLOCK;
	endpoint->low_water = low_water > 1 ? (uint32_t)low_water : 0;
	endpoint->send_timeout = timeout_option(fd, SO_SNDTIMEO);
	endpoint->recv_timeout = timeout_option(fd, SO_RCVTIMEO);
}
