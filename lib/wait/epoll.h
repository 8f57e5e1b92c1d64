/*
 * epoll over any mix of our descriptors and the kernel's. The program's descriptor is a real epoll
 * descriptor, and is closed like any other of ours. These three enter their own guard and return
 * what the kernel's calls do, with negative error numbers.
 */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

struct epoll_set;

int epoll_set_create(int flags);
int epoll_set_control(int epoll_fd, int operation, int fd, struct epoll_event *event);
int epoll_set_wait(int epoll_fd, struct epoll_event *events, int capacity, uint64_t timeout,
		   const sigset_t *mask);

/*
 * Lets the caller wait in the kernel itself, outside any guard, while the set has no managed
 * member. begin returns false if that is not so. end removes our own events from the `count` that
 * the kernel gave and returns the rest; if that leaves none of some, the wait goes on in
 * epoll_set_wait().
 */
struct epoll_blind_wait {
	struct epoll_set *set;
	uint64_t edits;
};

bool epoll_set_begin_blind_wait(struct epoll_blind_wait *wait, int epoll_fd);
int epoll_set_end_blind_wait(const struct epoll_blind_wait *wait, struct epoll_event *events,
			     int capacity, int count);

/* A guess, which needs no guard: it may be stale. */
bool epoll_set_has_lanes(int epoll_fd);

/* The rest is for endpoints. Hold none of their locks. */

struct endpoint;

/* Moves its registrations into or out of the kernel's sets, as `managed` now says. */
void epoll_reconcile(struct endpoint *endpoint);

/* Gives its registrations to `heir`, or drops them if that is NULL. */
void epoll_transfer(struct endpoint *endpoint, struct endpoint *heir);

bool epoll_has_registration(struct endpoint *endpoint, int fd);
