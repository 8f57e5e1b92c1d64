/* The grammar of one rule: ACTION ROLE ADDRESS:PORTS [NAME=VALUE]... */
#include <ctype.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/sys.h"
#include "core/rules/reader.h"

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)
#define CAUSE_BYTES 768
#define FIXED_WORDS 3
#define ECN_BITS 2
#define FIRST_CAPACITY 4
/* Quotes a bad word, cut short so that the cause after it stays in sight. */
#define WORD "'%.80s'"

#define SHAPE_HINT "a rule is ACTION ROLE ADDRESS:PORTS [OPTION=VALUE]..., as in `auto any *:6379`"
#define ADDRESS_HINT "write *, 10.1.2.3, 10.1.0.0/16 or [fd00::/8]; host names are not looked up"

bool reader_fail(struct rules_reader *reader, const char *hint, const char *format, ...)
{
	char cause[CAUSE_BYTES];
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	reader->errors++;
	reader->report(reader, &(struct rule_problem){true, reader->rules->source, reader->line,
						      cause, hint});
	return false;
}

static bool have_memory(struct rules_reader *reader, const void *memory)
{
	if (!memory)
		reader_fail(reader, "free some memory", "out of memory");
	return memory;
}

static bool parse_network(struct rules_reader *reader, struct network *network, const char *text)
{
	const char *flaw = network_parse(network, text);

	return !flaw || reader_fail(reader, ADDRESS_HINT, "bad address " WORD ": %s", text, flaw);
}

static bool parse_ports(struct rules_reader *reader, struct rule *rule, char *list)
{
	rule->ports = heap_take(list_length(list) * sizeof(*rule->ports));
	if (!have_memory(reader, rule->ports))
		return false;
	for (const char *item; (item = strsep(&list, ","));) {
		const char *flaw =
			port_range_parse(&rule->ports[rule->port_count++], item, &reader->files);

		if (flaw)
			return reader_fail(reader,
					   "write *, 6379, 7000-7100 or https, with commas and no "
					   "spaces between them",
					   "bad port " WORD ": %s", item, flaw);
	}
	return true;
}

static bool parse_service(struct rules_reader *reader, struct rule *rule, char *word)
{
	char *colon = strrchr(word, ':');

	if (!colon || strchr(colon, ']'))
		return reader_fail(reader, "write * for any address or any port, as in *:6379",
				   WORD " is not ADDRESS:PORTS", word);
	if (word[0] != '[' && strchr(word, ':') != colon)
		return reader_fail(reader, "put an IPv6 address in brackets, as in [::1]:6379",
				   WORD " has more than one colon", word);
	*colon = '\0';
	return parse_network(reader, &rule->network, word) && parse_ports(reader, rule, colon + 1);
}

static bool parse_program(struct rules_reader *reader, struct rule *rule, char *value)
{
	char *list = rule->program_list = text_format("%s", value);

	rule->programs = heap_take(list_length(value) * sizeof(*rule->programs));
	if (!have_memory(reader, list) || !have_memory(reader, rule->programs))
		return false;
	for (char *glob; (glob = program_glob_next(&list));) {
		const char *flaw = program_glob_flaw(glob);

		if (flaw)
			return reader_fail(reader,
					   "give names or globs alone, as in program=psql,redis-*",
					   "program " WORD " %s", glob, flaw);
		rule->programs[rule->program_count++] = glob;
	}
	return true;
}

static bool parse_peer(struct rules_reader *reader, struct rule *rule, char *list)
{
	rule->peers = heap_take(list_length(list) * sizeof(*rule->peers));
	if (!have_memory(reader, rule->peers))
		return false;
	for (const char *item; (item = strsep(&list, ","));)
		if (!parse_network(reader, &rule->peers[rule->peer_count++], item))
			return false;
	return true;
}

static bool parse_via(struct rules_reader *reader, struct rule *rule, char *value)
{
	static const char *const names[] = {[VIA_VERBS] = "verbs", [VIA_SHM] = "shm"};
	int via = word_index(value, names, ARRAY_SIZE(names));

	if (via < 0)
		return reader_fail(reader, "write via=verbs or via=shm, or leave it out for both",
				   "unknown transport " WORD, value);
	rule->route.via = (enum rule_via)via;
	return true;
}

/* A relative path starts at the rules file, since a program's directory may be anywhere. */
static bool parse_key(struct rules_reader *reader, struct rule *rule, char *value)
{
	const char *source = reader->rules->source, *slash = strrchr(source, '/');
	int directory = slash && value[0] != '/' ? (int)(slash + 1 - source) : 0;

	if (strcasecmp(value, "none") == 0) {
		rule->route.key_kind = KEY_NONE;
		return true;
	}
	if (rule->route.action == RULE_DIRECT)
		return reader_fail(reader, "use auto if peers must prove that they hold the key",
				   "direct cannot use a key");
	rule->route.names_key = true;
	rule->key_path = text_format("%.*s%s", directory, source, value);
	return have_memory(reader, rule->key_path);
}

static bool parse_cleartext(struct rules_reader *reader, struct rule *rule, char *value)
{
	static const char *const names[] = {"no", "yes"};
	int answer = word_index(value, names, ARRAY_SIZE(names));

	if (answer < 0)
		return reader_fail(reader, "write cleartext=yes, or leave it out",
				   "bad value " WORD ": cleartext= takes yes or no", value);
	if (!answer && rule->route.action == RULE_DIRECT)
		return reader_fail(reader, "use auto, which leaves encrypted connections on TCP",
				   "direct always bypasses IPsec and tunnels");
	rule->route.cleartext = answer;
	return true;
}

static bool parse_handshake(struct rules_reader *reader, struct rule *rule, char *value)
{
	static const char *const names[] = {[HANDSHAKE_FORK] = "fork", [HANDSHAKE_MPA] = "mpa"};
	int handshake = word_index(value, names, ARRAY_SIZE(names));

	if (handshake < 0)
		return reader_fail(reader, "write handshake=fork or handshake=mpa, or leave it out",
				   "unknown handshake " WORD, value);
	if (rule->route.action != RULE_DIRECT)
		return reader_fail(reader, "use direct for a peer that runs upstream's preload",
				   "only direct has a handshake");
	rule->route.handshake = (enum rule_handshake)handshake;
	return true;
}

/* The class is the number shifted left. Switches' manuals give it in decimal or hexadecimal. */
static bool parse_class(struct rules_reader *reader, struct rule *rule, const char *value,
			unsigned shift)
{
	unsigned most = UINT8_MAX >> shift;
	char *end;
	unsigned long number = strtoul(value, &end, strncasecmp(value, "0x", 2) ? 10 : 16);

	if (!isdigit((unsigned char)*value) || *end || number > most)
		return reader_fail(reader, "write a number, as in dscp=26, tos=104 or tos=0x68",
				   "bad value " WORD ": %s= takes 0 to %u", value,
				   shift ? "dscp" : "tos", most);
	if (rule->route.names_class)
		return reader_fail(reader, "keep one; tos is dscp times 4",
				   "tos= and dscp= set the same thing");
	rule->route.names_class = true;
	rule->route.traffic_class = (uint8_t)(number << shift);
	return true;
}

static bool parse_tos(struct rules_reader *reader, struct rule *rule, char *value)
{
	return parse_class(reader, rule, value, 0);
}

static bool parse_dscp(struct rules_reader *reader, struct rule *rule, char *value)
{
	return parse_class(reader, rule, value, ECN_BITS);
}

struct unit {
	const char *name;
	uint64_t scale;
};

static const struct unit size_units[] = {
	{"", 1},     {"b", 1},	   {"k", KIB}, {"kb", KIB}, {"kib", KIB}, {"m", MIB},
	{"mb", MIB}, {"mib", MIB}, {"g", GIB}, {"gb", GIB}, {"gib", GIB}, {0},
};

static const struct unit time_units[] = {
	{"ns", 1}, {"us", MICROSECOND}, {"ms", MILLISECOND}, {"s", SECOND}, {0},
};

struct rule_option {
	const char *name;
	bool (*parse)(struct rules_reader *reader, struct rule *rule, char *value);
	/* A quantity has these instead. */
	const struct unit *units;
	size_t field; /* in struct route */
	uint64_t least, most;
	const char *range;
};

static const struct rule_option options[] = {
	{"program", .parse = parse_program},
	{"peer", .parse = parse_peer},
	{"via", .parse = parse_via},
	{"key", .parse = parse_key},
	{"cleartext", .parse = parse_cleartext},
	{"tos", .parse = parse_tos},
	{"dscp", .parse = parse_dscp},
	{"handshake", .parse = parse_handshake},
	{"after", NULL, size_units, offsetof(struct route, after), 0, 1024 * GIB, "0 to 1024G"},
	{"buffer", NULL, size_units, offsetof(struct route, buffer), 4 * KIB, GIB, "4K to 1G"},
	{"spin", NULL, time_units, offsetof(struct route, spin), 0, SECOND, "0 to 1s"},
	{"timeout", NULL, time_units, offsetof(struct route, timeout), MILLISECOND, 3600 * SECOND,
	 "1ms to 3600s"},
};

static bool parse_quantity(struct rules_reader *reader, struct rule *rule,
			   const struct rule_option *option, const char *value)
{
	bool is_size = option->units == size_units;
	uint64_t number;
	const char *suffix = word_number(value, option->most, &number);

	for (const struct unit *unit = option->units; suffix && unit->name; unit++) {
		/* Zero is the same in every unit, so it needs none. */
		if (strcasecmp(suffix, unit->name) != 0 && (number || *suffix))
			continue;
		if (number > option->most / unit->scale || number * unit->scale < option->least)
			break;
		*(uint64_t *)((char *)&rule->route + option->field) = number * unit->scale;
		return true;
	}
	return reader_fail(reader,
			   is_size ? "write a whole number of bytes, or of K, M or G, as in 64K"
				   : "write a whole number with ns, us, ms or s, as in 50us",
			   "bad value " WORD ": %s= takes a %s from %s", value, option->name,
			   is_size ? "size" : "time, with its unit,", option->range);
}

static bool parse_option(struct rules_reader *reader, struct rule *rule, char *word, unsigned *seen)
{
	char *value = word;
	const char *name = strsep(&value, "=");

	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		const struct rule_option *option = &options[i];

		if (strcasecmp(name, option->name) != 0)
			continue;
		if (!value || !value[0])
			return reader_fail(reader, "write NAME=VALUE, with no spaces",
					   "%s= has no value", option->name);
		if (*seen & 1U << i)
			return reader_fail(reader,
					   "keep one; program= and peer= take lists with commas",
					   "%s= is given twice", option->name);
		*seen |= 1U << i;
		return option->parse ? option->parse(reader, rule, value)
				     : parse_quantity(reader, rule, option, value);
	}
	return reader_fail(reader,
			   "the options are program=, peer=, via=, key=, cleartext=, tos=, dscp=, "
			   "handshake=, after=, buffer=, spin= and timeout=",
			   "unknown option " WORD, name);
}

static char *join(const struct lines *line)
{
	size_t size = 1;

	for (size_t i = 0; i < line->count; i++)
		size += strlen(line->words[i]) + strlen(" \"\"");
	char *text = heap_take(size), *end = text;
	for (size_t i = 0; text && i < line->count; i++) {
		const char *quote = strpbrk(line->words[i], " \t#") ? "\"" : "";

		end += sprintf(end, "%s%s%s%s", i ? " " : "", quote, line->words[i], quote);
	}
	return text;
}

static bool parse_rule(struct rules_reader *reader, struct rule *rule, struct lines *line)
{
	static const char *const actions[] = {
		[RULE_TCP] = "tcp", [RULE_AUTO] = "auto", [RULE_DIRECT] = "direct"};
	static const char *const roles[] = {
		[ROLE_LISTEN] = "listen", [ROLE_CONNECT] = "connect", [ROLE_ANY] = "any"};
	char **words = line->words;
	unsigned seen = 0;

	if (line->flaw)
		return reader_fail(reader, SHAPE_HINT, "%s", line->flaw);
	int action = word_index(words[0], actions, ARRAY_SIZE(actions));
	if (action < 0)
		return reader_fail(
			reader,
			strcasecmp(words[0], "use") == 0
				? "`rspreload import` converts libsdp.conf and libvma.conf"
				: "the actions are auto, direct and tcp",
			"unknown action " WORD, words[0]);
	if (line->count < 2)
		return reader_fail(reader, SHAPE_HINT, "the role is missing");
	int role = word_index(words[1], roles, ARRAY_SIZE(roles));
	if (role < 0)
		return reader_fail(reader, "the roles are listen, connect and any",
				   "unknown role " WORD, words[1]);
	if (line->count < FIXED_WORDS)
		return reader_fail(reader, SHAPE_HINT, "ADDRESS:PORTS is missing");

	rule->route.action = (enum rule_action)action;
	rule->role = (enum rule_role)role;
	rule->text = join(line);
	if (!have_memory(reader, rule->text) || !parse_service(reader, rule, words[2]))
		return false;
	for (size_t i = FIXED_WORDS; i < line->count; i++)
		if (!parse_option(reader, rule, words[i], &seen))
			return false;
	return true;
}

static bool make_room(struct rules_reader *reader)
{
	struct rules *rules = reader->rules;

	if (rules->count < rules->capacity)
		return true;
	size_t capacity = rules->capacity ? 2 * rules->capacity : FIRST_CAPACITY;
	struct rule *list = heap_resize(rules->list, capacity * sizeof(*list));
	if (!have_memory(reader, list))
		return false;
	rules->list = list;
	rules->capacity = capacity;
	return true;
}

static bool is_for_program(const struct rule *rule, const char *program)
{
	for (size_t i = 0; program && i < rule->program_count; i++)
		if (fnmatch(rule->programs[i], program, 0) == 0)
			return true;
	return !program || !rule->program_count;
}

void reader_add_rule(struct rules_reader *reader, struct lines *line)
{
	struct rule rule = {
		.line = reader->line,
		.route = {.after = RULE_UNSET,
			  .buffer = RULE_UNSET,
			  .spin = RULE_UNSET,
			  .timeout = RULE_UNSET},
	};

	if (parse_rule(reader, &rule, line) && is_for_program(&rule, reader->program) &&
	    make_room(reader))
		reader->rules->list[reader->rules->count++] = rule;
	else
		rule_release(&rule);
}

void rule_release(struct rule *rule)
{
	heap_give(rule->ports);
	heap_give(rule->peers);
	heap_give(rule->programs);
	heap_give(rule->program_list);
	heap_give(rule->key_path);
	heap_give(rule->text);
}
