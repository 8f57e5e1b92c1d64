/*
 * The command's memory lasts until it ends, so nothing is freed piece by piece. A loop that may run
 * for days takes a mark at each turn, which gives back all that was allocated after it.
 */
#pragma once

#include <stdarg.h>
#include <stdlib.h>

/* Everything here leaves the program if memory runs out. This checks another allocator's result. */
void *allocated(void *memory);

/* Takes over a block from malloc(). NULL passes through. */
void *kept(void *block);
void *zeroed(size_t count, size_t size);
char *formatted(const char *format, ...) __attribute__((format(printf, 1, 2)));
char *format_list(const char *format, va_list arguments);

/* In a function that takes `format` and more, as printf() does: the text. */
#define FORMATTED_ARGUMENTS(format)                                                                \
	({                                                                                         \
		va_list list;                                                                      \
		va_start(list, format);                                                            \
		char *whole = format_list(format, list);                                           \
		va_end(list);                                                                      \
		whole;                                                                             \
	})

/* `RELEASED size_t mark = memory_mark();` gives the memory back at the end of its block. */
size_t memory_mark(void);
void memory_release(const size_t *mark);
#define RELEASED __attribute__((cleanup(memory_release), unused))

/* An array is any structure with `items` and `count`. Growing may move it to new memory. */
#define ARRAY_OF(type)                                                                             \
	struct {                                                                                   \
		__typeof__(type) *items;                                                           \
		size_t count;                                                                      \
	}
void *with_room(void *items, size_t count, size_t item_size);
#define APPEND(array, item)                                                                        \
	((array).items = with_room((array).items, (array).count, sizeof(*(array).items)),          \
	 (array).items[(array).count] = (item), (array).count++)
#define entries_each(each, array)                                                                  \
	for (__auto_type(each) = (array).items; (each) && (each) < (array).items + (array).count;  \
	     (each)++)

#define SORT(array, order)                                                                         \
	((array).count ? qsort((array).items, (array).count, sizeof(*(array).items), order)        \
		       : (void)0)
#define SEARCH(key, array, order)                                                                  \
	((array).count ? bsearch(key, (array).items, (array).count, sizeof(*(array).items), order) \
		       : NULL)
/* What such an order returns for two numbers. */
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* Orders for anything that starts with such a number. A pid is an int, and an inode has 64 bits. */
int compare_int(const void *a, const void *b);
int compare_uint64(const void *a, const void *b);

/* A search tree that owns its items. They never move, and no mark releases them. */
struct index {
	int (*order)(const void *a, const void *b);
	size_t item_size;
	void *root;
};

void *index_find(const struct index *index, const void *key);
/* The item that is there, or else a new copy of `item`. */
void *index_add(struct index *index, const void *item);
void index_remove(struct index *index, void *item);
void index_clear(struct index *index);
