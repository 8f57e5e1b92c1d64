#include "wait/poll.h"

#include <pthread.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/guard.h"
#include "base/heap.h"
#include "wait/descriptor.h"
#include "wait/own_errors.h"
#include "wait/wait.h"

#define ENTRIES_ON_STACK 64

/* Our side of one of the program's pollfds. */
struct entry {
	struct endpoint *endpoint; /* NULL for a descriptor that is not ours */
	bool managed;
	struct listener listener;
};

struct poll_call {
	struct wait wait; /* its fds begin with the `plain_count` that the kernel answers for */
	struct undo undo;
	struct pollfd *fds;
	struct entry *entries;
	size_t count, plain_count;
};

static uint32_t look_at_endpoint(struct poll_call *call, size_t index, bool arm)
{
	struct entry *entry = &call->entries[index];
	const struct pollfd *asked = &call->fds[index];
	uint32_t wanted = (unsigned short)asked->events;
	struct readiness ready = {0};

	/* One that has stopped being managed may have been replaced, rather than closed. */
	const struct endpoint *current = descriptor_peek(asked->fd);
	if (!current || (current != entry->endpoint && entry->endpoint->managed))
		return POLLNVAL;
	if (arm)
		endpoint_listen(entry->endpoint, &entry->listener, &call->wait.waiter);
	entry->endpoint->ops->poll(entry->endpoint, wanted, arm, &ready);
	if (arm && ready.kernel_events)
		call->wait.fds[call->wait.fd_count++] =
			(struct pollfd){.fd = asked->fd, .events = (short)ready.kernel_events};
	return ready.events & (wanted | POLL_ALWAYS);
}

static int look(struct wait *wait, bool arm)
{
	struct poll_call *call = container_of(wait, struct poll_call, wait);
	const struct pollfd *plain = wait->fds;
	int ready = 0;

	wait->fd_count = call->plain_count;
	for (size_t i = 0; i < call->count; i++) {
		if (call->entries[i].managed)
			call->fds[i].revents = (short)look_at_endpoint(call, i, arm && !ready);
		else
			call->fds[i].revents = (short)(call->fds[i].fd < 0 ? 0 : plain++->revents);
		ready += call->fds[i].revents != 0;
	}
	return ready;
}

static void release(struct undo *undo)
{
	struct poll_call *call = container_of(undo, struct poll_call, undo);

	for (size_t i = 0; i < call->count; i++) {
		struct entry *entry = &call->entries[i];

		if (!entry->endpoint)
			continue;
		if (entry->managed)
			endpoint_unlisten(entry->endpoint, &entry->listener);
		else
			endpoint_end_plain_wait(entry->endpoint);
		endpoint_put(entry->endpoint);
	}
	if (call->count > ENTRIES_ON_STACK)
		heap_give(call->entries);
}

/* Returns whether any descriptor is managed. */
static bool sort_descriptors(struct poll_call *call)
{
	size_t managed = 0;

	for (size_t i = 0; i < call->count; i++) {
		const struct pollfd *asked = &call->fds[i];
		struct entry *entry = &call->entries[i];
		struct endpoint *endpoint = descriptor_get(asked->fd);

		if (endpoint && endpoint->ops->use)
			endpoint->ops->use(endpoint);
		if (endpoint && asked->events & (POLLIN | POLLRDNORM))
			endpoint_note_awaited(endpoint);
		entry->endpoint = endpoint;
		entry->managed = endpoint && !endpoint_begin_plain_wait(endpoint);
		entry->listener.waiter = NULL;
		if (entry->managed) {
			managed++;
			if (endpoint->spin > call->wait.spin)
				call->wait.spin = endpoint->spin;
		} else if (asked->fd >= 0) {
			call->wait.fds[call->plain_count++] =
				(struct pollfd){.fd = asked->fd, .events = asked->events};
		}
	}
	call->wait.fd_count = call->plain_count;
	call->wait.is_for_one = managed == 1 && !call->plain_count;
	return managed;
}

static int allocate_entries(struct poll_call *call)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);
	if (call->count > limit.rlim_cur || call->count > DESCRIPTOR_LIMIT)
		return -EINVAL;
	call->entries = heap_take(call->count * sizeof(struct entry) +
				  (call->count + WAITER_SPARE_FDS) * sizeof(struct pollfd));
	if (!call->entries)
		return -ENOMEM;
	call->wait.fds = (struct pollfd *)(call->entries + call->count);
	return 0;
}

/* Corrects the results of a wait that found `ready` descriptors, and returns the new number. */
static int drop_own_errors(const struct poll_call *call, int ready)
{
	for (size_t i = 0; i < call->count; i++) {
		struct endpoint *endpoint = call->entries[i].endpoint;
		struct pollfd *asked = &call->fds[i];

		if (endpoint && asked->revents & POLLERR && own_errors_clear(endpoint, asked->fd)) {
			asked->revents &= ~POLLERR;
			ready -= !asked->revents;
		}
	}
	return ready;
}

static int wait_once(struct poll_call *call, bool has_managed)
{
	const struct wait *wait = &call->wait;

	if (!has_managed)
		return guarded_ppoll(call->fds, call->count, wait->timeout, wait->mask);
	int ready = wait_run(&call->wait);
	/* Even without waiting, the mask lets a pending signal in. */
	return !ready && !wait->timeout && wait->mask ? guarded_ppoll(NULL, 0, 0, wait->mask)
						      : ready;
}

static int wait_for_any(struct poll_call *call, struct plain_call *plain)
{
	bool has_managed = sort_descriptors(call);

	if (likely(!own_errors_are_possible))
		return plain && !has_managed ? guard_step_out(plain) : wait_once(call, has_managed);

	uint64_t deadline = clock_after(call->wait.timeout);
	int ready;
	while ((ready = wait_once(call, has_managed)) > 0 &&
	       !(ready = drop_own_errors(call, ready)))
		call->wait.timeout = clock_until(deadline);
	return ready;
}

int poll_on_terms(struct pollfd *fds, nfds_t count, struct poll_terms terms)
{
	struct entry entries[ENTRIES_ON_STACK];
	struct pollfd kernel_fds[ENTRIES_ON_STACK + WAITER_SPARE_FDS];
	struct poll_call call = {
		.wait = {.look = look,
			 .fds = kernel_fds,
			 .timeout = terms.timeout,
			 .mask = terms.mask},
		.fds = fds,
		.entries = entries,
		.count = count,
	};

	if (count && !fds)
		return -EFAULT;
	guard_test_cancellation();
	guard_enter();
	int result = count > ENTRIES_ON_STACK ? allocate_entries(&call) : 0;
	if (!result) {
		undo_push(&call.undo, release);
		result = wait_for_any(&call, terms.plain);
		undo_pop();
	}
	guard_leave();
	return result;
}
