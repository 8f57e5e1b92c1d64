#include "wait/descriptor.h"

#include "base/fork.h"
#include "wait/epoll.h"

struct endpoint *_Atomic descriptor_table[DESCRIPTOR_LIMIT];
_Atomic uint64_t descriptor_low_bits;

/* No entry above it has ever been used. */
static _Atomic int highest = -1;

int descriptor_install(int fd, struct endpoint *endpoint)
{
	if ((unsigned)fd >= DESCRIPTOR_LIMIT)
		return -EMFILE;
	/* The kernel has just given out this number, so an entry means a close that we missed. */
	descriptor_remove(fd);
	for (int seen = highest; seen < fd && !atomic_compare_exchange_weak(&highest, &seen, fd);)
		;
	endpoint_get(endpoint);
	endpoint->opens++;
	descriptor_table[fd] = endpoint;
	if (fd < DESCRIPTOR_LOW_COUNT)
		descriptor_low_bits |= UINT64_C(1) << fd;
	return 0;
}

bool descriptor_remove(int fd)
{
	struct endpoint *endpoint = NULL;

	if (descriptor_peek(fd))
		endpoint = atomic_exchange(&descriptor_table[fd], NULL);
	if (!endpoint)
		return false;
	if (fd < DESCRIPTOR_LOW_COUNT)
		descriptor_low_bits &= ~(UINT64_C(1) << fd);

	uint32_t only = 1;
	if (atomic_compare_exchange_strong(&endpoint->opens, &only, 0)) {
		epoll_transfer(endpoint, NULL);
		endpoint->ops->close(endpoint);
	} else {
		if (endpoint->ops->forget_fd)
			endpoint->ops->forget_fd(endpoint, fd);
		endpoint_drop_open(endpoint);
	}
	endpoint_put(endpoint);
	return true;
}

void descriptor_replace(struct endpoint *from, struct endpoint *to)
{
	endpoint_get(from);
	epoll_transfer(from, to);
	for (int fd = descriptor_next(0, from); fd >= 0; fd = descriptor_next(fd + 1, from)) {
		struct endpoint *expected = from;

		endpoint_get(to);
		to->opens++;
		bool swapped = atomic_compare_exchange_strong(&descriptor_table[fd], &expected, to);
		struct endpoint *loser = swapped ? from : to;
		bool was_last = swapped && from->opens == 1;
		endpoint_drop_open(loser);
		endpoint_put(loser);
		if (was_last)
			break;
	}
	endpoint_put(from);
}

int descriptor_next(int fd, const struct endpoint *endpoint)
{
	for (int last = highest; fd <= last; fd++) {
		const struct endpoint *found = descriptor_peek(fd);

		if (found && (!endpoint || found == endpoint))
			return fd;
	}
	return -1;
}

void descriptor_visit(void (*visit)(struct endpoint *endpoint, int fd))
{
	for (int fd = 0, last = highest; fd <= last; fd++) {
		struct endpoint *endpoint = descriptor_get(fd);

		if (!endpoint)
			continue;
		visit(endpoint, fd);
		endpoint_put(endpoint);
	}
}

static void forget_waiters(struct endpoint *endpoint, int fd)
{
	(void)fd;
	endpoint->opens = endpoint->blind_waits = 0;
	endpoint->listeners_lock = (struct lock){0};
	endpoint->listeners = (struct list){0};
}

static void count_descriptor(struct endpoint *endpoint, int fd)
{
	(void)fd;
	endpoint->opens++;
}

/* The child has none of the threads that were waiting. */
static void forget_waiters_in_child(void)
{
	descriptor_visit(forget_waiters);
	descriptor_visit(count_descriptor);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_waiters_in_child};

	fork_register(FORK_DESCRIPTORS, &hooks);
}
