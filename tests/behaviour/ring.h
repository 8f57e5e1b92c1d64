/* The least of an io_uring, set up through syscall(). The kernel does the I/O, unseen by libc. */
#pragma once

#include "errand.h"

void ring_open(void);

extern const struct mover through_ring;
