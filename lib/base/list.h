/* Intrusive doubly linked lists. A zeroed list is empty, and a zeroed link is on no list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/sys.h"

struct list;

struct link {
	struct link *next, *previous;
	struct list *list;
};

struct list {
	struct link *first, *last;
	size_t count;
};

/* With NULL for `previous`, it becomes the first. */
static inline void list_insert_after(struct list *list, struct link *previous, struct link *link)
{
	struct link **to_next = previous ? &previous->next : &list->first;

	*link = (struct link){.next = *to_next, .previous = previous, .list = list};
	*(link->next ? &link->next->previous : &list->last) = link;
	*to_next = link;
	list->count++;
}

static inline void list_append(struct list *list, struct link *link)
{
	list_insert_after(list, list->last, link);
}

/* Does nothing to a link that is on no list. */
static inline void list_remove(struct link *link)
{
	struct list *list = link->list;

	if (!list)
		return;
	*(link->previous ? &link->previous->next : &list->first) = link->next;
	*(link->next ? &link->next->previous : &list->last) = link->previous;
	list->count--;
	*link = (struct link){0};
}

static inline void *list_entry_at(struct link *link, size_t offset)
{
	return link ? (char *)link - offset : NULL;
}

#define list_entry(link, type, member) ((type *)list_entry_at(link, offsetof(type, member)))
#define list_first(list, type, member) list_entry((list)->first, type, member)

/* The body may remove `item`, and no other. */
#define list_each(item, list, type, member)                                                        \
	for (__typeof__(type) *(item) = list_first(list, type, member), *item##_next;              \
	     (item) && (item##_next = list_entry((item)->member.next, type, member), true);        \
	     (item) = item##_next)
