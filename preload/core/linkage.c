#include "core/linkage.h"

#include <link.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sys.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

typedef struct dl_phdr_info object_t;

#define FILTER_BITS 2048
#define FILTER_BIT(address) ((address) / 16 % FILTER_BITS)

struct edit {
	const char *part; /* of the objects' paths */
	const struct linkage_change *changes;
	size_t count;
	bool moves_definitions, has_failed;
	uint8_t filter[FILTER_BITS / 8]; /* of the old addresses, which spares most comparisons */
	/* Pages that are read-only but for the moment. Many stores share one mprotect(). */
	uintptr_t open_start, open_size;
	int protection;
};

/* The segment of that type which holds `address`, or with 0 the first. */
static const ElfW(Phdr) * find_segment(const object_t *object, ElfW(Word) type, uintptr_t address)
{
	for (size_t i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &object->dlpi_phdr[i];

		if (segment->p_type == type &&
		    (!address || address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz))
			return segment;
	}
	return NULL;
}

static uintptr_t dynamic_entry(const object_t *object, ElfW(Sxword) tag)
{
	const ElfW(Phdr) *segment = find_segment(object, PT_DYNAMIC, 0);

	if (!segment || !(segment->p_flags & PF_W))
		return 0;
	const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment->p_vaddr);
	while (entry->d_tag != DT_NULL && entry->d_tag != tag)
		entry++;
	return entry->d_un.d_ptr;
}

/* glibc has turned such an entry into an address, and musl leaves it an offset. */
static const void *dynamic_table(const object_t *object, ElfW(Sxword) tag)
{
	uintptr_t value = dynamic_entry(object, tag);

	return (void *)(value && value < object->dlpi_addr ? value + object->dlpi_addr : value);
}

/* Only the hash table tells: the last symbol ends the chain of the highest bucket. */
static size_t symbol_count(const object_t *object)
{
	const uint32_t *table = dynamic_table(object, DT_GNU_HASH);
	uint32_t last = 0;

	if (!table)
		return 0;
	const uint32_t *buckets = table + 4 + table[2] * (sizeof(ElfW(Addr)) / sizeof(*table));
	for (uint32_t i = 0; i < table[0]; i++)
		last = buckets[i] > last ? buckets[i] : last;
	while (last && !(buckets[table[0] + last - table[1]] & 1))
		last++;
	return last + 1;
}

static void seal(struct edit *edit)
{
	if (edit->open_size)
		sys_call(SYS_mprotect, edit->open_start, edit->open_size, edit->protection);
	edit->open_size = 0;
}

/* The kernel adds 0 to the word, if it can. */
static bool is_writable(uintptr_t address)
{
	return sys_call(SYS_futex, address, FUTEX_WAKE_OP_PRIVATE, 0, 0, address,
			FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0;
}

static bool unseal(struct edit *edit, const object_t *object, uintptr_t address)
{
	uintptr_t page_mask = (uintptr_t)getpagesize() - 1;
	const ElfW(Phdr) *loaded = find_segment(object, PT_LOAD, address);
	/* The loader makes read-only the pages that end inside the RELRO segment. */
	const ElfW(Phdr) *relro = find_segment(object, PT_GNU_RELRO, address | page_mask);

	if (!loaded || (loaded->p_flags & PF_W && !relro))
		return loaded;
	/* Another thread may be loading it, and has to go on writing there. */
	if (relro && is_writable(address))
		return false;
	const ElfW(Phdr) *segment = relro ? relro : loaded;
	uintptr_t start = object->dlpi_addr + segment->p_vaddr;
	uintptr_t end = start + segment->p_memsz + (relro ? 0 : page_mask);

	seal(edit);
	edit->protection = PROT_READ | (loaded->p_flags & PF_X ? PROT_EXEC : 0);
	edit->open_start = start & ~page_mask;
	size_t size = (end & ~page_mask) - edit->open_start;
	if (!sys_call(SYS_mprotect, edit->open_start, size, edit->protection | PROT_WRITE))
		edit->open_size = size;
	return edit->open_size;
}

/* One aligned store, so another thread reads the old value or the new. */
static void store(struct edit *edit, const object_t *object, uintptr_t address, uintptr_t value)
{
	if (address - edit->open_start < edit->open_size || unseal(edit, object, address))
		__atomic_store_n((uintptr_t *)address, value, __ATOMIC_RELAXED);
	else
		edit->has_failed = true;
}

/* What replaces `symbol` at that address, or 0. */
static uintptr_t replacement(const struct edit *edit, const char *symbol, uintptr_t address)
{
	if (!(edit->filter[FILTER_BIT(address) / 8] >> FILTER_BIT(address) % 8 & 1))
		return 0;
	for (const struct linkage_change *change = edit->changes;
	     change < edit->changes + edit->count; change++)
		if ((uintptr_t)change->from == address && strcmp(change->symbol, symbol) == 0)
			return (uintptr_t)change->to;
	return 0;
}

static void refill_table(struct edit *edit, const object_t *object, ElfW(Sxword) table_tag,
			 ElfW(Sxword) size_tag)
{
	const ElfW(Rela) *relocations = dynamic_table(object, table_tag);
	const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
	const char *names = dynamic_table(object, DT_STRTAB);
	size_t count = dynamic_entry(object, size_tag) / sizeof(*relocations);
	/* Most relocations name no symbol, and those come first. */
	size_t first = table_tag == DT_RELA ? dynamic_entry(object, DT_RELACOUNT) : 0;

	for (size_t i = first; relocations && symbols && names && i < count; i++) {
		const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
		uintptr_t slot = object->dlpi_addr + relocations[i].r_offset, to;

		/* A copied object may be smaller than a pointer. */
		if (symbol != symbols && (!symbol->st_size || symbol->st_size >= sizeof(slot)) &&
		    slot % sizeof(slot) == 0 &&
		    (to = replacement(edit, names + symbol->st_name, *(uintptr_t *)slot)))
			store(edit, object, slot, to);
	}
}

static void move_definitions(struct edit *edit, const object_t *object)
{
	const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
	const char *names = dynamic_table(object, DT_STRTAB);
	bool defines_any = false;

	for (size_t i = 0; i < edit->count && !defines_any; i++)
		defines_any = find_segment(object, PT_LOAD, (uintptr_t)edit->changes[i].from);
	for (size_t i = defines_any ? symbol_count(object) : 0; i--;) {
		uintptr_t to = replacement(edit, names + symbols[i].st_name,
					   object->dlpi_addr + symbols[i].st_value);

		if (to)
			store(edit, object, (uintptr_t)&symbols[i].st_value,
			      to - object->dlpi_addr);
	}
}

static int edit_object(object_t *object, size_t size, void *argument)
{
	struct edit *edit = argument;

	(void)size;
	if (!strstr(object->dlpi_name, edit->part))
		return 0;
	for (size_t i = 0; i < edit->count; i++) {
		uintptr_t slot = (uintptr_t)edit->changes[i].slot;

		if (slot && find_segment(object, PT_LOAD, slot))
			store(edit, object, slot, (uintptr_t)edit->changes[i].to);
	}
	refill_table(edit, object, DT_RELA, DT_RELASZ);
	refill_table(edit, object, DT_JMPREL, DT_PLTRELSZ);
	if (edit->moves_definitions)
		move_definitions(edit, object);
	seal(edit);
	return 0;
}

static bool make(struct edit *edit)
{
	for (size_t i = 0; i < edit->count; i++) {
		uintptr_t bit = FILTER_BIT((uintptr_t)edit->changes[i].from);

		edit->filter[bit / 8] |= (uint8_t)(1 << bit % 8);
	}
	dl_iterate_phdr(edit_object, edit);
	return !edit->has_failed;
}

bool linkage_refill(const char *part, const char *symbol, const void *from, const void *to)
{
	const struct linkage_change change = {symbol, from, to, NULL};

	return make(&(struct edit){.part = part, .changes = &change, .count = 1});
}

bool linkage_redirect(const struct linkage_change *changes, size_t count)
{
	return make(&(struct edit){"", changes, count, .moves_definitions = true});
}

static int find_object(object_t *object, size_t size, void *argument)
{
	object_t *found = argument;

	(void)size;
	if (!find_segment(object, PT_LOAD, found->dlpi_addr))
		return 0;
	*found = *object;
	return 1;
}

static bool object_at(const void *address, object_t *object)
{
	object->dlpi_addr = (uintptr_t)address;
	return address && dl_iterate_phdr(find_object, object);
}

const char *linkage_path_of(const void *address)
{
	object_t object;

	return object_at(address, &object) ? object.dlpi_name : "";
}

size_t linkage_list_own(struct linkage_change *changes, size_t room)
{
	object_t own;
	size_t count = 0;

	if (!object_at((const void *)object_at, &own))
		return 0;
	const ElfW(Sym) *symbols = dynamic_table(&own, DT_SYMTAB);
	const char *names = dynamic_table(&own, DT_STRTAB);
	for (size_t i = symbol_count(&own); symbols && i-- && count < room;)
		if (symbols[i].st_shndx != SHN_UNDEF &&
		    ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC)
			changes[count++] = (struct linkage_change){
				.symbol = names + symbols[i].st_name,
				.to = (void *)(own.dlpi_addr + symbols[i].st_value)};
	return count;
}

/* NOLINTEND(performance-no-int-to-ptr) */
