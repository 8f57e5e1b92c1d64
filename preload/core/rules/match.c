#include "core/rules/reader.h"

static bool has_port(const struct rule *rule, uint16_t port)
{
	for (size_t i = 0; i < rule->port_count; i++)
		if (rule->ports[i].first <= port && port <= rule->ports[i].last)
			return true;
	return false;
}

static bool has_peer(const struct rule *rule, const struct address *peer)
{
	for (size_t i = 0; i < rule->peer_count; i++)
		if (network_has(&rule->peers[i], peer))
			return true;
	return !rule->peer_count;
}

/* The families that a listener takes on every address: a dual-stack one takes both. */
static unsigned wildcard_families(const struct address *bound)
{
	if (address_is_v4(bound))
		return bound->host.s6_addr32[3] == INADDR_ANY ? NETWORK_V4 : 0;
	return IN6_IS_ADDR_UNSPECIFIED(&bound->host) ? NETWORK_ANY : 0;
}

const struct rule *rules_find(const struct rules *rules, enum rule_role role,
			      const struct address *service, const struct address *peer)
{
	unsigned wildcard = peer ? 0 : wildcard_families(service);

	for (size_t i = 0; rules && i < rules->count; i++) {
		const struct rule *rule = &rules->list[i];

		if (rule->role & role && has_port(rule, service->port) &&
		    (rule->network.families & wildcard || network_has(&rule->network, service)) &&
		    (!peer || has_peer(rule, peer)))
			return rule;
	}
	return NULL;
}

const struct route *rules_match(const struct rules *rules, enum rule_role role,
				const struct address *service, const struct address *peer)
{
	if (rules && rules->first_takes_all)
		return &rules->list->route;
	const struct rule *rule = rules_find(rules, role, service, peer);

	if (!rule)
		return NULL;
	if (rule->peer_count || (peer && rule->network.prefix && network_has(&rule->network, peer)))
		return &rule->route_naming_peers;
	return &rule->route;
}

bool rules_use(const struct rules *rules, enum rule_action action)
{
	return rules && rules->actions & 1U << action;
}

bool rules_want_datagram(const struct rules *rules, int domain, int protocol)
{
	if (!rules || (protocol && protocol != IPPROTO_UDP))
		return false;
	return (domain == AF_INET && rules->datagram_families & NETWORK_V4) ||
	       (domain == AF_INET6 && rules->datagram_families & NETWORK_V6);
}
