#include "peer/verbs_paths.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/private_table.h"
#include "peer/verbs.h"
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

static int ask_for_interfaces(void *all)
{
	return getifaddrs(all) ? cm_last_error() : 0;
}

static int list_interfaces(struct ifaddrs **all)
{
	return in_private_table(ask_for_interfaces, all);
}

static uint32_t bound_interface(int leg)
{
	struct ifreq request = {0};

	sys_call(SYS_getsockopt, leg, SOL_SOCKET, SO_BINDTODEVICE, request.ifr_name,
		 &(socklen_t){IFNAMSIZ});
	return *request.ifr_name && !sys_call(SYS_ioctl, leg, SIOCGIFINDEX, &request)
		       ? (uint32_t)request.ifr_ifindex
		       : 0;
}

/* Its name may end in a label. A tunnel has no broadcasts. */
static bool is_plain_link(const struct ifaddrs *entry, const char *name)
{
	return strcspn(entry->ifa_name, ":") == strlen(name) &&
	       !strncmp(entry->ifa_name, name, strlen(name)) && entry->ifa_flags & IFF_BROADCAST;
}

/* Looks for `member` in the subnets of the interface `name`, or else of our address `own`. */
static enum reason find_subnet(const struct address *member, const char *name,
			       const struct address *own, enum reason otherwise)
{
	struct subnet subnet;
	struct ifaddrs *all;
	int error = list_interfaces(&all);

	if (error)
		return pairing_reason_for(error);
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (read_subnet(&subnet, entry) && covers(&subnet, member) &&
		    (name ? is_plain_link(entry, name) : address_same_host(&subnet.address, own)))
			otherwise = REASON_NONE;
	freeifaddrs(all);
	return otherwise;
}

enum reason verbs_check_subnet(const struct pairing *pairing)
{
	if (pairing->route->names_peers || address_same_host(&pairing->local, &pairing->peer))
		return REASON_NONE;
	return find_subnet(&pairing->peer, NULL, &pairing->local, REASON_OFF_SUBNET);
}

/*
 * A lane leaves by the port that has the local address. So must the connection, or by another port
 * on that subnet.
 */
static enum reason check_interface(uint32_t index, const char *name, const struct address *local)
{
	/* The last to pass, which spares the list. Relaxed: the word is all that there is. */
	static _Atomic uint64_t passed[8];
	const uint32_t *words = local->host.s6_addr32;
	uint64_t pair = (uint64_t)index << 32 | (words[0] ^ words[1] ^ words[2] ^ words[3]);
	_Atomic uint64_t *known = &passed[index % ARRAY_SIZE(passed)];

	if (atomic_load_explicit(known, memory_order_relaxed) == pair)
		return REASON_NONE;
	enum reason reason = find_subnet(local, name, NULL, REASON_ENCRYPTED);
	if (!reason)
		atomic_store_explicit(known, pair, memory_order_relaxed);
	return reason;
}

/*
 * Only root may read IPsec's policies. But the routing table answers before them and the socket's
 * MTU after them, so their headers show as a difference.
 */
enum reason verbs_check_encryption(int leg, const struct route *route)
{
	if (route->cleartext || route->action == RULE_DIRECT)
		return REASON_NONE;
	struct packet_kind kind = {.protocol = IPPROTO_TCP,
				   .tos = socket_traffic_class(leg),
				   .interface = bound_interface(leg),
				   .mark = (uint32_t)sys_get_int_option(leg, SOL_SOCKET, SO_MARK)};
	struct next_hop hop;
	struct stat owner;

	if (!address_of_local_end(&kind.from, leg) || !address_of_peer(&kind.to, leg) ||
	    fstat(leg, &owner))
		return REASON_PEER_SILENT;
	kind.user = owner.st_uid;
	int error = next_hop_of(&kind, &hop);
	if (error || hop.is_local)
		return error ? pairing_reason_for(error) : REASON_NONE;

	struct ifreq link = {.ifr_ifindex = (int)hop.interface};
	error = (int)sys_call(SYS_ioctl, leg, SIOCGIFNAME, &link);
	if (!error)
		error = (int)sys_call(SYS_ioctl, leg, SIOCGIFMTU, &link);
	if (error)
		return pairing_reason_for(error);
	/* This serves IPv6 too. It fails from a change of options until the next packet. */
	int mtu = sys_get_int_option(leg, IPPROTO_IP, IP_MTU);
	if (mtu > 0 && (size_t)mtu < size_min(hop.mtu ? hop.mtu : UINT16_MAX, (size_t)link.ifr_mtu))
		return REASON_ENCRYPTED;
	enum reason reason = check_interface(hop.interface, link.ifr_name, &kind.from);
	return reason || mtu > 0 ? reason : REASON_PEER_SILENT;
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

	if (!clock_until(survey->next) && !list_interfaces(&all)) {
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

static void add_path(struct verbs_paths *list, struct address from, const struct address *to)
{
	from.port = 0;
	for (size_t i = 0; i < list->count; i++)
		if (address_same_host(&list->all[i].from, &from) &&
		    address_same_host(&list->all[i].to, to))
			return;
	if (list->count < PATH_LIMIT)
		list->all[list->count++] = (struct verbs_path){from, *to};
}

/* From each address on its subnet, or else by the routing table if the rule allows that. */
static void add_paths_to(struct verbs_paths *list, const struct pairing *pairing,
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

void verbs_list_paths(const struct pairing *pairing, const struct verbs_host *host,
		      struct verbs_paths *list)
{
	struct ifaddrs *all;

	list->count = 0;
	add_path(list, pairing->local, &pairing->peer);
	/* A socket that is bound to an interface, or is in a VRF, must not stray to another. */
	if (!host->has_paired || bound_interface(pairing->leg) || list_interfaces(&all))
		return;
	for (size_t i = 0; i < ADDRESS_COUNT; i++) {
		struct address to = {.host = host->others.hosts[i], .port = pairing->peer.port};

		if (!IN6_IS_ADDR_UNSPECIFIED(&to.host))
			add_paths_to(list, pairing, all, &to);
	}
	add_paths_to(list, pairing, all, &pairing->peer);
	freeifaddrs(all);
}
