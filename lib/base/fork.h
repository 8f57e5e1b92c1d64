/* What happens at fork(), and in which order. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * The lock order at fork: `prepare` runs from the first stage to the last, and `parent` and
 * `child` from the last to the first. The child's copies of our descriptors are closed before any
 * `child` runs.
 *
 * The stages before FORK_STREAMS wait for our thread, which may allocate, so they run before an
 * allocator's own fork handler. The rest take locks that any call may need, so the preload has them
 * run after every other library's.
 */
enum fork_stage {
	FORK_HAND_OVER,
	FORK_DIRECT,
	FORK_SERVICE,
	FORK_STREAMS,
	FORK_MAIN_THREAD,
	FORK_RSOCKETS,
	FORK_DATAGRAMS,
	FORK_PAIRING,
	FORK_PARTNERS,
	FORK_EPOLL,
	FORK_DESCRIPTORS,
	FORK_CAPTURE,
	FORK_STATUS,
	FORK_BUDGET,
	FORK_VERBS,
	FORK_DOORBELL,
	FORK_SOURCES,
	FORK_CM,
	FORK_PROXY_POLL,
	FORK_WAKE_FDS,
	FORK_SERVICE_LISTS,
	FORK_POOLS,
	FORK_STAGE_COUNT,
};

/* Any member may be NULL. */
struct fork_hooks {
	struct lock *lock; /* is held around the other three, and the fork */
	void (*prepare)(void);
	void (*parent)(void);
	void (*child)(void);
};

/* Call it from a constructor. */
void fork_register(enum fork_stage stage, struct fork_hooks hooks);

/* The steps, for a way of forking that does not run pthread_atfork() handlers. */
void fork_prepare(void);
void fork_finish(bool is_child); /* keeps errno */

/*
 * True in the child of vfork(), which has our memory but descriptors of its own, and so must leave
 * our tables alone. A system call.
 */
bool fork_memory_is_borrowed(void);

/* The same with no system call, but right only in a child that was announced or has asked. */
bool fork_memory_was_borrowed(void);
void fork_announce_borrower(void);

/* This process's number, or in such a child its parent's. No system call. */
pid_t fork_memory_owner(void);
