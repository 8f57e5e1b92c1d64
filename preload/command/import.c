/* rspreload import: the `use` lines of libsdp.conf, libvma.conf and libxlio.conf as our rules. */
#include <string.h>

#include "base/sys.h"
#include "command/command.h"

#define is_one_of(word, ...)                                                                       \
	(word_index(word, (const char *const[]){__VA_ARGS__},                                      \
		    ARRAY_SIZE(((const char *const[]){__VA_ARGS__}))) >= 0)

struct import {
	struct rules_reader reader; /* tries each rule before it is printed */
	const char *path;
	struct lines line;
	char *program; /* from libvma's last application-id; NULL after a bad one */
	unsigned understood, lost;
	unsigned settled_roles; /* those in which a rule has taken every connection */
};

static void note(struct import *import, const char *text)
{
	say(stderr, "%s:%u: %s", import->path, import->line.number, text);
	say(stdout, "# line %u: %s", import->line.number, text);
}

static void lose(struct import *import, const char *cause)
{
	FREED char *text = formatted("not carried over: %s", cause);

	import->lost++;
	note(import, text);
}

static void lose_bad_rule(struct rules_reader *reader, const struct rule_problem *problem)
{
	lose(container_of(reader, struct import, reader), problem->cause);
}

static bool takes_all(const struct rule *rule)
{
	return rule->network.families == NETWORK_ANY && !rule->program_count &&
	       rule->ports[0].first <= 1 && rule->ports[0].last == UINT16_MAX;
}

static void emit(struct import *import, const char *action, const char *role, const char *program,
		 const char *service)
{
	const char *colon = strrchr(service, ':');
	bool bare_v6 = service[0] != '[' && strchr(service, ':') != colon;
	FREED char *address =
		bare_v6 ? formatted("[%.*s]%s", (int)(colon - service), service, colon)
			: formatted("%s", service);
	FREED char *text =
		strcmp(program, "*") == 0
			? formatted("%s %s \"%s\"", action, role, address)
			: formatted("%s %s \"%s\" \"program=%s\"", action, role, address, program);
	struct rules *rules = allocated(rules_read_bytes(&import->reader, "", text, strlen(text)));

	if (rules->count) {
		say(stdout, "%s", rules->list[0].text);
		import->understood++;
		if (takes_all(&rules->list[0]))
			import->settled_roles |= rules->list[0].role;
	}
	rules_free(rules);
}

/* use sdp|tcp|both server|client PROGRAM ADDRESS:PORTS */
static void use_sdp(struct import *import, char **words)
{
	bool listens = is_one_of(words[2], "server", "listen");

	if (import->line.count != 5 || (!listens && !is_one_of(words[2], "client", "connect"))) {
		lose(import, "expected use sdp|tcp|both server|client PROGRAM ADDRESS:PORTS");
		return;
	}
	if (is_one_of(words[1], "sdp"))
		note(import, "unlike sdp, auto serves plain TCP peers too");
	emit(import, is_one_of(words[1], "tcp") ? "tcp" : "auto", listens ? "listen" : "connect",
	     words[3], words[4]);
}

/* use vma|xlio|os tcp_server|tcp_client ADDRESS:PORTS[:LOCAL_ADDRESS:LOCAL_PORTS] */
static void use_vma(struct import *import, char **words)
{
	if (strncasecmp(words[2], "udp_", strlen("udp_")) == 0) {
		lose(import, "the rules are for TCP, and UDP stays with the kernel");
		import->understood++;
		return;
	}
	if (import->line.count != 4 || !is_one_of(words[2], "tcp_server", "tcp_client")) {
		lose(import, "expected use vma|xlio|os tcp_server|tcp_client ADDRESS:PORTS");
		return;
	}
	char *address_end = strchr(words[3], words[3][0] == '[' ? ']' : ':');
	char *ports = address_end ? strchr(address_end, ':') : NULL;
	char *local = ports && ports != words[3] ? strchr(ports + 1, ':') : NULL;
	if (local && strcmp(local, ":*:*") != 0) {
		lose(import, "a rule cannot name a second address and port");
		import->understood++;
		/* The last rule must not move what this line kept with the kernel. */
		if (!is_one_of(words[1], "os"))
			return;
		note(import, "so this keeps all that the first pair names on TCP");
	}
	if (local)
		*local = '\0';
	if (import->program)
		emit(import, is_one_of(words[1], "os") ? "tcp" : "auto",
		     is_one_of(words[2], "tcp_server") ? "listen" : "connect", import->program,
		     words[3]);
	else
		lose(import, "the application-id above is bad");
}

static void choose_application(struct import *import, char **words)
{
	free(import->program);
	import->program = import->line.count == 3 ? formatted("%s", words[1]) : NULL;
	if (!import->program)
		lose(import, "expected application-id PROGRAM ID");
	else if (strcmp(words[2], "*") != 0)
		note(import, "the id is dropped: the next rules hold for every run of the program");
}

static void convert(struct import *import)
{
	char **words = import->line.words;

	if (import->line.flaw)
		lose(import, import->line.flaw);
	else if (is_one_of(words[0], "log"))
		note(import, "logging is set by RSPRELOAD_LOG and RSPRELOAD_LOG_FILE instead");
	else if (is_one_of(words[0], "application-id"))
		choose_application(import, words);
	else if (!is_one_of(words[0], "use") || import->line.count < 3)
		lose(import, "it is not a whole use, application-id or log line");
	else if (is_one_of(words[1], "sdp", "tcp", "both"))
		use_sdp(import, words);
	else if (is_one_of(words[1], "vma", "xlio", "os"))
		use_vma(import, words);
	else
		lose(import, "the transport is none of sdp, tcp, both, vma, xlio and os");
}

static int import_file(int argc, char **argv)
{
	struct text text;

	take_no_options(argc, argv);
	expect_operands(argc, argv, 1, 1);
	struct import import = {.reader.report = lose_bad_rule, .path = argv[optind]};
	int error = text_read(&text, import.path);
	if (error) {
		complain("cannot read %s: %s", import.path, text_error(error));
		return EXIT_FAILURE;
	}
	import.program = formatted("*");
	for (lines_start(&import.line, text.bytes, text.size); lines_next(&import.line);)
		convert(&import);
	if (import.lost && !import.understood)
		complain("%s gave no rule", import.path);
	else if (import.settled_roles != ROLE_ANY)
		puts("# As in the old file, what no line names is accelerated.\n" DEFAULT_RULE);
	free(import.program);
	heap_give(text.bytes);
	return import.lost ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command import_command = {
	"import", "FILE", "Turn a libsdp.conf, libvma.conf or libxlio.conf into rules",
	"The rules go to standard output. What could not be carried over is named on standard\n"
	"error and in comments, and makes the exit status 1.\n",
	import_file};
