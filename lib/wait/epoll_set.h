/*
 * The inside of an epoll set.
 *
 * Every registration of one of our sockets is an *item*. While the socket is not managed, the
 * kernel has the registration too, and reports it as it would without us. Once it is managed, the
 * kernel's is withdrawn, and the item is in one of three states. So a pass costs what is active,
 * not what is registered.
 *
 *   hot     looked at in every pass, so its peer rings nobody
 *   cold    armed, and not looked at until a notification puts it on the `woken` list
 *   queued  found ready, and waiting for its turn in the order of arrival
 *
 * Our own events in the kernel's set are told by their data, a *cookie*, and never passed on:
 *
 *   a hint    a managed socket's own descriptor has moved
 *   a source  this set is the host (source.h), and a wake-up has come
 *   the kick  an always writable descriptor. Left on, it wakes all who wait in the kernel; as a
 *             one-shot it wakes one.
 *
 * A *plain* wait is libc's own call, begun while nothing was managed, and has to be kicked out.
 * Once the set's own descriptor is polled or nested, it must be readable when an item is ready.
 */
#pragma once

#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/source.h"

/* Neither a descriptor nor an address, which is what programs keep in epoll_data. */
#define COOKIE_TAG UINT64_C(0x8d5a6c3700000000)
#define COOKIE_FD_MASK UINT64_C(0xffffffff)
#define COOKIE_SOURCE (COOKIE_TAG | UINT64_C(0x80000000))
#define COOKIE_KICK (COOKIE_TAG | COOKIE_FD_MASK)

struct epoll_set {
	struct endpoint endpoint; /* never managed; its listeners are the sleepers in ppoll() */
	struct link in_process;

	/*
	 * Guards the fields down to woken_lock, and the items but for `armed` and `woken`. The
	 * atomic ones are also read without it. They are sequentially consistent unless the code
	 * says otherwise: each is one half of "I announce myself, then look for you".
	 */
	struct lock lock;
	int fd; /* one of the program's descriptors for it; -1 when all are closed */
	struct list items, hot, queue;
	struct list unused; /* an item's memory stays with its set, and so under this lock */
	/* Deleted since the last wait, and kept disabled: many programs add it again at once. */
	struct epoll_item *deleted;
	unsigned listening_count;	/* of the items that are listeners in the kernel */
	_Atomic unsigned managed_count; /* against plain waits */
	bool is_seen;			/* the program has waited on it, or polled it, through us */
	_Atomic bool is_in_use;		/* the same, since the last fork */
	bool was_forked;
	/* Counts `idle_edit`s, and how many of them the program has had the kernel's events for. */
	_Atomic uint64_t edits, reported_edits;
	_Atomic unsigned sleepers, kernel_sleepers; /* all, and those in epoll_pwait() */
	_Atomic bool is_looked_at; /* the lock's holder will deal with what is woken meanwhile */
	struct source_host host;
	const void *_Atomic checked_array; /* the last that was found writable; relaxed */
	uint64_t looks, returns;	   /* the second: looks that scanned and reported an item */
	uint64_t takeovers;		   /* registrations withdrawn from the kernel */
	uint64_t looked_at, kernel_asked_at;
	unsigned owed; /* places that the kernel's last events took from queued items */

	/* Guards the rest. Taken under an item's listeners_lock. */
	struct lock woken_lock;
	struct list woken;
	_Atomic bool any_woken; /* lets a pass skip the lock */
	_Atomic bool is_polled;
	_Atomic bool is_kicked;	    /* the kick is left on */
	_Atomic bool is_waking_one; /* and no sleeper has woken since */
};

struct epoll_item {
	uint64_t kept_by_pool;
	struct epoll_set *set;
	struct endpoint *endpoint; /* with a reference; NULL while the item is unused */
	int fd;
	struct epoll_event event;
	struct link in_set, in_endpoint, woken;
	struct link active; /* on `hot` or `queue` */
	_Atomic bool armed; /* a notification has to wake it */

	bool managed;
	bool is_listening;
	bool awaits_change; /* a one-shot that the kernel keeps until it is next changed */
	bool has_fired;	    /* such a one, which the kernel is known to report no more */
	bool disabled;	    /* a one-shot that has been reported, or the deleted item */
	bool unseen;	    /* just added or changed, so even an old state is an edge */
	bool was_cold;	    /* since it was last reported */
	bool is_sparse;	    /* its last two events were too far apart to stay hot between them */
	uint32_t hint_events;
	uint64_t idle_edit; /* the edit's number, if the kernel got it from an idle endpoint */
	uint64_t input_edge, output_edge; /* as last reported */
	uint64_t idle_since, reported_in; /* a time, and one of the set's `returns` */
	unsigned idle_passes;

	/* Its place in the order: when its data came, but not before we last saw it otherwise. */
	uint64_t ready_since;
	struct {
		uint64_t look, input_edge, output_edge;
		uint32_t events;
	} found;
	struct epoll_item *next_found;
};

/* The program's array, as it fills. */
struct epoll_batch {
	struct epoll_event *events;
	int capacity, count;
	int before_sources; /* how many of the kernel's events came before a source's; else -1 */
	bool was_cut_short; /* the kernel may have more */
};

static inline bool epoll_is_cookie(const struct epoll_event *event)
{
	return (event->data.u64 & ~COOKIE_FD_MASK) == COOKIE_TAG;
}

/* An array with room to spare got all that the kernel had from the first `edits`. */
static inline void epoll_set_note_reported(struct epoll_set *set, uint64_t edits, int capacity,
					   int count)
{
	/* Relaxed: a reader that sees an older value only repeats an event. */
	if ((unsigned)count < (unsigned)capacity)
		atomic_store_explicit(&set->reported_edits, edits, memory_order_relaxed);
}

static inline int epoll_set_tell_kernel(const struct epoll_set *set, int operation, int fd,
					const struct epoll_event *event)
{
	return (int)sys_call(SYS_epoll_ctl, set->fd, operation, fd, event);
}

/* epoll_set.c: without the lock. */

/* With a reference, or NULL. */
MUST_CHECK struct epoll_set *epoll_set_get(int fd);
extern const struct endpoint_ops epoll_set_ops __attribute__((visibility("hidden")));

/* Without a reference, so it may be stale: but a set's memory stays a set's, and readable. */
static inline struct epoll_set *epoll_set_peek(int fd)
{
	struct endpoint *endpoint = descriptor_peek(fd);

	return endpoint && endpoint->ops == &epoll_set_ops
		       ? container_of(endpoint, struct epoll_set, endpoint)
		       : NULL;
}

/* The program waits on it through us, so its sockets may leave the kernel's set. */
void epoll_set_begin_use(struct epoll_set *set);

/* Lets the next member catch up with its leg. */
void epoll_set_advance_member(struct epoll_set *set);

/* Has our thread publish every polled set that has woken items. Safe under any lock. */
void epoll_publish_soon(void);

/* epoll_members.c: with the lock, but for epoll_each_item(). */

extern struct pool epoll_item_pool;

/* Runs `act` on each of the endpoint's items, under the lock of its set. */
void epoll_each_item(struct endpoint *endpoint, void (*act)(struct epoll_item *item, void *context),
		     void *context);

struct epoll_item *epoll_item_find(const struct epoll_set *set, struct endpoint *endpoint, int fd);
void epoll_item_drop(struct epoll_item *item);
void epoll_item_set_hint(struct epoll_item *item, uint32_t events);
void epoll_item_stop_awaiting_change(struct epoll_item *item);
void epoll_set_note_seen(struct epoll_set *set);

/* Whoever polls the set's descriptor sleeps out of our sight, and needs the sources watched too. */
static inline void epoll_set_review_sleepers(struct epoll_set *set)
{
	sources_set_asleep(&set->host,
			   set->kernel_sleepers || (set->is_polled && set->managed_count));
}

static inline void epoll_item_heat(struct epoll_item *item)
{
	item->idle_passes = 0;
	if (item->managed && !item->disabled && !item->active.list)
		list_append(&item->set->hot, &item->active);
}

/* epoll_kick.c: with or without the lock, but for the last. */

void epoll_set_kick(struct epoll_set *set);
void epoll_set_wake_one(struct epoll_set *set);
void epoll_item_wake(struct epoll_item *item);

/* Leaves the kick on only if somebody needs it. */
void epoll_set_review_kick(struct epoll_set *set);

/* epoll_gather.c: with the lock. */

/* Takes in the `count` events that the kernel has put into the empty batch, acting on cookies. */
void epoll_set_take_events(struct epoll_set *set, struct epoll_batch *batch, int count);

/* Adds the items' events to the batch, and the kernel's as need be, in the order of arrival. */
struct wait;
void epoll_set_gather(struct epoll_set *set, struct epoll_batch *batch, struct wait *wait,
		      bool arm);

/* If something is ready, tells a sleeper and any poller. Otherwise every item ends up armed. */
void epoll_set_publish(struct epoll_set *set);
