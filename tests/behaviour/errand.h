/* What the new holder of a socket does to show that nothing was lost. It needs no Check. */
#pragma once

#include <sys/types.h>

#include "support/seeded.h"

/* What it writes to `report`, at the pause and at the end. */
#define ERRAND_PAUSED 'p'
#define ERRAND_DONE 'd'

/*
 * Read `unread` bytes, write `to_write`, report, read `later` bytes, and meet the `ending`: 0 for
 * end of file, or an error number.
 */
struct errand {
	int fd, report;
	struct seeded out, in;
	size_t unread, to_write, later;
	int ending;
};

struct mover {
	ssize_t (*read)(int fd, void *bytes, size_t size);
	ssize_t (*write)(int fd, const void *bytes, size_t size);
};

extern const struct mover through_libc;

/* Returns an exit status, and explains a failure on standard error. */
int errand_run(const struct errand *errand, const struct mover *mover);

/* As an argument for the `holder` program. The text is static. */
char *errand_to_text(const struct errand *errand);
struct errand errand_from_text(const char *text);
