/* What the subcommands share. */
#pragma once

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/clock.h"
#include "command/output.h"
#include "core/rules/reader.h"

#define EXIT_USAGE 2
#define MOST_OPTIONS 6

struct command {
	const char *name, *arguments, *purpose, *help;
	int (*run)(void);
	const char *options[MOST_OPTIONS]; /* long names, with "=" after those that take a value */
	bool has_command_line;		   /* options end at the first operand */
};

extern const struct command run_command, status_command, check_command, explain_command,
	doctor_command, probe_command, keygen_command, import_command, off_command, on_command,
	reload_command, survey_command, compare_command, capture_command, *chosen;

/* All the values that an option was given; or only the last, or NULL. A flag's value is "". */
strings option_values(const char *name);
const char *option(const char *name);

/* The rest leave with a usage error if the words are not as they should be. */

/* The operands, with NULL after them. */
char **operands(int least, int most);
pid_t pid_operand(const char *word);
uint16_t port_operand(const char *word);
/* The value of --seconds, or else `usual`, in nanoseconds. */
uint64_t duration_option(uint64_t usual);
_Noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The last signal that was caught, or 0. The flags are sigaction()'s. */
extern volatile sig_atomic_t interruption;
void catch_signal(int number, int flags);

void raise_descriptor_limit(void);

/* Closes a descriptor, which may be negative, at the end of its block. Keeps errno. */
#define CLOSED __attribute__((cleanup(close_variable)))

static inline void close_variable(const int *fd)
{
	if (*fd >= 0)
		sys_close(*fd);
}

/* An order for sorting: by host, and then by port. */
static inline int compare_addresses(const struct address *a, const struct address *b)
{
	return memcmp(&a->host, &b->host, sizeof(a->host)) ?: ORDER(a->port, b->port);
}

static inline bool has_prefix(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}
