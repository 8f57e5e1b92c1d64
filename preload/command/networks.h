/* The host's network namespaces, and where a peer is as seen from one of them. */
#pragma once

#include "command/proc.h"
#include "command/sock_diag.h"

#define MOST_RDMA_SUBNETS 32

struct netns {
	ino_t id;
	pid_t pid; /* its oldest process */
	bool is_ours;
	int requests, closings; /* sock_diag sockets; negative if there are none */
	int error;		/* why its sockets cannot be listed; negative */
	uint16_t first_ephemeral_port;
	/* The addresses of RDMA devices, from which verbs is tried with their subnets. */
	struct {
		struct address local, mask;
	} subnets[MOST_RDMA_SUBNETS];
	size_t subnet_count;
	tcp_sockets baseline; /* its connections as a watch began, sorted by cookie */
};

struct owned_host {
	struct in6_addr host;
	const struct netns *netns;
};

struct networks {
	struct netns *items;
	size_t count;
	ARRAY_OF(struct owned_host) hosts; /* sorted */
};

enum place {
	PLACE_HERE,
	PLACE_CONTAINER, /* another network namespace of this host */
	PLACE_RDMA,
	PLACE_ELSEWHERE,
	PLACE_COUNT,
};

/* The addresses of a process's network namespace. */
typedef ARRAY_OF(struct in6_addr) host_list;
host_list process_hosts(pid_t pid);

/* Ours, which comes first, and those of all visible processes. Each is entered if we may. */
struct networks networks_of_host(void);

/* Adds that of one process, without its addresses. */
void networks_add(struct networks *networks, pid_t pid, bool wants_subnets);

/* A namespace that has the address, or NULL. */
const struct netns *networks_owner(const struct networks *networks, const struct address *address);

enum place networks_place(const struct networks *networks, const struct netns *from,
			  const struct tcp_socket *socket);
