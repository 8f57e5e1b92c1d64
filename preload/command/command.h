/* What the subcommands share. */
#pragma once

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>

#include "base/clock.h"
#include "core/rules/reader.h"

#define EXIT_USAGE 2

struct command {
	const char *name, *arguments, *purpose, *help;
	/* argv[0] is the subcommand's name. */
	int (*run)(int argc, char **argv);
};

extern const struct command run_command, status_command, check_command, explain_command,
	doctor_command, probe_command, keygen_command, import_command, off_command, on_command,
	reload_command, survey_command, compare_command, capture_command;

/* getopt_long() that deals with --help and bad options itself. `in_order` stops at an operand. */
int next_option(int argc, char **argv, const struct option *options, bool in_order);

/* For a subcommand without options. */
void take_no_options(int argc, char **argv);

/* Leaves with a usage error unless the count of operands is in the range. */
void expect_operands(int argc, char **argv, int least, int most);

/* From 1 to `most`, or a usage error. */
int number_operand(const char *word, int most, const char *kind);
#define pid_operand(word) number_operand(word, INT_MAX, "process id")
#define port_operand(word) ((uint16_t)number_operand(word, UINT16_MAX, "port number"))

/* The value of --seconds, in nanoseconds. */
#define MOST_SECONDS 86400
#define seconds_operand(word)                                                                      \
	(number_operand(word, MOST_SECONDS, "number of seconds from 1 to 86400") * SECOND)

/* An environment variable's value, or `usual` if it is unset. */
const char *setting(const char *name, const char *usual);

_Noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Returns the length of the UTF-8 character at `text`, or 0 if there is none. */
int read_character(const char *text, wchar_t *character);

/* Prints a line. Much of it is other people's, so controls and what is not UTF-8 are escaped. */
void say(FILE *to, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define complain(...) say(stderr, "rspreload: " __VA_ARGS__)

/* Rewrites one short line on standard error, if that is a terminal. say() erases it. */
void show_progress(const char *format, ...) __attribute__((format(printf, 1, 2)));
void erase_progress(void);

/* Frees a variable's memory when it goes out of scope. */
#define FREED __attribute__((cleanup(free_variable)))

static inline void free_variable(void *variable)
{
	free(*(void **)variable);
}

/* These leave the program if memory runs out. */
void *allocated(void *memory);
char *formatted(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Arrays from malloc(), which are NULL while empty. with_room() is in table_view.h. */
#define APPEND(array, count, item)                                                                 \
	((array) = with_room(array, count, sizeof(*(array))), (array)[(count)++] = (item))
#define SORT(array, count, order) ((count) ? qsort(array, count, sizeof(*(array)), order) : (void)0)
#define SEARCH(key, array, count, order)                                                           \
	((count) ? bsearch(key, array, count, sizeof(*(array)), order) : NULL)
/* What such an order returns for two numbers. */
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

char *format_list(const char *format, va_list arguments);

/* In a function that takes `format` and more, as printf() does: the text, from malloc(). */
#define FORMATTED_ARGUMENTS(format)                                                                \
	({                                                                                         \
		va_list list;                                                                      \
		va_start(list, format);                                                            \
		char *whole = format_list(format, list);                                           \
		va_end(list);                                                                      \
		whole;                                                                             \
	})

/* A rules_reader's `report` that prints to standard error. */
void print_problem(struct rules_reader *reader, const struct rule_problem *problem);

/* Open to all, whatever the umask, because every program looks there. */
void make_settings_dir(void);

/* What keeps other users from these rules, or with NULL from the settings' folder; or NULL. */
char *closed_to_others(const struct rules *rules);
#define OPEN_TO_OTHERS                                                                             \
	"make the file readable with `chmod o+r`, and its folders open with `chmod o+x`"

/* Reads `path`, or with NULL what a program would. */
struct rules *read_rules(struct rules_reader *reader, const char *path);
