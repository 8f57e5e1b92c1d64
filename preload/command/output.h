/* Text and JSON. Much of what is printed comes from other programs, and may hold any bytes. */
#pragma once

#include <math.h>
#include <stdio.h>

#include "base/address.h"
#include "command/memory.h"

typedef ARRAY_OF(const char *) strings;

/* Prints a line, with controls and what is not UTF-8 escaped. */
void say(FILE *to, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define complain(...) say(stderr, "rspreload: " __VA_ARGS__)
#define fail(...) (complain(__VA_ARGS__), exit(EXIT_FAILURE))

/* Rewrites one short line on standard error, if that is a terminal. say() erases it. */
void show_progress(const char *format, ...) __attribute__((format(printf, 1, 2)));
void erase_progress(void);

/* Such as "512" or "1.5M". */
const char *size_text(uint64_t bytes);
const char *address_text(const struct address *address);
/* Such as "1 rule" or "2 processes". */
const char *counted(size_t count, const char *noun);
const char *joined(strings parts, const char *separator);

/* As a string of JSON. For printable ASCII, that is also how Prometheus quotes. */
void print_quoted(const char *text);

/*
 * One line of JSON on standard output. Each call gives a member, or with a NULL `name` an element.
 * A NULL text and an UNKNOWN number are null.
 */
void json_open(const char *name, char bracket);
void json_close(char bracket);
void json_text(const char *name, const char *text);
void json_flag(const char *name, bool value);
void json_number(const char *name, long double value, int decimals);
void json_literal(const char *name, const char *literal);
#define UNKNOWN ((long double)NAN)
