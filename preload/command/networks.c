#include "command/networks.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/text.h"
#include "command/devices.h"

#define USUAL_EPHEMERAL_PORT 32768

static void find_rdma_subnets(struct netns *netns)
{
	struct ifaddrs *all = NULL;

	getifaddrs(&all);
	for (const struct ifaddrs *each = all; each && netns->subnet_count < MOST_RDMA_SUBNETS;
	     each = each->ifa_next) {
		struct address *local = &netns->subnets[netns->subnet_count].local;
		struct address *mask = &netns->subnets[netns->subnet_count].mask;
		struct rdma_cm_id *id;

		if (address_from_socket(local, each->ifa_addr, sizeof(union socket_address)) &&
		    address_from_socket(mask, each->ifa_netmask, sizeof(union socket_address)) &&
		    !address_is_loopback(local) && (id = bind_to_device(*local))) {
			rdma_destroy_id(id);
			netns->subnet_count++;
		}
	}
	freeifaddrs(all);
}

static int join(pid_t pid, const char *name)
{
	CLOSED int fd = open(process_path(pid, name), O_RDONLY | O_CLOEXEC);

	return fd < 0 || setns(fd, 0) ? -errno : 0;
}

static void look_inside(struct netns *netns, bool wants_subnets)
{
	netns->error = netns->is_ours ? 0 : join(netns->pid, "ns/net");
	/* A user may enter a rootless container of their own, by way of its user namespace. */
	if (netns->error == -EPERM && !join(netns->pid, "ns/user"))
		netns->error = join(netns->pid, "ns/net");
	if (netns->error)
		return;
	netns->requests = diag_open();
	netns->closings = diag_open();
	netns->error = MIN(netns->requests, 0);
	netns->first_ephemeral_port = (uint16_t)text_file_number(
		"/proc/sys/net/ipv4/ip_local_port_range", USUAL_EPHEMERAL_PORT);
	if (wants_subnets)
		find_rdma_subnets(netns);
}

/* There is no way back from a user namespace, so a child that shares our descriptors goes in. */
static void send_child_inside(struct netns *netns, bool wants_subnets)
{
	struct netns *shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE,
				    MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	memcpy(allocated(shared == MAP_FAILED ? NULL : shared), netns, sizeof(*netns));
	pid_t child = (pid_t)sys_call(SYS_clone, CLONE_FILES);
	if (!child) {
		look_inside(shared, wants_subnets);
		sys_call(SYS_exit, 0);
	}
	if (child < 0)
		shared->error = child;
	else
		waitpid(child, NULL, __WALL);
	*netns = *shared;
	munmap(shared, sizeof(*shared));
}

void networks_add(struct networks *networks, pid_t pid, bool wants_subnets)
{
	struct netns netns = {process_netns(pid), pid, .requests = -1, .closings = -1};

	entries_each(each, *networks)
		if (each->id == netns.id)
			return;
	if (!netns.id)
		return;
	netns.is_ours = netns.id == process_netns(getpid());
	(netns.is_ours ? look_inside : send_child_inside)(&netns, wants_subnets);
	APPEND(*networks, netns);
}

/* fib_trie names an address, and on the next lines its routes. if_inet6 starts each with one. */
static void read_hosts(host_list *hosts, FILE *file)
{
	char text[INET_ADDRSTRLEN];
	struct in6_addr host = {0};
	uint32_t *words = host.s6_addr32;

	for (const char *line; (line = next_record(file, '\n'));) {
		if (sscanf(line, " |-- %15s", text) == 1) {
			words[2] = htonl(0xffff);
			inet_pton(AF_INET, text, &words[3]);
		} else if (strstr(line, "/32 host LOCAL")) {
			APPEND(*hosts, host);
			/* NOLINTNEXTLINE(cert-err34-c): the kernel wrote it */
		} else if (sscanf(line, "%8x%8x%8x%8x", words, words + 1, words + 2, words + 3) ==
			   4) {
			for (size_t i = 0; i < ARRAY_SIZE(host.s6_addr32); i++)
				words[i] = htonl(words[i]);
			APPEND(*hosts, host);
		}
	}
}

host_list process_hosts(pid_t pid)
{
	host_list hosts = {0};

	read_hosts(&hosts, process_file(pid, "net/fib_trie"));
	read_hosts(&hosts, process_file(pid, "net/if_inet6"));
	return hosts;
}

/* A key without a namespace equals any. */
static int compare_owned(const void *first, const void *second)
{
	const struct owned_host *a = first, *b = second;
	int by_netns = a->netns && b->netns ? ORDER(a->netns, b->netns) : 0;

	return memcmp(&a->host, &b->host, sizeof(a->host)) ?: by_netns;
}

struct networks networks_of_host(void)
{
	process_list all = list_processes();
	struct networks networks = {0};
	bool has_devices = host_has_devices();

	networks_add(&networks, getpid(), has_devices);
	entries_each(each, all)
		networks_add(&networks, each->pid, has_devices);
	entries_each(netns, networks) {
		host_list hosts = process_hosts(netns->pid);

		entries_each(host, hosts)
			APPEND(networks.hosts, ((struct owned_host){*host, netns}));
	}
	SORT(networks.hosts, compare_owned);
	return networks;
}

const struct netns *networks_owner(const struct networks *networks, const struct address *address)
{
	const struct owned_host key = {address->host, NULL};
	const struct owned_host *owned = SEARCH(&key, networks->hosts, compare_owned);

	return owned ? owned->netns : NULL;
}

static bool share_subnet(const struct address *a, const struct address *b,
			 const struct address *mask)
{
	for (size_t i = 0; i < ARRAY_SIZE(mask->host.s6_addr32); i++)
		if ((a->host.s6_addr32[i] ^ b->host.s6_addr32[i]) & mask->host.s6_addr32[i])
			return false;
	return true;
}

enum place networks_place(const struct networks *networks, const struct netns *from,
			  const struct tcp_socket *socket)
{
	const struct address *local = &socket->local, *peer = &socket->peer;
	const struct owned_host own = {peer->host, from};

	if (address_is_loopback(peer) || address_same_host(local, peer) ||
	    SEARCH(&own, networks->hosts, compare_owned))
		return PLACE_HERE;
	if (networks_owner(networks, peer))
		return PLACE_CONTAINER;
	for (size_t i = 0; i < from->subnet_count; i++)
		if (address_same_host(&from->subnets[i].local, local) &&
		    share_subnet(local, peer, &from->subnets[i].mask))
			return PLACE_RDMA;
	return PLACE_ELSEWHERE;
}
