/* Rules that are valid, and hardly what their writer meant. */
#include <ctype.h>
#include <fnmatch.h>

#include "command/check.h"

#define HOST_PREFIX 128
#define LAST_BYTE 15

bool networks_overlap(const struct network *a, const struct network *b)
{
	return network_covers(a, b) || network_covers(b, a);
}

/* A listener's peer may be anywhere, but has its family. */
static bool excludes_own_address(const struct rule *rule)
{
	for (size_t i = 0; i < rule->peer_count; i++)
		if (rule->role == ROLE_CONNECT ? networks_overlap(&rule->peers[i], &rule->network)
					       : rule->peers[i].families & rule->network.families)
			return false;
	return rule->peer_count;
}

static bool is_multicast(const struct network *network)
{
	struct network v4, v6;

	network_parse(&v4, "224.0.0.0/4");
	network_parse(&v6, "ff00::/8");
	return network_covers(&v4, network) || network_covers(&v6, network);
}

static bool lacks_prefix(const struct network *network)
{
	const uint8_t *bytes = network->host.s6_addr;

	return network->prefix == HOST_PREFIX && !bytes[LAST_BYTE] &&
	       (network->families == NETWORK_V4 || !bytes[LAST_BYTE - 1]);
}

static bool any_network(const struct rule *rule, bool (*is)(const struct network *network))
{
	for (size_t i = 0; i < rule->peer_count; i++)
		if (is(&rule->peers[i]))
			return true;
	return is(&rule->network);
}

static const char *doubt_about_glob(const char *glob)
{
	const char *dot_star = strstr(glob, ".*");

	if (strpbrk(glob, " \t"))
		return "is one name with a space in it";
	if (fnmatch("@(all|any)", glob, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
		return "is one name; * stands for all";
	if (dot_star && dot_star > glob && !isdigit((unsigned char)dot_star[-1]))
		return "needs a dot in the name, since it is a glob";
	if (fnmatch("?*.service", glob, 0) == 0)
		return "names a unit, not its program";
	if (fnmatch("?*.@(py|js|jar|sh|rb|pl)", glob, FNM_EXTMATCH) == 0)
		return "names a script, whose program is its interpreter";
	return strpbrk(glob, "+%:") && !strstr(glob, "++") && !strchr(glob, '[')
		       ? "is one name, with that sign in it"
		       : NULL;
}

static const char *idle_option(const struct rule *rule)
{
	const struct route *route = &rule->route;
	bool has_key = route->key_kind != KEY_MISSING || rule->key_path;

	if (route->action == RULE_TCP &&
	    (route->via != VIA_ANY || has_key || route->names_class ||
	     (route->after & route->buffer & route->spin & route->timeout) != RULE_UNSET))
		return "only program= and peer= have an effect on a tcp rule";
	if (route->action == RULE_DIRECT && route->after != RULE_UNSET)
		return "after= has no effect on a direct rule";
	if (route->via == VIA_SHM && route->names_class)
		return "tos= and dscp= have no effect with via=shm";
	return NULL;
}

void find_mistake(const struct rule *rule)
{
	const char *glob = NULL, *doubt = NULL;

	for (size_t i = 0; !doubt && i < rule->program_count; i++)
		doubt = doubt_about_glob(glob = rule->programs[i]);
	if (excludes_own_address(rule))
		warn_of_rule(
			"a peer has the address's family, and for connect it is the destination",
			"this rule can never match: peer= leaves out its address");
	else if (any_network(rule, is_multicast))
		warn_of_rule("name the hosts' own addresses",
			     "a multicast address can never match a TCP connection");
	else if (any_network(rule, lacks_prefix))
		warn_of_rule("give a network its prefix length, as in 10.1.0.0/16",
			     "an address that ends in 0 matches that one host alone");
	else if (doubt)
		warn_of_rule(
			"give the names by which programs are started, as in program=psql,redis-*",
			"program '%s' %s", glob, doubt);
	else if (idle_option(rule))
		warn_of_rule("drop what has none", "%s", idle_option(rule));
}
