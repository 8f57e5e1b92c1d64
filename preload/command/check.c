/* rspreload check: every error in the rules, and the rules that do nothing. */
#include <fnmatch.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/mistakes.h"
#include "command/table_view.h"

struct rules *read_rules(struct rules_reader *reader, const char *path)
{
	return allocated(path ? rules_read_file(reader, path) : rules_read_usual(reader));
}

char *closed_to_others(const struct rules *rules)
{
	char folder[] = SETTINGS_DIR, *slash;
	struct bundle_entry entry;
	struct stat file;

	if (rules && bundle_find(&rules->bundle, rules->source, &entry) && !entry.head.error &&
	    !(entry.head.mode & S_IROTH))
		return formatted("other users cannot read %s", rules->source);
	if (rules && strcmp(rules->source, BUILT_IN_SOURCE) != 0 && !strstr(rules->source, folder))
		return NULL;
	for (; (slash = strrchr(folder, '/')); *slash = '\0')
		if (!stat(folder, &file) && !(file.st_mode & S_IXOTH))
			return formatted("other users cannot enter %s", folder);
	return NULL;
}

static bool is_special(char c)
{
	return c == '*' || c == '?' || c == '[' || c == '\\';
}

static bool covers_glob(const char *outer, const char *inner)
{
	/* Most pairs differ before any wildcard, and a long list has millions of pairs. */
	while (*outer == *inner && *outer && !is_special(*outer))
		outer++, inner++;
	if (*outer != *inner && !is_special(*outer))
		return false;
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
static const struct rule *find_taker(const struct rule *first, const struct rule *rule,
				     enum rule_role role, struct port_range wanted)
{
	FREED struct taking *takings = NULL;
	const struct rule *taker = NULL;
	size_t count = 0;
	unsigned port = MAX(wanted.first, 1);

	for (const struct rule *earlier = first; earlier < rule; earlier++)
		for (size_t i = 0; i < earlier->port_count; i++) {
			struct port_range range = earlier->ports[i];

			if (range.first > wanted.last || range.last < port)
				continue;
			if (!covers(earlier, rule, role))
				break;
			if (range.first <= port && range.last >= wanted.last)
				return earlier;
			takings = with_room(takings, count, sizeof(*takings));
			takings[count++] = (struct taking){range, earlier};
		}
	if (count)
		qsort(takings, count, sizeof(*takings), compare_takings);
	for (size_t i = 0; i < count && takings[i].range.first <= port; i++) {
		port = MAX(port, takings[i].range.last + 1U);
		taker = MAX(taker, takings[i].rule);
	}
	return port > wanted.last ? taker : NULL;
}

/* One of the rules from `first` on that between them leave `rule` nothing, or NULL. */
static const struct rule *find_shadow(const struct rule *first, const struct rule *rule)
{
	const struct rule *taker = NULL;

	for (enum rule_role role = ROLE_LISTEN; role <= ROLE_CONNECT; role++)
		for (size_t i = 0; rule->role & role && i < rule->port_count; i++)
			if (!(taker = find_taker(first, rule, role, rule->ports[i])))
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

/* An earlier rule that moves some of what a `tcp` rule names, and is not just an exception to it.
 */
static const struct rule *find_overrider(const struct rules *rules, const struct rule *rule)
{
	for (const struct rule *earlier = rules->list; earlier < rule; earlier++) {
		if (earlier->route.action == RULE_TCP ||
		    !(overlap(earlier, rule) || overlap(rule, earlier)))
			continue;
		struct rule swapped[] = {*rule, *earlier};
		if (!find_shadow(swapped, &swapped[1]))
			return earlier;
	}
	return NULL;
}

/* Frees `cause`, which may be NULL. */
static void warn_of(const struct rules *rules, unsigned line, char *cause, const char *hint)
{
	if (cause)
		print_problem(NULL,
			      &(struct rule_problem){false, rules->source, line, cause, hint});
	free(cause);
}

static void review(const struct rules *rules, const struct rule *rule)
{
	const char *hint = "the first matching rule wins, so put the narrower one above";
	const struct rule *other = find_shadow(rules->list, rule);
	char *cause;

	if (other)
		cause = formatted("this rule can never match: line %u comes first", other->line);
	else if (rule->route.action == RULE_TCP && (other = find_overrider(rules, rule)))
		cause = formatted("line %u comes first, and moves some of what this rule names",
				  other->line);
	else
		cause = find_mistake(rule, &hint);
	warn_of(rules, rule->line, cause, hint);
}

static int check(int argc, char **argv)
{
	struct rules_reader reader = {.settings_dir = SETTINGS_DIR, .report = print_problem};

	take_no_options(argc, argv);
	expect_operands(argc, argv, 0, 1);
	struct rules *rules = read_rules(&reader, argv[optind]);
	for (size_t i = 0; i < rules->count; i++)
		review(rules, &rules->list[i]);
	if (!rules->count && !reader.errors)
		warn_of(rules, 0, formatted("there is no rule, so every connection stays on TCP"),
			"add one such as `auto any *:6379`, or remove the file to get "
			"`" DEFAULT_RULE "`");
	FREED char *closed = closed_to_others(rules);
	if (closed)
		warn_of(rules, 0, formatted("%s, so their programs stay on TCP", closed),
			OPEN_TO_OTHERS);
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
