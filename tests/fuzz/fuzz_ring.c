/* Both ends of a ring whose header anybody may overwrite. Until that happens, no byte changes. */
#include "../support/seeded.h"
#include "script.h"
#include "transport/shm/ring.h"

#define RING_BYTES (2 * RING_PAGE)

enum move {
	WRITE,
	READ,
	PEEK,
	DISCARD,
	KEEP,
	SCRIBBLE,
	WIDEN,
	MOVE_COUNT
};

struct rig {
	struct ring_header header;
	struct ring_writer writer;
	struct ring_reader reader;
	bool is_spoiled;
};

static void transfer(struct rig *rig, enum move move, size_t size)
{
	struct iovec buffer = {malloc(size), size};
	struct seeded place = {.offset =
				       move == WRITE ? rig->writer.written : rig->reader.consumed};
	struct io io;
	ssize_t moved = -EPROTO;

	REQUIRE(io_init(&io, &buffer, 1) == 0);
	if (move == WRITE) {
		seeded_fill(place, buffer.iov_base, size);
		moved = ring_write(&rig->writer, &io);
	} else if (move == PEEK) {
		moved = ring_peek(&rig->reader, &io, false);
	} else if (ring_look(&rig->reader, size)) {
		moved = (ssize_t)ring_read(&rig->reader, &io, move == DISCARD);
	}
	REQUIRE(moved >= 0 ? (size_t)moved == size - io.left && (size_t)moved <= RING_BYTES
			   : moved == -EPROTO && rig->is_spoiled);
	if (!rig->is_spoiled && (move == READ || move == PEEK))
		REQUIRE(seeded_match(place, buffer.iov_base, moved) == (size_t)moved);
	free(buffer.iov_base);
}

/* What a hand-back sends again is the writer's own bytes, whatever the header says. */
static void check_kept(const struct ring_writer *ring)
{
	REQUIRE(ring->written - ring->released <= RING_BYTES);
	for (struct seeded place = {.offset = ring->released}; place.offset != ring->written;) {
		struct iovec run = ring_kept(ring, place.offset);

		REQUIRE(run.iov_len &&
			seeded_match(place, run.iov_base, run.iov_len) == run.iov_len);
		place.offset += run.iov_len;
	}
}

static void scribble(struct rig *rig, struct script *script)
{
	_Atomic uint64_t *fields[] = {&rig->header.written, &rig->header.base,
				      &rig->header.consumed};
	uint64_t marks[] = {rig->writer.written, rig->writer.released, rig->reader.consumed,
			    rig->reader.consumed + RING_BYTES};
	uint64_t choice = script_number(script, 1);

	*fields[choice % ARRAY_SIZE(fields)] =
		script_number_near(script, marks[choice / ARRAY_SIZE(fields) % ARRAY_SIZE(marks)]);
	rig->is_spoiled = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, size};
	char *bytes = calloc(1, RING_BYTES);
	struct rig rig = {
		.writer = {.header = &rig.header, .bytes = bytes, .size = RING_BYTES},
		.reader = {.header = &rig.header, .bytes = bytes, .size = RING_BYTES},
	};

	ring_set_window(&rig.writer, RING_BYTES / 2);
	while (script.left) {
		enum move move = script_number(&script, 1) % MOVE_COUNT;

		if (move == SCRIBBLE)
			scribble(&rig, &script);
		else if (move == WIDEN)
			ring_set_window(&rig.writer, RING_BYTES);
		else if (move == KEEP)
			check_kept(&rig.writer);
		else
			transfer(&rig, move, 1 + script_number(&script, 2) % (2 * RING_BYTES));
	}
	free(bytes);
	return 0;
}
