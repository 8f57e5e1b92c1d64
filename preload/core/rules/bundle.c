#include "core/rules/bundle.h"

#include <errno.h>
#include <string.h>

#include "base/heap.h"

static size_t size_of(const struct bundle_head *head)
{
	return sizeof(*head) + head->name_size + 1 + head->size + 1;
}

bool bundle_add(struct bundle *bundle, struct bundle_entry entry)
{
	entry.head.name_size = (uint32_t)strlen(entry.name);
	size_t size = bundle->size + size_of(&entry.head);
	char *bytes = size <= BUNDLE_MAX_BYTES ? heap_resize(bundle->bytes, size) : NULL;

	if (!bytes)
		return false;
	char *end = mempcpy(bytes + bundle->size, &entry.head, sizeof(entry.head));
	end = stpcpy(end, entry.name) + 1;
	if (entry.head.size)
		memcpy(end, entry.bytes, entry.head.size);
	end[entry.head.size] = '\0';
	*bundle = (struct bundle){bytes, size};
	return true;
}

/* False at the end, or at what is not a whole entry. */
static bool read_entry(const struct bundle *bundle, size_t at, struct bundle_entry *entry)
{
	if (!bundle || bundle->size - at < sizeof(entry->head))
		return false;
	memcpy(&entry->head, bundle->bytes + at, sizeof(entry->head));
	if (size_of(&entry->head) > bundle->size - at || entry->head.error > 0)
		return false;
	entry->name = bundle->bytes + at + sizeof(entry->head);
	entry->bytes = entry->name + entry->head.name_size + 1;
	return !entry->name[entry->head.name_size] && !entry->bytes[entry->head.size];
}

bool bundle_find(const struct bundle *bundle, const char *name, struct bundle_entry *entry)
{
	for (size_t at = 0; read_entry(bundle, at, entry); at += size_of(&entry->head))
		if (strcmp(entry->name, name) == 0)
			return true;
	return false;
}

const char *bundle_text(const struct bundle *bundle, const char *name)
{
	struct bundle_entry entry;

	return bundle_find(bundle, name, &entry) ? entry.bytes : NULL;
}

void bundle_hide_secrets(struct bundle *bundle)
{
	struct bundle_entry entry;

	for (size_t at = 0; read_entry(bundle, at, &entry); at += size_of(&entry.head)) {
		if (!entry.head.is_secret || entry.head.error)
			continue;
		entry.head.error = -ENOKEY;
		memcpy(bundle->bytes + at, &entry.head, sizeof(entry.head));
		explicit_bzero(bundle->bytes + (entry.bytes - bundle->bytes), entry.head.size);
	}
}

bool bundle_equals(const struct bundle *a, const struct bundle *b)
{
	return a->size == b->size && (!a->size || memcmp(a->bytes, b->bytes, a->size) == 0);
}

void bundle_free(struct bundle *bundle)
{
	if (bundle->bytes)
		explicit_bzero(bundle->bytes, bundle->size);
	heap_give(bundle->bytes);
	*bundle = (struct bundle){0};
}
