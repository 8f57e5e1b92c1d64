#include "peer/verbs_paths.h"

#include <ifaddrs.h>
#include <net/if.h>

#include "base/clock.h"
#include "rsocket/common/name.h"

#define SURVEY_INTERVAL (5 * SECOND)

struct subnet {
	struct address address, mask;
};

static bool read_subnet(struct subnet *subnet, const struct ifaddrs *entry)
{
	return entry->ifa_addr && entry->ifa_netmask &&
	       address_from_socket(&subnet->address, entry->ifa_addr,
				   sizeof(union socket_address)) &&
	       address_from_socket(&subnet->mask, entry->ifa_netmask, sizeof(union socket_address));
}

static bool covers(const struct subnet *subnet, const struct address *other)
{
	for (size_t i = 0; i < sizeof(other->host.s6_addr); i++)
		if ((subnet->address.host.s6_addr[i] ^ other->host.s6_addr[i]) &
		    subnet->mask.host.s6_addr[i])
			return false;
	return true;
}

enum reason verbs_check_subnet(const struct pairing *pairing)
{
	enum reason reason = REASON_OFF_SUBNET;
	struct subnet subnet;
	struct ifaddrs *all;

	if (pairing->route->names_peers || address_same_host(&pairing->local, &pairing->peer))
		return REASON_NONE;
	if (getifaddrs(&all))
		return pairing_reason_for(cm_last_error());
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (read_subnet(&subnet, entry) &&
		    address_same_host(&subnet.address, &pairing->local) &&
		    covers(&subnet, &pairing->peer))
			reason = REASON_NONE;
	freeifaddrs(all);
	return reason;
}

/* A link-local address means nothing without its interface, which a peer cannot name. */
static bool is_other_port(struct subnet *subnet, const struct ifaddrs *entry,
			  const struct address *local)
{
	return read_subnet(subnet, entry) && entry->ifa_flags & IFF_UP &&
	       !(entry->ifa_flags & IFF_LOOPBACK) && !subnet->address.scope &&
	       address_is_v4(&subnet->address) == address_is_v4(local) &&
	       !address_same_host(&subnet->address, local);
}

static bool has_device(const struct address *address)
{
	union socket_address name;
	struct verbs_id id = {0};

	address_to_socket(address, &name);
	bool found = !verbs_id_open(&id, RDMA_PS_TCP, NULL) && !rdma_bind_addr(id.cm, &name.any) &&
		     id.cm->verbs;
	verbs_id_close(&id);
	return found;
}

void verbs_other_addresses(const struct pairing *pairing, struct addresses *others)
{
	static struct survey {
		struct addresses found;
		uint64_t next;
	} surveys[2];
	struct survey *survey = &surveys[address_is_v4(&pairing->local)];
	struct subnet subnet;
	struct ifaddrs *all;

	if (!clock_until(survey->next) && !getifaddrs(&all)) {
		survey->next = clock_after(SURVEY_INTERVAL);
		for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
			if (is_other_port(&subnet, entry, &pairing->local) &&
			    has_device(&subnet.address))
				addresses_add(&survey->found, &subnet.address.host);
		freeifaddrs(all);
	}
	*others = (struct addresses){0};
	for (size_t i = ADDRESS_COUNT; i--;)
		if (!IN6_ARE_ADDR_EQUAL(&survey->found.hosts[i], &pairing->local.host))
			addresses_add(others, &survey->found.hosts[i]);
}

struct path_list {
	struct verbs_path *paths;
	size_t count;
};

static void add_path(struct path_list *list, struct address from, const struct address *to)
{
	from.port = 0;
	for (size_t i = 0; i < list->count; i++)
		if (address_same_host(&list->paths[i].from, &from) &&
		    address_same_host(&list->paths[i].to, to))
			return;
	if (list->count < PATH_LIMIT)
		list->paths[list->count++] = (struct verbs_path){from, *to};
}

/* From each address on its subnet, or else by the routing table if the rule allows that. */
static void add_paths_to(struct path_list *list, const struct pairing *pairing,
			 const struct ifaddrs *all, const struct address *to)
{
	bool is_near = false;
	struct subnet subnet;

	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		if (!read_subnet(&subnet, entry) || subnet.address.scope || !covers(&subnet, to) ||
		    !(entry->ifa_flags & IFF_RUNNING))
			continue;
		is_near = true;
		add_path(list, subnet.address, to);
	}
	if (!is_near && pairing->route->names_peers && !address_of_source(to, &subnet.address))
		add_path(list, subnet.address, to);
}

size_t verbs_paths(const struct pairing *pairing, const struct verbs_host *host,
		   struct verbs_path paths[PATH_LIMIT])
{
	struct path_list list = {paths, 0};
	struct ifaddrs *all;

	add_path(&list, pairing->local, &pairing->peer);
	if (!host->has_paired || getifaddrs(&all))
		return list.count;
	for (size_t i = 0; i < ADDRESS_COUNT; i++) {
		struct address to = {.host = host->others.hosts[i], .port = pairing->peer.port};

		if (!IN6_IS_ADDR_UNSPECIFIED(&to.host))
			add_paths_to(&list, pairing, all, &to);
	}
	add_paths_to(&list, pairing, all, &pairing->peer);
	freeifaddrs(all);
	return list.count;
}
