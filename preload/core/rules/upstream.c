/* Upstream's preload_config: lines of PROGRAM DOMAIN TYPE PROTOCOL, whose matches are `direct`. */
#include <string.h>

#include "base/sys.h"
#include "core/rules/reader.h"

#define FIELDS 4

enum kinds {
	STREAMS = 1,
	DATAGRAMS = 2,
};

/* A bit for the name that `word` is, with or without a prefix; all bits for `*`; else 0. */
static unsigned choose(const char *word, const char *prefix, const char *const *names, size_t count)
{
	if (strcmp(word, "*") == 0)
		return ~0U;
	if (strncasecmp(word, prefix, strlen(prefix)) == 0)
		word += strlen(prefix);
	int index = word_index(word, names, count);
	return index < 0 ? 0 : 1U << index;
}

static bool parse_line(const struct lines *line, unsigned *families, unsigned *kinds)
{
	/* In the order of the bits of enum network_families and enum kinds. */
	static const char *const domains[] = {"inet", "inet6", "ib"};
	static const char *const types[] = {"stream", "dgram"};
	static const char *const protocols[] = {"tcp", "udp"};

	if (line->count < FIELDS)
		return false;
	unsigned domain = choose(line->words[1], "af_", domains, ARRAY_SIZE(domains)) |
			  choose(line->words[1], "pf_", domains, ARRAY_SIZE(domains));
	unsigned type = choose(line->words[2], "sock_", types, ARRAY_SIZE(types));
	unsigned protocol = choose(line->words[3], "ipproto_", protocols, ARRAY_SIZE(protocols));
	if (strcmp(line->words[3], "0") == 0)
		protocol = type;
	*families = domain & NETWORK_ANY;
	*kinds = type & protocol;
	return domain && type && protocol;
}

static bool names_program(const char *prefix, const char *program)
{
	return !program || strcmp(prefix, "*") == 0 ||
	       strncasecmp(program, prefix, strlen(prefix)) == 0;
}

static void route_directly(struct rules_reader *reader, unsigned families, unsigned kinds)
{
	static const char *const texts[] = {
		[NETWORK_V4] = "direct any 0.0.0.0/0:*",
		[NETWORK_V6] = "direct any [::/0]:*",
		[NETWORK_ANY] = "direct any *:*",
	};
	unsigned routed = 0;
	struct lines *rule = &reader->files.lines;

	if (kinds & DATAGRAMS)
		reader->rules->datagram_families |= families;
	for (size_t i = 0; i < reader->rules->count; i++)
		routed |= reader->rules->list[i].network.families;
	families &= ~routed;
	if (!(kinds & STREAMS) || !families)
		return;
	lines_start(rule, texts[families], strlen(texts[families]));
	lines_next(rule);
	reader_add_rule(reader, rule);
}

void reader_add_upstream(struct rules_reader *reader, struct lines *lines)
{
	bool any_valid = false;

	while (lines_next(lines)) {
		unsigned families, kinds;

		reader->line = lines->number;
		if (lines->flaw) {
			reader_fail(reader, "mend or remove the line", "%s", lines->flaw);
		} else if (!parse_line(lines, &families, &kinds)) {
			reader->report(reader, &(struct rule_problem){
						       false, reader->rules->source, reader->line,
						       "the line is not valid, and is skipped",
						       "write PROGRAM DOMAIN TYPE PROTOCOL"});
		} else {
			any_valid = true;
			if (names_program(lines->words[0], reader->program))
				route_directly(reader, families, kinds);
		}
	}
	reader->line = 0;
	if (!any_valid)
		route_directly(reader, NETWORK_ANY, STREAMS | DATAGRAMS);
}
