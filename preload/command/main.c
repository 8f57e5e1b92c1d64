/* Chooses the subcommand, and parses what is common to their arguments. */
#include <limits.h>
#include <locale.h>
#include <string.h>

#include "base/sys.h"
#include "command/command.h"

static const struct command *const commands[] = {
	&survey_command, &run_command,	 &status_command, &compare_command, &capture_command,
	&off_command,	 &on_command,	 &reload_command, &check_command,   &explain_command,
	&doctor_command, &probe_command, &keygen_command, &import_command,
};

static const struct command *chosen;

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
	if (fflush(stdout) == 0 && !ferror(stdout))
		return status;
	complain("cannot write the output: %s", strerror(errno));
	return EXIT_FAILURE;
}

void usage_error(const char *format, ...)
{
	FREED char *cause = FORMATTED_ARGUMENTS(format);

	complain("%s", cause);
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

int next_option(int argc, char **argv, const struct option *options, bool in_order)
{
	int option = getopt_long(argc, argv, in_order ? "+:" : ":", options, NULL);
	const char *word = argv[optind - 1];

	if (option == ':')
		usage_error("%s needs a value", word);
	if (option != '?')
		return option;
	if (!asks_for_help(word)) {
		if (optopt && strncmp(word, "--", 2) != 0)
			usage_error("unknown option -%c", optopt);
		usage_error("unknown option %s", word);
	}
	printf("Usage: rspreload %s %s\n%s.\n\n%s", chosen->name, chosen->arguments,
	       chosen->purpose, chosen->help);
	exit(flushed(EXIT_SUCCESS));
}

void take_no_options(int argc, char **argv)
{
	next_option(argc, argv, (const struct option[]){{0}}, false);
}

void expect_operands(int argc, char **argv, int least, int most)
{
	if (argc - optind < least)
		usage_error("an argument is missing");
	if (argc - optind > most)
		usage_error("unexpected argument '%s'", argv[optind + most]);
}

int number_operand(const char *word, int most, const char *kind)
{
	uint64_t number;
	const char *rest = word_number(word, (uint64_t)most, &number);

	if (!rest || *rest || !number)
		usage_error("'%s' is not a %s", word, kind);
	return (int)number;
}

const char *setting(const char *name, const char *usual)
{
	const char *value = getenv(name);

	return value ? value : usual;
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
	return flushed(chosen->run(argc - 1, argv + 1));
}
