/*
 * Descriptors that belong to us and not to the program. They sit high, close on exec, are closed
 * in a forked child, and the preload keeps the program's close() away from them.
 *
 * In the private table all descriptors are ours, so own_fd() and own_fd_close() keep no record.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/check.h"
#include "base/private_table.h"

/*
 * True in the preload, where the program knows nothing of RDMA: there the connection manager's and
 * libibverbs' descriptors are ours too.
 */
extern bool own_fd_claims_devices;

/* Moves `fd` high and returns its new number. A negative error number passes through. */
MUST_CHECK int own_fd(int fd);

/* The same for one that we can do without: closes it and gives -EMFILE if numbers are scarce. */
MUST_CHECK int own_fd_if_spare(int fd);

/* A duplicate of the program's `fd`, or a negative error number. */
MUST_CHECK int own_fd_duplicate(int fd);
/* The same, but only if that leaves plenty free under this descriptor limit. */
MUST_CHECK int own_fd_duplicate_if_spare(int fd, size_t limit);

void own_fd_close(int fd);

/* Call just before a library closes the descriptor itself. */
void own_fd_disown(int fd);

/* The kernel's default for fs.nr_open. */
#define OWN_FD_LIMIT (1 << 20)
#define OWN_FD_WORD_BITS 64

/*
 * A bit for each number below `own_fd_end`, mapped at first need: loading the end acquires the
 * map. A bit publishes nothing but itself.
 */
extern _Atomic uint64_t *_Atomic own_fd_bits;
extern _Atomic unsigned own_fd_end;

static inline bool own_fd_is(int fd)
{
	unsigned number = (unsigned)fd;

	return number < own_fd_end &&
	       own_fd_bits[number / OWN_FD_WORD_BITS] >> number % OWN_FD_WORD_BITS & 1 &&
	       thread_role != THREAD_PRIVATE;
}

/* The lowest descriptor of ours that is at least `fd`, or -1. */
int own_fd_next(int fd);

void own_fd_close_all(void);
