/* The kernel's device node. Every message passes here, so tests can stand in for the kernel. */
#pragma once

#include <stddef.h>

/* A new descriptor, or an error: -ENODEV without a node, -EPERM for a foreign ABI. */
int cm_node_open(void);

/* 0, or a negative error number. Fetching an event is a cancellation point. */
int cm_node_write(int fd, const void *command, size_t size);
