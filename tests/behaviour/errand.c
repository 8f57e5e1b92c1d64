#include "errand.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PIECE 5000

const struct mover through_libc = {read, write};

static int complain(const char *step, ssize_t result)
{
	fprintf(stderr, "the errand failed at %s: %zd, %s\n", step, result,
		result < 0 ? strerror(errno) : "no error");
	return EXIT_FAILURE;
}

static int take(struct errand *errand, const struct mover *mover, size_t size)
{
	char piece[PIECE];

	while (size) {
		ssize_t moved = mover->read(errand->fd, piece, size < PIECE ? size : PIECE);

		if (moved <= 0)
			return complain("reading", moved);
		if (seeded_match(errand->in, piece, (size_t)moved) != (size_t)moved)
			return complain("a wrong byte after", (ssize_t)errand->in.offset);
		errand->in.offset += (size_t)moved;
		size -= (size_t)moved;
	}
	return EXIT_SUCCESS;
}

static int give(struct errand *errand, const struct mover *mover, size_t size)
{
	char piece[PIECE];

	while (size) {
		seeded_fill(errand->out, piece, PIECE);
		ssize_t moved = mover->write(errand->fd, piece, size < PIECE ? size : PIECE);
		if (moved <= 0)
			return complain("writing", moved);
		errand->out.offset += (size_t)moved;
		size -= (size_t)moved;
	}
	return EXIT_SUCCESS;
}

static int report(const struct errand *errand, char step)
{
	return write(errand->report, &step, 1) == 1 ? EXIT_SUCCESS : complain("reporting", -1);
}

int errand_run(const struct errand *errand, const struct mover *mover)
{
	struct errand own = *errand;
	char byte;

	if (take(&own, mover, own.unread) || give(&own, mover, own.to_write) ||
	    report(&own, ERRAND_PAUSED) || take(&own, mover, own.later))
		return EXIT_FAILURE;
	ssize_t size = mover->read(own.fd, &byte, 1);
	if (own.ending ? size >= 0 || errno != own.ending : size != 0)
		return complain("the end", size);
	return report(&own, ERRAND_DONE);
}

/* Each half of a byte is a letter, which a shell leaves alone. */
char *errand_to_text(const struct errand *errand)
{
	static char text[2 * sizeof(*errand) + 1];
	const unsigned char *bytes = (const unsigned char *)errand;

	for (size_t i = 0; i < 2 * sizeof(*errand); i++)
		text[i] = (char)('a' + (bytes[i / 2] >> i % 2 * 4 & 0xf));
	return text;
}

struct errand errand_from_text(const char *text)
{
	struct errand errand;
	unsigned char *bytes = memset(&errand, 0, sizeof(errand));

	for (size_t i = 0; i < 2 * sizeof(errand) && text[i]; i++)
		bytes[i / 2] |= (unsigned char)((text[i] - 'a') << i % 2 * 4);
	return errand;
}
