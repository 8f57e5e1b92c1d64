/* Building the results of lookups. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>

/* These replace an address with a copy, or with nothing if `size` is 0. False without memory. */
bool cm_addrinfo_set_source(struct rdma_addrinfo *info, const void *address, socklen_t size);
bool cm_addrinfo_set_destination(struct rdma_addrinfo *info, const void *address, socklen_t size);

/* Asks the subnet administrator through each active port in turn. 0 or a negative error number. */
int cm_lookup_service(const char *node, const char *service, const struct rdma_addrinfo *hints,
		      struct rdma_addrinfo **found);
