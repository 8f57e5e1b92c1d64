/* Losing TCP packets, with nftables, where that disturbs nobody else. Needs no Check. */
#pragma once

#include <stdbool.h>

/* Moves this process, which must have one thread, to a network with only a loopback. */
bool network_enter_own(void);

/*
 * An RDMA device stays in the first network namespace. True in the lab with two hosts, where the
 * firewall of that namespace is the tests' own.
 */
bool network_is_the_labs(void);

/* The rest are only for those two places. Each returns false if nft has failed. */

/* Drops the TCP packets from and to the port: all, or with `most` above 0 only the next so many. */
bool firewall_drop(unsigned port, unsigned most);
bool firewall_lift(void);
