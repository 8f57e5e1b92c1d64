/*
 * epoll over any mix of our descriptors and the kernel's. The program's descriptor is a real epoll
 * descriptor, and is closed like any other of ours. These three enter their own guard and return
 * what the kernel's calls do, with negative error numbers.
 */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

#include "base/check.h"

MUST_CHECK int epoll_set_create(int flags);
MUST_CHECK int epoll_set_control(int epoll_fd, int operation, int fd, struct epoll_event *event);
MUST_CHECK int epoll_set_wait(int epoll_fd, struct epoll_event *events, int capacity,
			      uint64_t timeout, const sigset_t *mask);

/* A guess, which needs no guard: it may be stale. */
bool epoll_set_has_lanes(int epoll_fd);

/* Whether any set has had a managed member, and so lanes should say when their data came. */
extern _Atomic bool epoll_wants_arrival_times;

/* The rest is for endpoints. Hold none of their locks. */

struct endpoint;

/* Moves its registrations into or out of the kernel's sets, as `managed` now says. */
void epoll_reconcile(struct endpoint *endpoint);

/*
 * A one-shot registration that the kernel has counts as a plain wait for input. This ends that for
 * those that have fired, since a program may never change them. Service thread only, with no lock.
 */
void epoll_find_fired(struct endpoint *endpoint);

/* Another file has been put behind its descriptors, and the kernel's sets know only the old. */
void epoll_follow_new_file(struct endpoint *endpoint);

/* Gives its registrations to `successor`, or drops them if that is NULL. */
void epoll_transfer(struct endpoint *endpoint, struct endpoint *successor);

bool epoll_has_registration(struct endpoint *endpoint, int fd);

/* Whether a forked process may have it too. It needs no guard. */
bool epoll_set_may_be_shared(int epoll_fd);
