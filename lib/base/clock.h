/* Time is in nanoseconds on the monotonic clock. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include "base/sys.h"

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define FOREVER UINT64_MAX

static inline uint64_t clock_from_timespec(struct timespec time)
{
	if ((uint64_t)time.tv_sec >= FOREVER / SECOND)
		return FOREVER;
	return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

static inline struct timespec clock_to_timespec(uint64_t time)
{
	return (struct timespec){(time_t)(time / SECOND), (long)(time % SECOND)};
}

typedef int clock_reader(clockid_t clock, struct timespec *time);

/* The kernel's own, since the program may fake libc's. Relaxed: every thread finds the same. */
extern clock_reader *_Atomic clock_source;

static inline uint64_t clock_read(clockid_t clock)
{
	struct timespec now = {0};

	atomic_load_explicit(&clock_source, memory_order_relaxed)(clock, &now);
	return clock_from_timespec(now);
}

static inline uint64_t clock_now(void)
{
	return clock_read(CLOCK_MONOTONIC);
}

/* The wall clock, on which two hosts roughly agree. */
static inline uint64_t clock_of_day(void)
{
	return clock_read(CLOCK_REALTIME);
}

/* The processor time that this thread has used. A system call. */
static inline uint64_t clock_of_thread(void)
{
	return clock_read(CLOCK_THREAD_CPUTIME_ID);
}

static inline uint64_t clock_add(uint64_t time, uint64_t duration)
{
	return duration >= FOREVER - time ? FOREVER : time + duration;
}

static inline uint64_t clock_after(uint64_t duration)
{
	return duration == FOREVER ? FOREVER : clock_add(clock_now(), duration);
}

static inline uint64_t clock_until(uint64_t deadline)
{
	if (deadline == FOREVER)
		return FOREVER;
	uint64_t now = clock_now();
	return deadline > now ? deadline - now : 0;
}

/*
 * For work that may take one part in `share` of the time: when it may be done again, if it has just
 * ended and began at `began` by clock_of_thread().
 */
static inline uint64_t clock_next_turn(uint64_t began, unsigned share)
{
	return clock_after((clock_of_thread() - began) * share);
}

/* No cancellation point. A signal may cut it short. */
static inline void clock_sleep(uint64_t duration)
{
	const struct timespec pause = clock_to_timespec(duration);

	sys_call(SYS_nanosleep, &pause, NULL);
}

/* A timeout as poll() and epoll_wait() take it. */
static inline uint64_t clock_from_milliseconds(int timeout)
{
	return timeout < 0 ? FOREVER : (uint64_t)timeout * MILLISECOND;
}

/* Rounds up. */
static inline int clock_to_milliseconds(uint64_t timeout)
{
	uint64_t whole = timeout / MILLISECOND + (timeout % MILLISECOND != 0);

	if (timeout == FOREVER)
		return -1;
	return whole < INT_MAX ? (int)whole : INT_MAX;
}
