/* The host's network namespaces, and where a peer is as seen from one of them. */
#pragma once

#include <sys/types.h>

#include "core/rules/network.h"

#define MOST_RDMA_SUBNETS 32

/* An address of an RDMA device, and the peers that verbs is tried with from there. */
struct rdma_subnet {
	struct address local;
	struct network peers;
};

/* What can only be got from inside a namespace. */
struct inside {
	int requests, closings; /* sock_diag sockets, or -1 */
	int error;		/* why `requests` is -1 */
	uint16_t first_ephemeral_port;
	size_t subnet_count;
	struct rdma_subnet subnets[MOST_RDMA_SUBNETS];
};

struct netns {
	ino_t id;
	pid_t pid; /* its oldest process */
	bool is_ours;
	struct inside inside;
};

struct networks {
	struct netns *list;
	size_t count;
	struct owned_address *addresses; /* sorted */
	size_t address_count;
};

enum place {
	PLACE_HERE,
	PLACE_CONTAINER, /* another network namespace of this host */
	PLACE_RDMA,
	PLACE_ELSEWHERE,
	PLACE_COUNT,
};

/* Ours, which comes first, and those of all visible processes. Each is entered if we may. */
void networks_of_host(struct networks *networks);

/* That of one process, without its addresses or subnets. */
void networks_add_process(struct networks *networks, pid_t pid);

void networks_release(struct networks *networks);

/* A namespace that has the address, or NULL. */
const struct netns *networks_owner(const struct networks *networks, const struct address *address);

enum place networks_place(const struct networks *networks, const struct netns *from,
			  const struct address *local, const struct address *peer);
