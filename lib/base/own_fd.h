/*
 * Descriptors that belong to us and not to the program. They sit high, close on exec, are closed
 * in a forked child, and the preload keeps the program's close() away from them.
 */
#pragma once

#include <stdbool.h>

/*
 * True in the preload, where the program knows nothing of RDMA: there the connection manager's and
 * libibverbs' descriptors are ours too.
 */
extern bool own_fd_claims_devices;

/* Moves `fd` high and returns its new number. A negative error number passes through. */
int own_fd(int fd);

/* A duplicate of the program's `fd`, or a negative error number. */
int own_fd_duplicate(int fd);

void own_fd_close(int fd);

/* Call just before a library closes the descriptor itself. */
void own_fd_disown(int fd);

bool own_fd_is(int fd);

/* The lowest descriptor of ours that is at least `fd`, or -1. */
int own_fd_next(int fd);

void own_fd_close_all(void);
