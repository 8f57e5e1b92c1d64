/* rspreload doctor: what stands between the rules and a lane, and how to mend it. */
#include "command/doctor.h"

#include "command/program.h"

#define LOADER_LIST "/etc/ld.so.preload"
#define MIB (1ULL << 20)
#define AMPLE_LOCKED_MEMORY (64 * MIB)

static unsigned problems;

void finding(enum verdict verdict, const char *remedy, const char *format, ...)
{
	static const char *const labels[] = {"ok", "note", "PROBLEM"};

	problems += verdict == VERDICT_PROBLEM;
	say(stdout, "%-8s%s", labels[verdict], FORMATTED_ARGUMENTS(format));
	if (remedy && verdict != VERDICT_OK)
		say(stdout, "%-8sto mend: %s", "", remedy);
}

static void examine_loader_entry(const char *name, const char *right)
{
	const char *fault = NULL;

	if (!process_has_preload(getpid()))
		fault = "cannot be loaded, so every program complains";
	else if (!strstr(name, "$LIB"))
		fault = "makes 32-bit programs complain";
	finding(fault ? VERDICT_PROBLEM : VERDICT_OK, formatted("write %s there", right),
		"preload: in " LOADER_LIST ", %s %s", name, fault ?: "serves every program");
}

static void examine_loader_list(void)
{
	const char *right = beside_preload(PRELOAD_FOR_ANY_CLASS);
	FILE *list = fopen(LOADER_LIST, "re");
	strings names = {0};

	for (char *line; (line = next_record(list, '\n'));)
		for (char *rest = strsep(&line, "#"), *name; (name = strsep(&rest, " \t:"));)
			if (strstr(name, "librspreload"))
				APPEND(names, formatted("%s", name));
	entries_each(name, names)
		examine_loader_entry(*name, right);
	if (!names.count)
		finding(VERDICT_OK, NULL, "preload: not in " LOADER_LIST ", whose line would be %s",
			right);
}

static void examine_preload(void)
{
	const char *preload = find_preload();

	if (preload) {
		finding(VERDICT_OK, NULL, "preload: %s", preload);
		examine_loader_list();
	} else {
		finding(VERDICT_PROBLEM, "install rspreload again",
			"preload: not found beside this command");
	}
	if (host_is_off())
		finding(VERDICT_NOTE, "run `rspreload on --host`", "host: it is turned off");
}

static void report_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	finding(problem->is_error ? VERDICT_PROBLEM : VERDICT_NOTE, problem->hint,
		"rules: %s:%u: %s", problem->source, problem->line, problem->cause);
}

static void examine_key(const struct rules *rules, const struct rule *rule)
{
	if (rule->route.key_kind == KEY_SECRET)
		finding(VERDICT_OK, NULL, "key: %s", rule->key_path);
	else if (rule->route.key_kind == KEY_NONE)
		finding(VERDICT_NOTE,
			"run `rspreload keygen` and drop key=none, unless that is meant",
			"key: %s:%u trusts everyone on the fabric", rules->source, rule->line);
	else
		finding(VERDICT_NOTE, "run `rspreload keygen`, and copy the key to the other hosts",
			"key: the rule at %s:%u has none that this user can read, so connections "
			"to other hosts stay on TCP",
			rules->source, rule->line);
}

static bool shares_key(const struct rule *a, const struct rule *b)
{
	return a->route.key_kind == b->route.key_kind &&
	       (a->route.key_kind != KEY_SECRET || strcmp(a->key_path, b->key_path) == 0);
}

static void compare_with_disk(const struct process *process, const struct rules *in_force)
{
	struct rules_reader reader = {.report = ignore_problem};
	struct rules *rules = process_rules_on_disk(process, &reader);
	bool differs = rules && (rules->count != in_force->count ||
				 strcmp(rules->source, in_force->source) != 0);

	for (size_t i = 0; rules && !differs && i < rules->count; i++)
		differs = strcmp(rules->list[i].text, in_force->list[i].text) != 0;
	if (differs || (rules && reader.errors))
		finding(VERDICT_NOTE, "run `rspreload reload` for it, which names any error",
			"rules: %s now %s", rules->source,
			reader.errors ? "has an error" : "differs from what is in force");
}

/* NULL stands for a program that would be started from here. */
static struct rules *rules_to_examine(const struct process *process, struct rules_reader *reader)
{
	if (!process)
		return read_rules(reader, NULL);
	struct rules *rules = process_rules_shown(process, reader);
	if (rules) {
		compare_with_disk(process, rules);
		return rules;
	}
	if (process->library)
		finding(VERDICT_NOTE, NULL, "rules: it shows none, so these are read anew");
	rules = process_rules_on_disk(process, reader);
	if (!rules)
		fail("%s", process_error(process->pid, -errno));
	return rules;
}

/* The variable is mostly set for a whole service, so its peers are likely to have it too. */
static void examine_fork_safety(const struct process *process, const struct rules *rules)
{
	static const char name[] = "RDMAV_FORK_SAFE";
	const char *value = process ? process_variable(process->pid, name) : getenv(name);

	for (size_t i = 0; value && strtol(value, NULL, 10) && i < rules->count; i++)
		if (rules->list[i].route.action == RULE_DIRECT && !rules->list[i].route.handshake)
			finding(VERDICT_NOTE,
				"add handshake=fork, if the peers run upstream's preload with it",
				"rules: %s:%u: %s is set, and changes nothing here", rules->source,
				rules->list[i].line, name);
}

/* Returns whether the rules count on verbs. */
static bool examine_rules(const struct process *process)
{
	struct rules_reader reader = {.settings_dir = SETTINGS_DIR, .report = report_problem};
	struct rules *rules = rules_to_examine(process, &reader);
	const struct rule *last = NULL;
	bool needs_verbs = false;

	if (!reader.errors && (rules_use(rules, RULE_AUTO) || rules_use(rules, RULE_DIRECT)))
		finding(VERDICT_OK, NULL, "rules: %zu from %s", rules->count, rules->source);
	else if (!reader.errors)
		finding(rules->count ? VERDICT_NOTE : VERDICT_PROBLEM,
			"add a rule such as `auto any *:6379`",
			"rules: none from %s takes a connection off TCP", rules->source);
	for (size_t i = 0; process && !reader.errors && i < rules->count; i++)
		say(stdout, "%-8s%u: %s", "", rules->list[i].line, rules->list[i].text);
	const char *closed = process ? NULL : closed_to_others(rules);
	if (closed)
		finding(*(getenv(CONFIG_VARIABLE) ?: "") ? VERDICT_NOTE : VERDICT_PROBLEM,
			OPEN_TO_OTHERS, "rules: %s, so their programs stay on TCP", closed);
	for (size_t i = 0; i < rules->count; i++) {
		const struct rule *rule = &rules->list[i];

		if (rule->route.action == RULE_TCP || rule->route.via == VIA_SHM)
			continue;
		needs_verbs |= rule->route.via == VIA_VERBS || rule->route.key_kind != KEY_MISSING;
		if (reader.errors || rule->route.action != RULE_AUTO ||
		    (last && shares_key(last, rule)))
			continue;
		examine_key(rules, rule);
		last = rule;
	}
	if (!reader.errors)
		examine_fork_safety(process, rules);
	return needs_verbs;
}

static void examine_locked_memory(pid_t pid)
{
	unsigned long long limit = process_limit(pid, "Max locked memory", false);

	if (limit == UINT64_MAX)
		finding(VERDICT_OK, NULL, "locked memory: unlimited");
	else if (limit >= AMPLE_LOCKED_MEMORY || !host_has_devices())
		finding(VERDICT_OK, NULL, "locked memory: %llu KiB; only verbs needs any",
			limit >> 10);
	else
		finding(limit < MIB ? VERDICT_PROBLEM : VERDICT_NOTE, MEMLOCK_REMEDY,
			"locked memory: %llu KiB; connections past that stay on TCP", limit >> 10);
}

static int doctor(void)
{
	const char *word = operands(0, 1)[0];
	pid_t pid = word ? pid_operand(word) : getpid();
	struct process_tree tree = {0};
	int error = word ? process_tree_read(&tree, pid) : 0;

	if (error)
		fail("%s", process_error(pid, error));
	examine_preload();
	enum verdict lack = examine_rules(tree.items) ? VERDICT_PROBLEM : VERDICT_NOTE;
	examine_socket_lookup();
	examine_directory(pid);
	examine_devices(lack);
	if (host_has_devices())
		examine_way_to_device(pid, lack);
	examine_locked_memory(pid);
	if (word)
		examine_tree(&tree);
	return problems ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command doctor_command = {
	"doctor", "[PID]", "Check this host, or a running process, and say how to mend each fault",
	"It checks the rules, the keys, the containers' directory, kernel modules, devices,\n"
	"ports and the locked-memory limit, as the user who runs it. With PID, it uses that\n"
	"process's rules, limits and namespaces, and looks at it and its descendants.\n"
	"The exit status is 1 if it finds a PROBLEM.\n",
	.run = doctor};
