#include "wait/descriptor.h"

#include <netinet/in.h>

#include "base/fork.h"
#include "base/pool.h"
#include "wait/epoll.h"

descriptor_slot descriptor_first_block[DESCRIPTORS_IN_BLOCK], descriptor_no_slot;
descriptor_slot *_Atomic descriptor_blocks[DESCRIPTOR_LIMIT / DESCRIPTORS_IN_BLOCK];
_Atomic int descriptor_highest = -1;
struct endpoint descriptor_closing;

static void add_block(int fd)
{
	descriptor_slot *none = NULL, *block = pages_take(sizeof(descriptor_first_block));

	if (block && !atomic_compare_exchange_strong(&descriptor_blocks[fd / DESCRIPTORS_IN_BLOCK],
						     &none, block))
		pages_give(block, sizeof(descriptor_first_block));
}

int descriptor_install(int fd, struct endpoint *endpoint)
{
	if ((unsigned)fd >= DESCRIPTOR_LIMIT)
		return -EMFILE;
	if (descriptor_slot_of(fd) == &descriptor_no_slot)
		add_block(fd);
	descriptor_slot *slot = descriptor_slot_of(fd);
	if (slot == &descriptor_no_slot)
		return -ENOMEM;
	/* The kernel has just given out this number, so an entry means a close that we missed. */
	if (unlikely(*slot))
		descriptor_remove(fd);
	for (int seen = descriptor_highest;
	     seen < fd && !atomic_compare_exchange_weak(&descriptor_highest, &seen, fd);)
		;
	endpoint_get(endpoint);
	endpoint->opens++;
	*slot = endpoint;
	return 0;
}

static bool remove_entry(int fd, struct endpoint *replacement)
{
	struct endpoint *endpoint =
		descriptor_peek(fd) ? atomic_exchange(descriptor_slot_of(fd), replacement) : NULL;

	if (!endpoint || endpoint == &descriptor_closing)
		return false;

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

bool descriptor_remove(int fd)
{
	return remove_entry(fd, NULL);
}

void descriptor_begin_close(int fd)
{
	remove_entry(fd, &descriptor_closing);
}

void descriptor_end_close(int fd)
{
	struct endpoint *closing = &descriptor_closing;

	if (descriptor_peek(fd) == closing)
		atomic_compare_exchange_strong(descriptor_slot_of(fd), &closing, NULL);
}

/* The kernel frees the number before close() returns, and a file may have it already. */
bool descriptor_has_gone(int fd)
{
	const struct endpoint *endpoint = descriptor_peek(fd);

	return !endpoint || (endpoint == &descriptor_closing &&
			     sys_get_int_option(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP);
}

void descriptor_replace(struct endpoint *from, struct endpoint *to)
{
	endpoint_get(from);
	epoll_transfer(from, to);
	for (int fd = descriptor_next(0, from); fd >= 0; fd = descriptor_next(fd + 1, from)) {
		struct endpoint *expected = from;

		endpoint_get(to);
		to->opens++;
		bool swapped =
			atomic_compare_exchange_strong(descriptor_slot_of(fd), &expected, to);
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
	for (int last = descriptor_highest; fd <= last; fd++) {
		const struct endpoint *found = descriptor_peek(fd);

		if (found && (!endpoint || found == endpoint))
			return fd;
	}
	return -1;
}

void descriptor_visit(void (*visit)(struct endpoint *endpoint, int fd))
{
	for (int fd = 0, last = descriptor_highest; fd <= last; fd++) {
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
	endpoint->opens = endpoint->plain_input_waits = 0;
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
	for (int fd = 0; (fd = descriptor_next(fd, &descriptor_closing)) >= 0;)
		descriptor_end_close(fd);
	descriptor_visit(forget_waiters);
	descriptor_visit(count_descriptor);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_DESCRIPTORS, (struct fork_hooks){.child = forget_waiters_in_child});
}
