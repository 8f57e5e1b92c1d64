/* rspreload explain: the rule that one connection would meet. */
#include "command/rules.h"

static struct address host_operand(const char *text)
{
	struct network network;
	const char *flaw = strchr(text, '/') ? "it is a network" : network_parse(&network, text);

	if (flaw)
		usage_error("bad address '%s': %s", text, flaw);
	return (struct address){.host = network.host};
}

static struct address service_operand(char *text)
{
	struct files files = {0};
	struct port_range range;
	char *colon = strrchr(text, ':');

	if (!colon || strchr(colon, ']') || (text[0] != '[' && strchr(text, ':') != colon))
		usage_error("'%s' is not ADDRESS:PORT, such as 10.1.0.5:6379 or [::1]:80", text);
	*colon++ = '\0';
	struct address address = host_operand(text);
	const char *flaw = port_range_parse(&range, colon, &files);
	if (flaw || range.first != range.last)
		usage_error("bad port '%s': %s", colon, flaw ? flaw : "it is more than one");
	address.port = range.first;
	return address;
}

static void describe(const struct rule *rule)
{
	const struct route *route = &rule->route;

	if (route->action == RULE_TCP) {
		puts("It stays on TCP.");
		return;
	}
	if (route->action == RULE_DIRECT) {
		puts("It uses rsockets from its first byte if the peer does too, and else TCP.");
		return;
	}
	puts("It starts on TCP, and moves if the peer runs rspreload with a rule for it too.");
	say(stdout, "  peer on this host:    %s",
	    route->via != VIA_VERBS	     ? "shared memory"
	    : route->key_kind == KEY_MISSING ? "TCP, because via=verbs needs a key"
					     : "verbs, if the address is a device's");
	if (route->via == VIA_SHM)
		puts("  peer on another host: TCP, because of via=shm");
	else if (route->key_kind == KEY_SECRET)
		say(stdout, "  peer on another host: verbs, with the key %s", rule->key_path);
	else if (route->key_kind == KEY_NONE)
		puts("  peer on another host: verbs, with no key");
	else
		puts("  peer on another host: TCP, because there is no key that this user can "
		     "read");
	if (route->via != VIA_SHM && route->key_kind != KEY_MISSING)
		say(stdout, "  under IPsec or in a tunnel: %s",
		    route->cleartext ? "verbs, in clear, because of cleartext=yes" : "TCP");
}

static int explain(void)
{
	struct address peer = option("peer") ? host_operand(option("peer")) : (struct address){0};
	char **words = operands(3, 3);
	bool connects = strcasecmp(words[1], "connect") == 0;

	if (!connects && strcasecmp(words[1], "listen") != 0)
		usage_error("the role is listen or connect, not '%s'", words[1]);
	if (connects && option("peer"))
		usage_error("--peer is for listen; for connect, the peer is the address");
	struct address service = service_operand(words[2]);
	struct rules_reader reader = {.program = basename(words[0]),
				      .settings_dir = SETTINGS_DIR,
				      .report = print_problem};
	struct rules *rules = read_rules(&reader, option("rules"));
	const struct rule *rule =
		connects ? rules_find(rules, ROLE_CONNECT, &service, &service)
			 : rules_find(rules, ROLE_LISTEN, &service, option("peer") ? &peer : NULL);
	if (reader.errors) {
		puts("The rules have an error, so it stays on TCP.");
	} else if (!rule) {
		say(stdout, "No rule of %s matches, so it stays on TCP.", rules->source);
	} else {
		say(stdout, "%s:%u: %s", rules->source, rule->line, rule->text);
		describe(rule);
		if (rule->peer_count && !connects && !option("peer"))
			puts("This holds for the peers that peer= names; ask about one with "
			     "--peer.");
		if (rule->route.action != RULE_TCP && host_is_off())
			puts("But the whole host is turned off, so it stays on TCP until "
			     "`rspreload on --host`.");
	}
	return reader.errors ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command explain_command = {
	"explain",
	"[--rules FILE] [--peer ADDRESS] PROGRAM listen|connect ADDRESS:PORT",
	"Say which rule a connection would meet",
	"ADDRESS:PORT is the local address for listen, and the destination for connect.\n"
	"  --rules FILE    use these rules instead of the usual ones\n"
	"  --peer ADDRESS  the client's address, for listen\n",
	explain,
	.options = {"rules=", "peer="}};
