/* Chooses the subcommand, and parses its arguments. */
#include <getopt.h>
#include <locale.h>
#include <sys/resource.h>

#include "command/command.h"

#define MOST_SECONDS 86400

static const struct command *const commands[] = {
	&survey_command, &run_command,	 &status_command, &compare_command, &capture_command,
	&off_command,	 &on_command,	 &reload_command, &check_command,   &explain_command,
	&doctor_command, &probe_command, &keygen_command, &import_command,
};

const struct command *chosen;
static struct option options[MOST_OPTIONS + 1];
static strings values[MOST_OPTIONS];
static ARRAY_OF(char *) rest;

volatile sig_atomic_t interruption;

static void print_overview(FILE *to)
{
	fputs("Usage: rspreload COMMAND [ARGUMENT]...\n"
	      "Runs TCP programs over RDMA or shared memory, and shows what they use.\n\n",
	      to);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(to, "  %-9s%s\n", commands[i]->name, commands[i]->purpose);
	fputs("\n`rspreload COMMAND --help` says more; `rspreload --version` gives the version.\n"
	      "The exit status is 0 for success, 1 for a failure or a finding, 2 for bad usage.\n",
	      to);
}

static int flushed(int status)
{
	if (fflush(stdout) || ferror(stdout))
		fail("cannot write the output: %s", strerror(errno));
	return status;
}

void usage_error(const char *format, ...)
{
	complain("%s", FORMATTED_ARGUMENTS(format));
	if (chosen)
		fprintf(stderr, "Usage: rspreload %s %s\n", chosen->name, chosen->arguments);
	else
		print_overview(stderr);
	exit(EXIT_USAGE);
}

static bool asks_for_help(const char *word)
{
	return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static _Noreturn void answer_unknown_option(const char *word)
{
	if (asks_for_help(word)) {
		printf("Usage: rspreload %s %s\n%s.\n\n%s", chosen->name, chosen->arguments,
		       chosen->purpose, chosen->help);
		exit(flushed(EXIT_SUCCESS));
	}
	if (optopt && !has_prefix(word, "--"))
		usage_error("unknown option -%c", optopt);
	usage_error("unknown option %s", word);
}

static void parse(int argc, char **argv)
{
	const char *manner = chosen->has_command_line ? "+:" : ":";

	for (int i = 0; i < MOST_OPTIONS && chosen->options[i]; i++) {
		const char *name = chosen->options[i];
		int length = (int)strcspn(name, "=");

		options[i] =
			(struct option){formatted("%.*s", length, name),
					name[length] ? required_argument : no_argument, NULL, i};
	}
	for (int found; (found = getopt_long(argc, argv, manner, options, NULL)) != -1;) {
		if (found == ':')
			usage_error("%s needs a value", argv[optind - 1]);
		if (found == '?')
			answer_unknown_option(argv[optind - 1]);
		APPEND(values[found], optarg ?: "");
	}
	rest.items = argv + optind;
	rest.count = (size_t)(argc - optind);
}

strings option_values(const char *name)
{
	for (size_t i = 0; options[i].name; i++)
		if (strcmp(options[i].name, name) == 0)
			return values[i];
	return (strings){0};
}

const char *option(const char *name)
{
	strings all = option_values(name);

	return all.count ? all.items[all.count - 1] : NULL;
}

char **operands(int least, int most)
{
	if (rest.count < (size_t)least)
		usage_error("an argument is missing");
	if (rest.count > (size_t)most)
		usage_error("unexpected argument '%s'", rest.items[most]);
	return rest.items;
}

static uint64_t number_operand(const char *word, uint64_t most, const char *kind)
{
	uint64_t number;
	const char *end = word_number(word, most, &number);

	if (!end || *end || !number)
		usage_error("'%s' is not a %s", word, kind);
	return number;
}

pid_t pid_operand(const char *word)
{
	return (pid_t)number_operand(word, INT_MAX, "process id");
}

uint16_t port_operand(const char *word)
{
	return (uint16_t)number_operand(word, UINT16_MAX, "port number");
}

uint64_t duration_option(uint64_t usual)
{
	const char *word = option("seconds"), *kind = "number of seconds from 1 to 86400";

	return word ? number_operand(word, MOST_SECONDS, kind) * SECOND : usual;
}

static void note_interruption(int number)
{
	interruption = number;
}

void catch_signal(int number, int flags)
{
	sigaction(number, &(struct sigaction){.sa_handler = note_interruption, .sa_flags = flags},
		  NULL);
}

void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

int main(int argc, char **argv)
{
	setlocale(LC_CTYPE, "C.UTF-8");
	if (argc < 2)
		usage_error("a command is missing");
	if (asks_for_help(argv[1]) || strcmp(argv[1], "help") == 0) {
		print_overview(stdout);
		return flushed(EXIT_SUCCESS);
	}
	if (strcmp(argv[1], "--version") == 0) {
		puts("rspreload " PROJECT_VERSION);
		return flushed(EXIT_SUCCESS);
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (strcmp(argv[1], commands[i]->name) == 0)
			chosen = commands[i];
	if (!chosen)
		usage_error("unknown command '%s'", argv[1]);
	parse(argc - 1, argv + 1);
	return flushed(chosen->run());
}
