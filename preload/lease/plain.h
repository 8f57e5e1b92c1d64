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

/* Plain calls may do this at once, and whichever stores last must leave the newest count. */
static inline void plain_show(_Atomic uint64_t *shown, const _Atomic uint64_t *all,
			      const _Atomic uint64_t *others)
{
	uint64_t count;

	do
		*shown = count = *all - *others;
	while (count != *all - *others);
}

/* Shows in the status table what the program has moved on the leg. Needs no lock. */
static inline void plain_show_sent(struct record *record, const struct leg *leg)
{
	plain_show(&record->tcp_sent, &leg->sent, &leg->others_sent);
}

static inline void plain_show_received(struct record *record, const struct leg *leg)
{
	plain_show(&record->tcp_received, &leg->received, &leg->others_received);
}
