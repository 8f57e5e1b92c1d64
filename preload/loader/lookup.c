#include "loader/lookup.h"

#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

#define HIDDEN_VERSION 0x8000

/* The list of loaded objects: glibc has the first, and musl the second. */
extern struct r_debug glibc_debug __asm__("_r_debug") __attribute__((weak));
extern struct r_debug *musl_debug __asm__("_dl_debug_addr") __attribute__((weak));

extern ElfW(Dyn) own_dynamic[] __asm__("_DYNAMIC") __attribute__((visibility("hidden")));

struct tables {
	const ElfW(Sym) * symbols;
	const ElfW(Half) * versions;
	const uint32_t *gnu_hash, *old_hash;
	const char *strings;
	size_t soname;
};

bool loader_names_equal(const char *a, const char *b)
{
	for (; *a && *a == *b; a++)
		b++;
	return *a == *b;
}

static struct tables tables_of(const struct link_map *object)
{
	struct tables tables = {0};

	for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
		/* Only glibc turns these offsets into addresses, and only where it may write. */
		uintptr_t value = entry->d_un.d_ptr;
		void *address = (void *)(value < object->l_addr ? value + object->l_addr : value);

		if (entry->d_tag == DT_SYMTAB)
			tables.symbols = address;
		else if (entry->d_tag == DT_VERSYM)
			tables.versions = address;
		else if (entry->d_tag == DT_GNU_HASH)
			tables.gnu_hash = address;
		else if (entry->d_tag == DT_HASH)
			tables.old_hash = address;
		else if (entry->d_tag == DT_STRTAB)
			tables.strings = address;
		else if (entry->d_tag == DT_SONAME)
			tables.soname = value;
	}
	return tables;
}

static bool defines(const struct tables *tables, uint32_t index, const char *name)
{
	const ElfW(Sym) *symbol = &tables->symbols[index];

	return symbol->st_shndx != SHN_UNDEF &&
	       !(tables->versions && tables->versions[index] & HIDDEN_VERSION) &&
	       loader_names_equal(tables->strings + symbol->st_name, name);
}

/* The table is four counts, a Bloom filter, the buckets, and a hash for each symbol. 0 if none. */
static uint32_t search_gnu_hash(const struct tables *tables, const char *name)
{
	const uint32_t *table = tables->gnu_hash;
	uint32_t bucket_count = table[0], first_symbol = table[1], hash = 5381;
	const uint32_t *buckets = (const uint32_t *)((const ElfW(Addr) *)(table + 4) + table[2]);

	for (const char *at = name; *at; at++)
		hash = hash * 33 + (unsigned char)*at;
	for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
		uint32_t stored = buckets[bucket_count + index - first_symbol];

		if ((stored | 1) == (hash | 1) && defines(tables, index, name))
			return index;
		if (stored & 1)
			break;
	}
	return 0;
}

void *loader_find_in(const struct link_map *object, const char *name)
{
	struct tables tables = tables_of(object);
	uint32_t index = 0;

	if (!tables.symbols || !tables.strings)
		return NULL;
	if (tables.gnu_hash)
		index = search_gnu_hash(&tables, name);
	else if (tables.old_hash)
		for (index = tables.old_hash[1] - 1; index && !defines(&tables, index, name);)
			index--;
	if (!index)
		return NULL;
	void *address = (void *)(object->l_addr + tables.symbols[index].st_value);
	if (ELF64_ST_TYPE(tables.symbols[index].st_info) == STT_GNU_IFUNC)
		return ((void *(*)(unsigned long))address)(0);
	return address;
}

/* NOLINTEND(performance-no-int-to-ptr) */

static bool is_ours(const struct link_map *object)
{
	struct tables tables = tables_of(object);

	return object->l_ld == own_dynamic ||
	       (tables.soname && tables.strings &&
		loader_names_equal(tables.strings + tables.soname, LOADER_NAME));
}

void *loader_find_after(const struct link_map *object, const char *name)
{
	while (object && (object = object->l_next)) {
		void *function = loader_find_in(object, name);

		if (function && !is_ours(object))
			return function;
	}
	return NULL;
}

bool loader_is_musl(void)
{
	return &musl_debug;
}

static const struct link_map *first_object(void)
{
	struct r_debug *debug = &glibc_debug;

	if (!debug && &musl_debug)
		debug = musl_debug;
	return debug ? debug->r_map : NULL;
}

const struct link_map *loader_self(void)
{
	const struct link_map *object = first_object();

	while (object && object->l_ld != own_dynamic)
		object = object->l_next;
	return object;
}

const struct link_map *loader_first_of_ours(void)
{
	/* Relaxed: every thread finds the same object, which was complete before we ran. */
	static const struct link_map *known;
	const struct link_map *object = __atomic_load_n(&known, __ATOMIC_RELAXED);

	if (object)
		return object;
	for (object = first_object(); object && !is_ours(object);)
		object = object->l_next;
	__atomic_store_n(&known, object, __ATOMIC_RELAXED);
	return object;
}
