#pragma once

#include <linux/aio_abi.h>

/* Keeps on TCP the sockets that the arguments of io_submit() name. */
void pin_submitted_descriptors(long count, struct iocb *const requests[]);
