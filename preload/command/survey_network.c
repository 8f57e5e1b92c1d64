#include "command/survey_network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/netlink.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"
#include "command/command.h"
#include "command/doctor.h"
#include "command/process_list.h"

#define CHILD_STACK_BYTES ((size_t)1 << 20)
#define USUAL_EPHEMERAL_PORT 32768
#define MAPPED_PREFIX 96

struct owned_address {
	struct in6_addr host;
	size_t netns;
};

struct visit {
	const struct netns *netns;
	bool wants_subnets;
	struct inside found;
};

static bool has_rdma_device(const struct address *address)
{
	struct rdma_cm_id *id = NULL;
	union socket_address name;

	address_to_socket(address, &name);
	bool has = !rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) &&
		   !rdma_bind_addr(id, &name.any) && id->verbs;
	if (id)
		rdma_destroy_id(id);
	return has;
}

static struct network subnet_of(const struct address *local, const struct address *mask)
{
	bool is_v4 = address_is_v4(local);
	struct network subnet = {local->host, is_v4 ? MAPPED_PREFIX : 0,
				 is_v4 ? NETWORK_V4 : NETWORK_V6};

	for (size_t word = is_v4 ? 3 : 0; word < ARRAY_SIZE(mask->host.s6_addr32); word++) {
		subnet.prefix += __builtin_popcount(mask->host.s6_addr32[word]);
		subnet.host.s6_addr32[word] &= mask->host.s6_addr32[word];
	}
	return subnet;
}

static void find_rdma_subnets(struct inside *inside)
{
	struct address local, mask;
	struct ifaddrs *all;

	if (getifaddrs(&all))
		return;
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (inside->subnet_count < MOST_RDMA_SUBNETS && entry->ifa_addr &&
		    entry->ifa_netmask &&
		    address_from_socket(&local, entry->ifa_addr, sizeof(union socket_address)) &&
		    address_from_socket(&mask, entry->ifa_netmask, sizeof(union socket_address)) &&
		    !address_is_loopback(&local) && has_rdma_device(&local))
			inside->subnets[inside->subnet_count++] =
				(struct rdma_subnet){local, subnet_of(&local, &mask)};
	freeifaddrs(all);
}

static int join(pid_t pid, const char *kind)
{
	int fd = open(process_path(pid, "ns/%s", kind), O_RDONLY | O_CLOEXEC);
	int error = fd < 0 || setns(fd, 0) ? errno : 0;

	if (fd >= 0)
		close(fd);
	return error;
}

static int open_sock_diag(void)
{
	return socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
}

static int look_inside(void *context)
{
	struct visit *visit = context;
	struct inside *found = &visit->found;
	pid_t pid = visit->netns->pid;

	found->error = visit->netns->is_ours ? 0 : join(pid, "net");
	/* A user may enter a rootless container of their own, by way of its user namespace. */
	if (found->error == EPERM && !join(pid, "user"))
		found->error = join(pid, "net");
	if (found->error)
		return 0;
	found->requests = open_sock_diag();
	found->error = found->requests < 0 ? errno : 0;
	found->closings = open_sock_diag();
	found->first_ephemeral_port = (uint16_t)text_file_number(
		"/proc/sys/net/ipv4/ip_local_port_range", USUAL_EPHEMERAL_PORT);
	if (visit->wants_subnets)
		find_rdma_subnets(found);
	return 0;
}

/* There is no way back from a user namespace, so a child that shares our descriptors goes in. */
static struct inside enter(const struct netns *netns, bool wants_subnets)
{
	struct visit *visit = mmap(NULL, sizeof(*visit), PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	allocated(visit == MAP_FAILED ? NULL : visit);
	*visit = (struct visit){netns, wants_subnets, {.requests = -1, .closings = -1}};
	if (netns->is_ours) {
		look_inside(visit);
	} else {
		FREED char *stack = allocated(malloc(CHILD_STACK_BYTES));
		pid_t child = clone(look_inside, stack + CHILD_STACK_BYTES, CLONE_FILES, visit);

		if (child < 0 || waitpid(child, NULL, __WALL) < 0)
			visit->found.error = errno;
	}
	struct inside found = visit->found;
	munmap(visit, sizeof(*visit));
	return found;
}

/* Each namespace has its own files under /proc/PID/net, which unlike ns/net anybody may look at. */
static ino_t netns_of(pid_t pid)
{
	struct stat file;

	return stat(process_path(pid, "net/dev"), &file) ? 0 : file.st_ino;
}

static bool add_netns(struct networks *networks, pid_t pid, bool wants_subnets)
{
	struct netns netns = {.id = netns_of(pid), .pid = pid};

	for (size_t i = 0; i < networks->count; i++)
		if (networks->list[i].id == netns.id)
			return false;
	if (!netns.id)
		return false;
	netns.is_ours = netns.id == netns_of(getpid());
	netns.inside = enter(&netns, wants_subnets);
	APPEND(networks->list, networks->count, netns);
	return true;
}

void networks_add_process(struct networks *networks, pid_t pid)
{
	add_netns(networks, pid, false);
}

/* fib_trie names an address, and on the next lines its routes. if_inet6 starts each with one. */
static void read_addresses(struct networks *networks, size_t netns, const char *name)
{
	FILE *file = process_file(networks->list[netns].pid, name);
	struct owned_address owned = {.netns = netns};
	uint32_t *words = owned.host.s6_addr32;
	char line[LINE_MAX], text[INET_ADDRSTRLEN];

	while (file && fgets(line, sizeof(line), file)) {
		if (sscanf(line, " |-- %15s", text) == 1) {
			words[2] = htonl(0xffff);
			inet_pton(AF_INET, text, &words[3]);
		} else if (strstr(line, "/32 host LOCAL")) {
			APPEND(networks->addresses, networks->address_count, owned);
			/* NOLINTNEXTLINE(cert-err34-c): the kernel wrote it */
		} else if (sscanf(line, "%8x%8x%8x%8x", words, words + 1, words + 2, words + 3) ==
			   4) {
			for (size_t i = 0; i < ARRAY_SIZE(owned.host.s6_addr32); i++)
				words[i] = htonl(words[i]);
			APPEND(networks->addresses, networks->address_count, owned);
		}
	}
	if (file)
		fclose(file);
}

static int compare_hosts(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct in6_addr));
}

static int compare_owned(const void *first, const void *second)
{
	const struct owned_address *a = first, *b = second;

	return compare_hosts(a, b) ?: ORDER(a->netns, b->netns);
}

void networks_of_host(struct networks *networks)
{
	struct process_list all = process_list_read();
	bool has_devices = any_file_matches("/sys/class/infiniband/*");

	for (size_t i = 0; i <= all.count; i++)
		if (add_netns(networks, i ? all.items[i - 1].pid : getpid(), has_devices)) {
			read_addresses(networks, networks->count - 1, "net/fib_trie");
			read_addresses(networks, networks->count - 1, "net/if_inet6");
		}
	free(all.items);
	SORT(networks->addresses, networks->address_count, compare_owned);
}

void networks_release(struct networks *networks)
{
	for (size_t i = 0; i < networks->count; i++) {
		const struct inside *inside = &networks->list[i].inside;

		if (inside->requests >= 0)
			close(inside->requests);
		if (inside->closings >= 0)
			close(inside->closings);
	}
	free(networks->list);
	free(networks->addresses);
}

const struct netns *networks_owner(const struct networks *networks, const struct address *address)
{
	const struct owned_address key = {.host = address->host};
	const struct owned_address *owned =
		SEARCH(&key, networks->addresses, networks->address_count, compare_hosts);

	return owned ? &networks->list[owned->netns] : NULL;
}

enum place networks_place(const struct networks *networks, const struct netns *from,
			  const struct address *local, const struct address *peer)
{
	const struct owned_address own = {peer->host, (size_t)(from - networks->list)};

	if (address_is_loopback(peer) || address_same_host(local, peer) ||
	    SEARCH(&own, networks->addresses, networks->address_count, compare_owned))
		return PLACE_HERE;
	if (networks_owner(networks, peer))
		return PLACE_CONTAINER;
	for (size_t i = 0; i < from->inside.subnet_count; i++)
		if (address_same_host(&from->inside.subnets[i].local, local) &&
		    network_has(&from->inside.subnets[i].peers, peer))
			return PLACE_RDMA;
	return PLACE_ELSEWHERE;
}
