/* What the behaviour tests share. Every expectation in them is also checked against the kernel. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/pair.h"
#include "support/suite.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
/* For what has to happen, and for what must not. */
#define PATIENCE_MS 10000
#define MOMENT_MS 20

/* It has a thread of its own, and lets no child of a threaded process start one. */
#ifdef __SANITIZE_THREAD__
#define HAS_THREAD_SANITIZER true
#else
#define HAS_THREAD_SANITIZER false
#endif

/* Check's own assertions write to a file each time, which changes errno and takes a descriptor. */
#define expect(call, value) check_result(__FILE__, __LINE__, #call, (long)(call), (long)(value), 0)
#define expect_error(call, error) check_result(__FILE__, __LINE__, #call, (long)(call), -1, error)
#define expect_true(condition) expect(!!(condition), true)
void check_result(const char *file, int line, const char *call, long result, long value, int error);

/* The connection that the cases below start with, on a lane. */
extern struct pair pair;
#define CLIENT pair.client.fd
#define SERVER pair.server.fd

enum start {
	WITH_NOTHING,
	WITH_A_LANE,
	STAYING_ON_A_LANE, /* and the kernel must have carried nothing more by the end */
};

TCase *add_case(Suite *suite, const char *name, enum start start, const TTest *const tests[]);
#define ADD_CASE(suite, name, start, ...)                                                          \
	add_case(suite, name, start, (const TTest *const[]){__VA_ARGS__, NULL})

/* A case that runs `test` for each row. With $TEST_SAMPLE, only for one row in `stride`. */
TCase *add_table(Suite *suite, const char *name, const TTest *test, int rows, int stride);

/*
 * Proofs by the kernel's counters, where lanes are expected. On a busy machine a reader can be late
 * enough to send bytes to TCP. So a test that misses the lane goes on, and is then run again: it
 * must pass all its other checks in every attempt, and these in one.
 */
#define expect_lane(was_on_lane) check_lane(__FILE__, __LINE__, was_on_lane)
void check_lane(const char *file, int line, bool was_on_lane);

/* The socket's leg has carried nothing since it had carried `before`. A FIN counts as one. */
#define expect_lane_carried_all(fd, before) expect_lane(leg_bytes(fd) - (before) <= 1)

void put(int fd, const char *text);
void get(int fd, const char *text);

/* Both write the stream without blocking, and return how much. fill() goes on while room comes. */
size_t send_until_refused(struct end *end);
size_t fill(struct end *end);

/* Reads the stream to its end. Returns 0 for end of file, or the error that ended it. */
int drain(struct end *end);

/* Of POLLIN, POLLOUT, POLLRDHUP, POLLPRI and those that are always reported. */
int events_now(int fd);
void await_events(int fd, int events);
void await_unread(int fd, size_t size);

void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);
void set_timeout(int fd, int name, int milliseconds);
void set_nonblocking(int fd, bool on);

int64_t now_ms(void);

/* A thread that runs `body`. task_start_blocked() returns once it sleeps. */
struct task {
	pthread_t thread;
	_Atomic pid_t id;
	void (*body)(void);
};

void task_start(struct task *task, void (*body)(void));
void task_start_blocked(struct task *task, void (*body)(void));
void task_join(struct task *task);

/* Waits until the thread or process has this state in /proc, twice in a row. */
void await_state(pid_t id, char state);

/* The bytes that this process has mapped. */
size_t address_space(void);

/* Our own descriptors are the high ones. Returns the first from `fd` on, or -1. */
int next_high_descriptor(int fd);

/* A program that is built beside this one. The text is static. */
char *sibling_path(const char *name);
