/* rspreload check: every error in the rules, and the rules that do nothing. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "command/slips.h"

struct rules *read_rules(struct rules_reader *reader, const char *path)
{
	return allocated(path ? rules_read_file(reader, path) : rules_read_usual(reader));
}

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

/* The nearest earlier rule that takes `*port` from `rule`. Moves `*port` past that one's range. */
static const struct rule *find_taker(const struct rules *rules, const struct rule *rule,
				     enum rule_role role, unsigned *port)
{
	for (const struct rule *earlier = rule; earlier > rules->list;) {
		earlier--;
		for (size_t i = 0; i < earlier->port_count; i++) {
			struct port_range range = earlier->ports[i];

			if (range.first <= *port && *port <= range.last &&
			    covers(earlier, rule, role)) {
				*port = range.last + 1U;
				return earlier;
			}
		}
	}
	return NULL;
}

/* One of the earlier rules that between them leave `rule` nothing, or NULL. */
static const struct rule *find_shadow(const struct rules *rules, const struct rule *rule)
{
	const struct rule *taker = NULL;

	for (enum rule_role role = ROLE_LISTEN; role <= ROLE_CONNECT; role++)
		for (size_t i = 0; rule->role & role && i < rule->port_count; i++)
			for (unsigned port = rule->ports[i].first ? rule->ports[i].first : 1;
			     port <= rule->ports[i].last;)
				if (!(taker = find_taker(rules, rule, role, &port)))
					return NULL;
	return taker;
}

static void review(const struct rules *rules, const struct rule *rule)
{
	struct rule_problem problem = {.source = rules->source, .line = rule->line};
	const struct rule *shadow = find_shadow(rules, rule);
	char *cause =
		shadow ? formatted("this rule can never match: line %u comes first", shadow->line)
		       : find_slip(rule, &problem.hint);

	if (shadow)
		problem.hint = "the first matching rule wins, so put the narrower one above";
	problem.cause = cause;
	if (cause)
		print_problem(NULL, &problem);
	free(cause);
}

static int check(int argc, char **argv)
{
	struct rules_reader reader = {.settings_dir = SETTINGS_DIR, .report = print_problem};

	take_no_options(argc, argv);
	expect_operands(argc, argv, 0, 1);
	struct rules *rules = read_rules(&reader, argv[optind]);
	for (size_t i = 0; i < rules->count; i++)
		review(rules, &rules->list[i]);
	if (reader.errors)
		say(stdout, "%s: %u error%s; programs would stay on TCP", rules->source,
		    reader.errors, reader.errors == 1 ? "" : "s");
	else
		say(stdout, "%s: %zu rule%s, no errors", rules->source, rules->count,
		    rules->count == 1 ? "" : "s");
	rules_free(rules);
	return reader.errors ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command check_command = {
	"check", "[FILE]", "Find the errors in the rules, and rules that can never match",
	"Without FILE, it checks the rules that a program started from here would get.\n"
	"It reads the keys too, as the user who runs it. The exit status is 1 if there is an "
	"error.\n",
	check};
