/*
 * The program's calls on the leg alone: within a lease, or after one while the connection still has
 * an error of ours to report, or is closed for an exit. Hold both of the connection's locks.
 */
#pragma once

#include "lease/lease.h"

ssize_t plain_send(const struct lease_terms *terms, struct io *io, int flags);
ssize_t plain_recv(const struct lease_terms *terms, struct io *io, int flags);
void plain_poll(const struct lease_terms *terms, uint32_t wanted, struct readiness *ready);

/* At most `limit` bytes, which are known to be there. */
ssize_t plain_recv_some(const struct lease_terms *terms, struct io *io, size_t limit, int flags);
