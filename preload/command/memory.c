#include <search.h>

#include "command/command.h"

static void **blocks;
static size_t block_count, block_room;

void *allocated(void *memory)
{
	if (!memory) {
		fputs("rspreload: out of memory\n", stderr);
		exit(EXIT_FAILURE);
	}
	return memory;
}

void *kept(void *block)
{
	if (block_count == block_room) {
		block_room = 2 * block_room + 1;
		blocks = allocated(reallocarray(blocks, block_room, sizeof(*blocks)));
	}
	return blocks[block_count++] = block;
}

void *zeroed(size_t count, size_t size)
{
	return kept(allocated(calloc(MAX(count, 1), size)));
}

char *format_list(const char *format, va_list arguments)
{
	char *text;

	return kept(allocated(vasprintf(&text, format, arguments) < 0 ? NULL : text));
}

char *formatted(const char *format, ...)
{
	return FORMATTED_ARGUMENTS(format);
}

size_t memory_mark(void)
{
	return block_count;
}

void memory_release(const size_t *mark)
{
	while (block_count > *mark)
		free(blocks[--block_count]);
}

void *with_room(void *items, size_t count, size_t item_size)
{
	if (!count)
		return zeroed(1, item_size);
	/* The capacity is the next power of two. */
	return powerof2(count) ? memcpy(zeroed(2 * count, item_size), items, count * item_size)
			       : items;
}

int compare_int(const void *a, const void *b)
{
	return ORDER(*(const int *)a, *(const int *)b);
}

int compare_uint64(const void *a, const void *b)
{
	return ORDER(*(const uint64_t *)a, *(const uint64_t *)b);
}

void *index_find(const struct index *index, const void *key)
{
	void **found = tfind(key, &index->root, index->order);

	return found ? *found : NULL;
}

void *index_add(struct index *index, const void *item)
{
	void **place = allocated(tsearch(item, &index->root, index->order));

	if (*place == item)
		*place = memcpy(allocated(malloc(index->item_size)), item, index->item_size);
	return *place;
}

void index_remove(struct index *index, void *item)
{
	tdelete(item, &index->root, index->order);
	free(item);
}

void index_clear(struct index *index)
{
	tdestroy(index->root, free);
	index->root = NULL;
}
