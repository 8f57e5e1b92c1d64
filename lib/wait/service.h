/*
 * Our service thread. It runs jobs, one at a time, with all signals blocked. It starts at the first
 * hold and goes, with its descriptors, a little after the last. A forked child starts without it:
 * no hold, job or watch is inherited.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/list.h"

/* Zero it and set `run`. Its owner keeps a hold while it is posted, timed or watching. */
struct job {
	void (*run)(struct job *job);
	struct link queued, timed;
	uint64_t due;
	/* It runs in the private table (private_table.h). Change it only while it is not posted. */
	bool is_private;
};

/* 0, or a negative error number if the thread cannot start. */
int service_hold(void);
/* The same, for jobs that need the private table (private_table.h). It lasts as the thread does. */
int service_hold_with_table(void);
void service_release(void);

/* Whether a running thread stays on without a hold. service_stop() ends it all the same. */
void service_set_staying(bool stays);

/* Runs the job soon; posting a waiting job again changes nothing. Safe under any lock. */
void service_post(struct job *job);

/* The same, within some milliseconds. A stream of these costs the thread few wake-ups. */
void service_post_unhurried(struct job *job);

/* Runs the job at `due`, which replaces its earlier time; FOREVER clears it. Safe likewise. */
void service_post_at(struct job *job, uint64_t due);

/* Runs the job when `fd` has the epoll `events`. A second call changes them, unless exclusive. */
int service_watch(int fd, uint32_t events, struct job *job);
/* The same, and quicker if `fd` is not watched yet. */
int service_watch_new(int fd, uint32_t events, struct job *job);

/*
 * False if `fd` is not the watched file any more. While that file is open, its job may still run.
 */
bool service_unwatch(int fd);

/* Service thread only. After this and service_unwatch(), the job may be freed. */
void service_cancel(struct job *job);

/* Runs `function` on the thread and returns its result. Call it with no lock held. */
int service_call(int (*function)(void *argument), void *argument);

bool service_is_current(void);

/* Whether nothing has a hold, once the posted jobs have run. Call it with no lock held. */
bool service_is_idle(void);

/* True also while the thread starts or ends. */
bool service_may_exist(void);

/* A descriptor that is always writable, while the thread runs; else -1. */
int service_writable_fd(void);

/* Runs `cleanup` once, on the thread, just before it goes: for what is kept between holds. */
void service_on_stop(struct job *cleanup);

/* Waits until the thread has gone, which needs every hold released. False at the deadline. */
bool service_stop(uint64_t deadline);

/*
 * Before the program's dup2(): puts `fd` at `target` if that number is free. A job that opens a
 * device has the lowest number for a moment, and would go on to close what dup2() put there.
 */
void service_reserve_number(int fd, int target);
