/*
 * The inside of an epoll set.
 *
 * Every registration of one of our sockets is an item. While the socket is not managed, the kernel
 * has the registration too, and reports it as it would without us. Once it is managed, the kernel's
 * is withdrawn and the item is either hot (looked at in every pass, so its peer rings nobody) or
 * cold (armed, and not looked at until it is woken). So a pass costs what is active, not what is
 * registered.
 *
 * Two events of our own appear in the kernel's set, told by their cookies and never passed on: a
 * hint that a managed socket's own descriptor has moved, and the kick, which makes the set readable
 * for those who wait on it in the kernel.
 */
#pragma once

#include <sys/epoll.h>

#include "wait/endpoint.h"

/* Neither a descriptor nor an address, which is what programs keep in epoll_data. */
#define COOKIE_TAG UINT64_C(0x8d5a6c3700000000)
#define COOKIE_FD_MASK UINT64_C(0xffffffff)
#define COOKIE_KICK (COOKIE_TAG | COOKIE_FD_MASK)

struct epoll_set {
	struct endpoint endpoint; /* never managed; its listeners are the set's sleepers */
	struct link in_process;

	/* Guards the fields down to woken_lock, and the items but for `armed` and `woken`. */
	struct lock lock;
	int fd; /* one of the program's descriptors for it; -1 when all are closed */
	struct list items, hot;
	_Atomic unsigned managed_count; /* also read without the lock, against blind_waits */
	_Atomic bool inherited;		/* a fork has happened since the members were last used */
	/* Counts `idle_edit`s, and how many of them the program has had the kernel's events for. */
	_Atomic uint64_t edits, harvested_edits;
	unsigned sleepers;
	bool counted_as_sleeper;
	bool kernel_goes_first; /* alternates, so that neither side starves the other */

	/* Guards the rest. Taken under an item's listeners_lock. */
	struct lock woken_lock;
	struct list woken;
	_Atomic bool any_woken;	    /* lets a pass skip the lock */
	_Atomic bool exposed;	    /* somebody polls the descriptor itself */
	_Atomic uint64_t kicked_at; /* 0 while the kick is off */
	int kick_fd;
};

struct epoll_item {
	uint64_t kept_by_pool;
	struct epoll_set *set;
	struct endpoint *endpoint; /* the item holds a reference */
	int fd;
	struct epoll_event event;
	struct link in_set, in_endpoint, hot, woken;
	struct listener listener;
	_Atomic bool armed; /* a notification has to wake it */

	bool managed;
	bool blind;    /* a one-shot registration that the kernel keeps until it is next changed */
	bool disabled; /* one-shot, and reported */
	bool unseen;   /* just added or changed, so even an old state is an edge */
	uint32_t hint_events;
	uint64_t idle_edit; /* the edit's number, if the kernel got it from an idle endpoint */
	uint64_t input_edge, output_edge;
	uint64_t active_at;
	unsigned idle_passes;
};

/* With a reference, or NULL. */
struct epoll_set *epoll_set_get(int fd);

/* These need the set's lock. */
struct epoll_item *epoll_item_find(struct epoll_set *set, struct endpoint *endpoint, int fd);
void epoll_item_heat(struct epoll_item *item);
void epoll_item_set_hint(struct epoll_item *item, uint32_t events);

/* Turns the kick off unless somebody still needs it. */
void epoll_set_review_kick(struct epoll_set *set);

/* Arms whatever is not ready, and kicks if something is. Takes the lock. */
void epoll_set_publish(struct epoll_set *set);
void epoll_set_kick(struct epoll_set *set);

/* Tells each member, after a fork, that this process uses it. Call it without the lock. */
void epoll_set_use_members(struct epoll_set *set);
