/* Finds the rules, and gives them their keys. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/sys.h"
#include "core/rules/key.h"
#include "core/rules/reader.h"

/* The key may be meant for other users, and shared memory in one namespace needs none. */
static void warn_of_unreadable_key(struct rules_reader *reader, const char *path, const char *hint)
{
	char *cause = reader->files.path;

	(void)snprintf(cause, PATH_MAX,
		       "this user cannot read the key %.1000s, so cannot use verbs, nor prove it "
		       "to a container",
		       path);
	reader->report(reader, &(struct rule_problem){false, reader->rules->source, reader->line,
						      cause, hint});
}

/* `last_path` spares the rules that share a key the same warning. */
static void give_key(struct rules_reader *reader, struct rule *rule, const char **last_path)
{
	struct route *route = &rule->route;
	const char *path = rule->key_path ? rule->key_path : reader->path;

	if (route->action != RULE_AUTO || route->key_kind == KEY_NONE ||
	    (route->via == VIA_SHM && !route->names_key))
		return;
	struct key_flaw flaw = key_read(&reader->files, route->key, path);
	int error = flaw.error;

	reader->line = rule->line;
	if (!flaw.cause || (error == -ENOKEY && reader->only_shows)) {
		route->key_kind = KEY_SECRET;
		if (!rule->key_path)
			rule->key_path = text_format("%s", path);
	} else if (error == -EACCES || route->via == VIA_SHM) {
		if (strcmp(path, *last_path) != 0)
			warn_of_unreadable_key(reader, path, flaw.hint);
	} else if (rule->key_path || (error != -ENOENT && error != -ENOTDIR)) {
		reader_fail(reader, flaw.hint, "cannot use the key %s: %s", path, flaw.cause);
	} else if (route->via == VIA_VERBS) {
		reader_fail(reader,
			    "run `rspreload keygen`, name a key with key=FILE, or trust the whole "
			    "fabric with key=none",
			    "via=verbs needs a key, and %s does not exist", path);
	}
	*last_path = path;
}

/* Returns NULL. */
static struct rules *report_no_memory(struct rules_reader *reader, const char *source)
{
	bundle_free(&reader->files.seen);
	reader->errors++;
	reader->report(reader, &(struct rule_problem){true, source, 0, "out of memory",
						      "free some memory"});
	return NULL;
}

static bool begin(struct rules_reader *reader, const char *source)
{
	reader->line = 0;
	reader->rules = heap_take(sizeof(*reader->rules) + strlen(source) + 1);
	if (!reader->rules)
		return report_no_memory(reader, source);
	stpcpy(reader->rules->source, source);
	return true;
}

static bool takes_all(const struct rule *rule)
{
	return rule->role == ROLE_ANY && rule->network.families == NETWORK_ANY &&
	       !rule->peer_count && !rule->ports->first && rule->ports->last == UINT16_MAX;
}

static struct rules *finish(struct rules_reader *reader)
{
	struct rules *rules = reader->rules;
	const char *last_key = "";

	if (reader->settings_dir)
		(void)snprintf(reader->path, PATH_MAX, "%s/key", reader->settings_dir);
	for (size_t i = 0; i < rules->count; i++) {
		struct rule *rule = &rules->list[i];

		if (reader->settings_dir)
			give_key(reader, rule, &last_key);
		rule->route_naming_peers = rule->route;
		rule->route_naming_peers.names_peers = true;
		rules->actions |= 1U << rule->route.action;
	}
	rules->first_takes_all = rules->count && takes_all(rules->list);
	rules->bundle = reader->files.seen;
	reader->files.seen = (struct bundle){0};
	return rules;
}

static void add_rules(struct rules_reader *reader, struct lines *lines)
{
	for (size_t count = 0; lines_next(lines); count++) {
		reader->line = lines->number;
		if (count == RULES_MAX) {
			reader_fail(reader,
				    "join rules by listing their ports, or by wider prefixes",
				    "there are more than %d rules", RULES_MAX);
			return;
		}
		reader_add_rule(reader, lines);
	}
}

struct rules *rules_read_string(struct rules_reader *reader, const char *source, const char *text)
{
	if (!begin(reader, source))
		return NULL;
	lines_start(&reader->lines, text, strlen(text));
	reader->lines.semicolons = true;
	add_rules(reader, &reader->lines);
	return finish(reader);
}

struct rules *rules_read_bytes(struct rules_reader *reader, const char *source, const char *bytes,
			       size_t size)
{
	if (!begin(reader, source))
		return NULL;
	lines_start(&reader->lines, bytes, size);
	if (strcmp(basename(source), UPSTREAM_FILE) == 0)
		reader_add_upstream(reader, &reader->lines);
	else
		add_rules(reader, &reader->lines);
	return finish(reader);
}

struct rules *rules_read_file(struct rules_reader *reader, const char *path)
{
	struct bundle_entry file;
	int error = files_read(&reader->files, &file, path, false);
	/* The entry moves when a rule has another file read. */
	char *copy = error ? NULL : heap_take(file.head.size);

	if (copy) {
		memcpy(copy, file.bytes, file.head.size);
		struct rules *rules = rules_read_bytes(reader, path, copy, file.head.size);
		heap_give(copy);
		return rules;
	}
	if (!begin(reader, path))
		return NULL;
	reader_fail(reader, "name a text file of at most 1 MiB that the program's user can read",
		    "cannot read the rules: %s", text_error(error ? error : -ENOMEM));
	return finish(reader);
}

struct rules *rules_read_first(struct rules_reader *reader, const char *text, const char *named)
{
	static const char *const names[] = {"rules.conf", UPSTREAM_FILE};
	struct files *files = &reader->files;

	if (!files_note(files, PROGRAM_ENTRY, reader->program) ||
	    !files_note(files, SETTINGS_ENTRY, reader->settings_dir) ||
	    !files_note(files, "=" RULES_VARIABLE, text) ||
	    !files_note(files, "=" CONFIG_VARIABLE, named))
		return report_no_memory(reader, "(settings)");
	if (text && text[0])
		return rules_read_string(reader, RULES_VARIABLE, text);
	if (named && named[0])
		return rules_read_file(reader, named);
	for (size_t i = 0; reader->settings_dir && i < ARRAY_SIZE(names); i++) {
		(void)snprintf(reader->path, PATH_MAX, "%s/%s", reader->settings_dir, names[i]);
		if (files_have(files, reader->path))
			return rules_read_file(reader, reader->path);
	}
	return rules_read_string(reader, BUILT_IN_SOURCE, DEFAULT_RULE);
}

struct rules *rules_read_usual(struct rules_reader *reader)
{
	return rules_read_first(reader, secure_getenv(RULES_VARIABLE),
				secure_getenv(CONFIG_VARIABLE));
}

struct rules *rules_read_again(struct rules_reader *reader)
{
	struct files *files = &reader->files;
	const struct bundle *from = files->instead ? files->instead : files->earlier;

	reader->program = bundle_text(from, PROGRAM_ENTRY);
	reader->settings_dir = bundle_text(from, SETTINGS_ENTRY);
	if (!files_note(files, DIRECTORY_ENTRY, bundle_text(from, DIRECTORY_ENTRY)))
		return report_no_memory(reader, "(settings)");
	return rules_read_first(reader, bundle_text(from, "=" RULES_VARIABLE),
				bundle_text(from, "=" CONFIG_VARIABLE));
}

void rules_clear(struct rules *rules)
{
	while (rules->count)
		rule_release(&rules->list[--rules->count]);
	rules->actions = rules->datagram_families = 0;
	rules->first_takes_all = false;
}

void rules_free(struct rules *rules)
{
	if (!rules)
		return;
	rules_clear(rules);
	heap_give(rules->list);
	bundle_free(&rules->bundle);
	heap_give(rules);
}
