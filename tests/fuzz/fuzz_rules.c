/* Reads the input in each of the forms that rules take, and matches against the result. */
#include <stdlib.h>
#include <string.h>

#include "core/rules/reader.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
	if (!condition)
		abort();
}

static void take_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	require(strlen(problem->cause) && strlen(problem->hint) && strlen(problem->source));
}

/* A rule's own first address and port must meet it, or one before it. */
static void probe(struct rules *rules)
{
	for (const struct rule *rule = rules->list; rule && rule < rules->list + rules->count;
	     rule++) {
		struct address service = {.host = rule->network.host, .port = rule->ports[0].last};

		if (network_has(&rule->network, &service)) {
			const struct rule *found = rules_find(rules, rule->role, &service, NULL);

			require(found && found <= rule);
		}
		rules_match(rules, ROLE_CONNECT, &service, &service);
	}
	rules_free(rules);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct rules_reader reader = {.program = "redis-server", .report = take_problem};
	char *string = strndup((const char *)data, size);

	probe(rules_read_bytes(&reader, "/etc/rules.conf", (const char *)data, size));
	probe(rules_read_bytes(&reader, "/etc/preload_config", (const char *)data, size));
	probe(rules_read_string(&reader, RULES_VARIABLE, string));
	free(string);
	/* Another process may have written anything as its bundle. */
	reader.files.instead = &(struct bundle){(char *)data, size};
	probe(rules_read_again(&reader));
	return 0;
}
