/* rspreload check: every error in the rules, and the rules that do nothing. */
#include "command/check.h"

#include <fnmatch.h>

static bool covers_glob(const char *outer, const char *inner)
{
	/* A `*` in the inner glob is matched only by a `*`, unless the outer has `?` or a class. */
	bool comparable =
		!strpbrk(inner, "*?[\\") || !(strpbrk(outer, "?[\\") || strpbrk(inner, "[\\"));
	return strcmp(outer, inner) == 0 || (comparable && fnmatch(outer, inner, 0) == 0);
}

static bool has_programs(const struct rule *rule, const char *glob)
{
	for (size_t i = 0; i < rule->program_count; i++)
		if (strcmp(rule->programs[i], "*") == 0 || covers_glob(rule->programs[i], glob))
			return true;
	return !rule->program_count;
}

static bool covers_programs(const struct rule *outer, const struct rule *inner)
{
	for (size_t i = 0; i < inner->program_count; i++)
		if (!has_programs(outer, inner->programs[i]))
			return false;
	return inner->program_count || has_programs(outer, "*");
}

static bool has_peers(const struct rule *rule, const struct network *peers)
{
	for (size_t i = 0; i < rule->peer_count; i++)
		if (network_covers(&rule->peers[i], peers))
			return true;
	return !rule->peer_count;
}

/* Whether `outer` takes all that `inner` would in this role, ports aside. */
static bool covers(const struct rule *outer, const struct rule *inner, enum rule_role role)
{
	static const struct network anyone = {.families = NETWORK_ANY};

	if (!(outer->role & role) || !network_covers(&outer->network, &inner->network) ||
	    !covers_programs(outer, inner))
		return false;
	if (has_peers(outer, role == ROLE_CONNECT ? &inner->network : &anyone))
		return true;
	for (size_t i = 0; i < inner->peer_count; i++)
		if (!has_peers(outer, &inner->peers[i]))
			return false;
	return inner->peer_count;
}

/* Ports that an earlier rule takes. */
struct taking {
	struct port_range range;
	const struct rule *rule;
};

static int compare_takings(const void *a, const void *b)
{
	return ((const struct taking *)a)->range.first - ((const struct taking *)b)->range.first;
}

/* The last of the earlier rules that between them take the range from `rule`, or NULL. */
static const struct rule *find_taker(const struct rule *first, const uint64_t *rivals,
				     const struct rule *rule, enum rule_role role,
				     struct port_range wanted)
{
	RELEASED size_t mark = memory_mark();
	ARRAY_OF(struct taking) takings = {0};
	const struct rule *taker = NULL;
	unsigned port = MAX(wanted.first, 1);

	for (const struct rule *earlier = first;
	     (earlier = next_rival(first, rivals, earlier)) < rule; earlier++)
		for (size_t i = 0; i < earlier->port_count; i++) {
			struct port_range range = earlier->ports[i];

			if (range.first > wanted.last || range.last < port)
				continue;
			if (!covers(earlier, rule, role))
				break;
			if (range.first <= port && range.last >= wanted.last)
				return earlier;
			APPEND(takings, ((struct taking){range, earlier}));
		}
	SORT(takings, compare_takings);
	entries_each(each, takings)
		if (each->range.first <= port) {
			port = MAX(port, each->range.last + 1U);
			taker = MAX(taker, each->rule);
		}
	return port > wanted.last ? taker : NULL;
}

/* One of the rivals that between them leave `rule` nothing, or NULL. */
static const struct rule *find_shadow(const struct rule *first, const uint64_t *rivals,
				      const struct rule *rule)
{
	const struct rule *taker = NULL;

	for (enum rule_role role = ROLE_LISTEN; role <= ROLE_CONNECT; role++)
		for (size_t i = 0; rule->role & role && i < rule->port_count; i++)
			if (!(taker = find_taker(first, rivals, rule, role, rule->ports[i])))
				return NULL;
	return taker;
}

/* Whether a connection can meet both, as far as one rule's lists can be compared with another's. */
static bool overlap(const struct rule *a, const struct rule *b)
{
	bool ports = false, programs = !a->program_count, peers = !a->peer_count;

	for (size_t i = 0; i < a->port_count * b->port_count; i++) {
		struct port_range x = a->ports[i / b->port_count], y = b->ports[i % b->port_count];

		ports |= x.first <= y.last && y.first <= x.last;
	}
	if (!ports || !(a->role & b->role) || !networks_overlap(&a->network, &b->network))
		return false;
	for (size_t i = 0; i < a->program_count; i++)
		programs |= has_programs(b, a->programs[i]);
	for (size_t i = 0; i < a->peer_count; i++)
		peers |= has_peers(b, &a->peers[i]);
	return programs && peers;
}

/* An earlier rule that moves some of what a `tcp` rule names, and is no mere exception to it. */
static const struct rule *find_overrider(const struct rules *rules, const struct rule *rule)
{
	const uint64_t *rivals = find_rivals(rules, rule, MAY_OVERRIDE), both = 0x3;

	for (const struct rule *earlier = rules->list;
	     (earlier = next_rival(rules->list, rivals, earlier)) < rule; earlier++) {
		if (!overlap(earlier, rule) && !overlap(rule, earlier))
			continue;
		struct rule swapped[] = {*rule, *earlier};
		if (!find_shadow(swapped, &both, &swapped[1]))
			return earlier;
	}
	return NULL;
}

static struct rule_problem warning;

void warn_of_rule(const char *hint, const char *format, ...)
{
	warning.cause = FORMATTED_ARGUMENTS(format);
	warning.hint = hint;
	print_problem(NULL, &warning);
}

static void review(const struct rules *rules, const struct rule *rule)
{
	RELEASED size_t mark = memory_mark();
	const char *hint = "the first matching rule wins, so put the narrower one above";
	const struct rule *other =
		find_shadow(rules->list, find_rivals(rules, rule, MAY_SHADOW), rule);

	warning.line = rule->line;
	if (other)
		warn_of_rule(hint, "this rule can never match: line %u comes first", other->line);
	else if (rule->route.action == RULE_TCP && (other = find_overrider(rules, rule)))
		warn_of_rule(hint, "line %u comes first, and moves some of what this rule names",
			     other->line);
	else
		find_mistake(rule);
}

static int check(void)
{
	struct rules_reader reader = {.settings_dir = SETTINGS_DIR, .report = print_problem};
	const struct rules *rules = read_rules(&reader, operands(0, 1)[0]);
	const char *closed = closed_to_others(rules);

	warning.source = rules->source;
	index_rules(rules);
	for (size_t i = 0; i < rules->count; i++)
		review(rules, &rules->list[i]);
	warning.line = 0;
	if (!rules->count && !reader.errors)
		warn_of_rule("add one such as `auto any *:6379`, or remove the file to get "
			     "`" DEFAULT_RULE "`",
			     "there is no rule, so every connection stays on TCP");
	if (closed)
		warn_of_rule(OPEN_TO_OTHERS, "%s, so their programs stay on TCP", closed);
	if (reader.errors)
		say(stdout, "%s: %s; programs would stay on TCP", rules->source,
		    counted(reader.errors, "error"));
	else
		say(stdout, "%s: %s, no errors", rules->source, counted(rules->count, "rule"));
	return reader.errors ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command check_command = {
	"check", "[FILE]", "Find the errors in the rules, and rules that can never match",
	"Without FILE, it checks the rules that a program started from here would get.\n"
	"It reads the keys too, as the user who runs it. The exit status is 1 if there is an "
	"error.\n",
	.run = check};
