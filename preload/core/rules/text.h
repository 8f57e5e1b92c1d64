/* Reads small files that people edit, and splits them into lines of words. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/heap.h"

#define TEXT_MAX_BYTES ((size_t)1 << 20)
#define LINE_MAX_BYTES 4096
#define LINE_MAX_WORDS 32
#define DECIMAL_DIGITS "0123456789"

struct text {
	char *bytes; /* from the heap */
	size_t size;
	mode_t mode;
};

/* 0 or a negative error number. Only a regular file is opened, so this never waits. */
int text_read(struct text *text, const char *path);
const char *text_error(int error);

/* From the heap, or NULL. */
char *text_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct lines {
	const char *next, *end;
	bool semicolons;  /* a `;` ends a line too */
	unsigned number;  /* of the current line, from 1 */
	const char *flaw; /* why the current line has no words, or NULL */
	size_t count;
	char *words[LINE_MAX_WORDS];
	char storage[LINE_MAX_BYTES + 1];
};

void lines_start(struct lines *lines, const char *bytes, size_t size);

/* Moves to the next line that has words or a flaw. A comment (`#`) and a last `;` are dropped. */
bool lines_next(struct lines *lines);

/* The index of `word` in `names`, in any letter case, or -1. A name may be NULL. */
int word_index(const char *word, const char *const *names, size_t count);

/* Reads leading digits and returns what follows, or NULL if there are none or they pass `limit`. */
const char *word_number(const char *word, uint64_t limit, uint64_t *value);

size_t list_length(const char *list);
