/* rspreload import: the `use` lines of libsdp.conf, libvma.conf and libxlio.conf as our rules. */
#include <fnmatch.h>

#include "command/command.h"

static const char *path;
static struct lines line;
static const char *program = "*"; /* from libvma's last application-id; NULL after a bad one */
static unsigned understood, lost;
static unsigned settled_roles; /* those in which a rule has taken every connection */

/* Whether a word of the line matches one of the globs, which have a bar between them. */
static bool word_is(size_t index, const char *globs)
{
	return fnmatch(formatted("@(%s)", globs), line.words[index], FNM_EXTMATCH | FNM_CASEFOLD) ==
	       0;
}

static void note(const char *text)
{
	say(stderr, "%s:%u: %s", path, line.number, text);
	say(stdout, "# line %u: %s", line.number, text);
}

static void lose(const char *cause)
{
	lost++;
	note(formatted("not carried over: %s", cause));
}

static void lose_bad_rule(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	lose(problem->cause);
}

static bool takes_all(const struct rule *rule)
{
	return rule->network.families == NETWORK_ANY && !rule->program_count &&
	       rule->ports[0].first <= 1 && rule->ports[0].last == UINT16_MAX;
}

/* The rule is printed only if our own reader takes it. */
static void emit(bool stays_on_tcp, bool listens, const char *programs, const char *service)
{
	static struct rules_reader reader = {.report = lose_bad_rule};
	const char *colon = strrchr(service, ':');

	if (service[0] != '[' && strchr(service, ':') != colon)
		service = formatted("[%.*s]%s", (int)(colon - service), service, colon);
	const char *text = formatted("%s %s \"%s\"", stays_on_tcp ? "tcp" : "auto",
				     listens ? "listen" : "connect", service);
	if (strcmp(programs, "*") != 0)
		text = formatted("%s \"program=%s\"", text, programs);
	struct rules *rules = allocated(rules_read_bytes(&reader, "", text, strlen(text)));
	if (rules->count) {
		say(stdout, "%s", rules->list[0].text);
		understood++;
		if (takes_all(&rules->list[0]))
			settled_roles |= rules->list[0].role;
	}
	rules_free(rules);
}

/* use sdp|tcp|both server|client PROGRAM ADDRESS:PORTS */
static void use_sdp(void)
{
	if (line.count != 5 || !word_is(2, "server|listen|client|connect")) {
		lose("expected use sdp|tcp|both server|client PROGRAM ADDRESS:PORTS");
		return;
	}
	if (word_is(1, "sdp"))
		note("unlike sdp, auto serves plain TCP peers too");
	emit(word_is(1, "tcp"), word_is(2, "server|listen"), line.words[3], line.words[4]);
}

/* use vma|xlio|os tcp_server|tcp_client ADDRESS:PORTS[:LOCAL_ADDRESS:LOCAL_PORTS] */
static void use_vma(void)
{
	if (word_is(2, "udp_*")) {
		lose("the rules are for TCP, and UDP stays with the kernel");
		understood++;
		return;
	}
	if (line.count != 4 || !word_is(2, "tcp_server|tcp_client")) {
		lose("expected use vma|xlio|os tcp_server|tcp_client ADDRESS:PORTS");
		return;
	}
	char *service = line.words[3],
	     *address_end = strchr(service, service[0] == '[' ? ']' : ':');
	char *ports = address_end ? strchr(address_end, ':') : NULL;
	char *local = ports && ports != service ? strchr(ports + 1, ':') : NULL;
	if (local && strcmp(local, ":*:*") != 0) {
		lose("a rule cannot name a second address and port");
		understood++;
		/* The last rule must not move what this line kept with the kernel. */
		if (!word_is(1, "os"))
			return;
		note("so this keeps all that the first pair names on TCP");
	}
	if (local)
		*local = '\0';
	if (program)
		emit(word_is(1, "os"), word_is(2, "tcp_server"), program, service);
	else
		lose("the application-id above is bad");
}

static void choose_application(void)
{
	program = line.count == 3 ? formatted("%s", line.words[1]) : NULL;
	if (!program)
		lose("expected application-id PROGRAM ID");
	else if (strcmp(line.words[2], "*") != 0)
		note("the id is dropped: the next rules hold for every run of the program");
}

static void convert(void)
{
	if (line.flaw)
		lose(line.flaw);
	else if (word_is(0, "log"))
		note("logging is set by RSPRELOAD_LOG and RSPRELOAD_LOG_FILE instead");
	else if (word_is(0, "application-id"))
		choose_application();
	else if (!word_is(0, "use") || line.count < 3)
		lose("it is not a whole use, application-id or log line");
	else if (word_is(1, "sdp|tcp|both"))
		use_sdp();
	else if (word_is(1, "vma|xlio|os"))
		use_vma();
	else
		lose("the transport is none of sdp, tcp, both, vma, xlio and os");
}

static int import(void)
{
	struct text text;

	path = operands(1, 1)[0];
	int error = text_read(&text, path);
	if (error)
		fail("cannot read %s: %s", path, text_error(error));
	for (lines_start(&line, text.bytes, text.size); lines_next(&line);)
		convert();
	if (lost && !understood)
		complain("%s gave no rule", path);
	else if (settled_roles != ROLE_ANY)
		puts("# As in the old file, what no line names is accelerated.\n" DEFAULT_RULE);
	return lost ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command import_command = {
	"import", "FILE", "Turn a libsdp.conf, libvma.conf or libxlio.conf into rules",
	"The rules go to standard output. What could not be carried over is named on standard\n"
	"error and in comments, and makes the exit status 1.\n",
	.run = import};
