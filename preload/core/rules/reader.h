/* How rules are read and held: for this folder, the command and the fuzzer. */
#pragma once

#include "core/rules/files.h"
#include "core/rules/network.h"
#include "core/rules/rules.h"

#define RULES_MAX 10000
#define RULES_VARIABLE "RSPRELOAD_RULES"
#define CONFIG_VARIABLE "RSPRELOAD_CONFIG"
/* The entries of a bundle that are not files start with =. The two variables are there too. */
#define PROGRAM_ENTRY "=program"
#define SETTINGS_ENTRY "=settings"
#define UPSTREAM_FILE "preload_config"
#define BUILT_IN_SOURCE "(built-in)"
#define DEFAULT_RULE "auto any *:*"

struct port_range {
	uint16_t first, last;
};

struct rule {
	unsigned line;
	enum rule_role role;
	struct network network;
	struct port_range *ports;
	struct network *peers;
	size_t port_count, peer_count, program_count;
	char **programs; /* globs, which point into `program_list` */
	char *program_list;
	char *key_path; /* the key file that the rule names or uses, or NULL */
	char *text;	/* the rule's words, for showing */
	/* The same but for names_peers, which depends on the connection. */
	struct route route, route_naming_peers;
};

struct rules {
	struct bundle bundle; /* what they were read from */
	struct rule *list;
	size_t count, capacity;
	unsigned actions;	    /* a bit for each enum rule_action in use */
	unsigned datagram_families; /* enum network_families */
	bool first_takes_all;
	char source[]; /* a path or a variable's name */
};

struct rule_problem {
	bool is_error;
	const char *source;
	unsigned line; /* 0 for the source as a whole */
	const char *cause, *hint;
};

/* The caller zeroes it and fills in the first group. */
struct rules_reader {
	const char *program; /* other programs' rules are checked but dropped; NULL keeps all */
	const char *settings_dir; /* NULL leaves every key unread */
	void (*report)(struct rules_reader *reader, const struct rule_problem *problem);
	bool only_shows; /* a key that a bundle hides counts as good */
	struct files files;

	unsigned errors;
	struct rules *rules;
	unsigned line;
	struct lines lines;
	char path[PATH_MAX];
};

/* Each reports every problem, and returns the rules that were sound. Only memory can give NULL. */
struct rules *rules_read_usual(struct rules_reader *reader);
/* The same, with these for the values of the two variables. */
struct rules *rules_read_first(struct rules_reader *reader, const char *text, const char *named);
struct rules *rules_read_file(struct rules_reader *reader, const char *path);
struct rules *rules_read_string(struct rules_reader *reader, const char *source, const char *text);

/*
 * Reads for the program and with the settings that a bundle names: `files.instead` if the reader
 * has that, and else `files.earlier`, whose files are then read from the disk anew.
 */
struct rules *rules_read_again(struct rules_reader *reader);

/* The bytes of the file `source`, whose name tells whether it is upstream's preload_config. */
struct rules *rules_read_bytes(struct rules_reader *reader, const char *source, const char *bytes,
			       size_t size);

/* Afterwards they match nothing. */
void rules_clear(struct rules *rules);
void rules_free(struct rules *rules);

/* As rules_match(), but gives the rule. */
const struct rule *rules_find(const struct rules *rules, enum rule_role role,
			      const struct address *service, const struct address *peer);

/*
 * One member of a list of ports. NULL, or what is wrong. Names come from /etc/services by way of
 * `files`, since getservbyname() would load NSS modules into the program.
 */
const char *port_range_parse(struct port_range *range, const char *text, struct files *files);

/* The rest is for the two grammars. */

/* Cuts the first glob off `*list`, as strsep() does, without the blanks around it. */
char *program_glob_next(char **list);

/* What shows that `glob` was meant as something else, or NULL. */
const char *program_glob_flaw(const char *glob);

/* Reports an error at the current line, and returns false. */
bool reader_fail(struct rules_reader *reader, const char *hint, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* Parses a line of our own grammar and adds the rule. */
void reader_add_rule(struct rules_reader *reader, struct lines *line);
void reader_add_upstream(struct rules_reader *reader, struct lines *lines);

void rule_release(struct rule *rule);
