#include "core/linkage.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

struct change {
	const char *part, *symbol;
	uintptr_t from, to;
	uintptr_t definition; /* the symbol's value in its own object's table, or 0 to leave that */
	bool has_failed;
};

/* The segment of that type which holds `address`, or with 0 the first. */
static const ElfW(Phdr) *
	find_segment(const struct dl_phdr_info *object, ElfW(Word) type, uintptr_t address)
{
	for (size_t i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &object->dlpi_phdr[i];

		if (segment->p_type == type &&
		    (!address || address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz))
			return segment;
	}
	return NULL;
}

/* The loader has already turned the entries that are offsets into addresses. */
static uintptr_t dynamic_entry(const struct dl_phdr_info *object, ElfW(Sxword) tag)
{
	const ElfW(Phdr) *segment = find_segment(object, PT_DYNAMIC, 0);

	if (!segment || !(segment->p_flags & PF_W))
		return 0;
	const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment->p_vaddr);
	while (entry->d_tag != DT_NULL && entry->d_tag != tag)
		entry++;
	return entry->d_un.d_ptr;
}

static bool store(const struct dl_phdr_info *object, uintptr_t address, uintptr_t value)
{
	size_t page_size = (size_t)getpagesize();
	uintptr_t page = address & ~(page_size - 1);
	const ElfW(Phdr) *segment = find_segment(object, PT_LOAD, address);

	if (!segment)
		return false;
	/* The loader makes read-only the pages that end inside the RELRO segment. */
	bool is_sealed = !(segment->p_flags & PF_W) ||
			 find_segment(object, PT_GNU_RELRO, page + page_size - 1);
	int protection = PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);

	if (is_sealed && mprotect((void *)page, page_size, protection | PROT_WRITE))
		return false;
	*(uintptr_t *)address = value;
	if (is_sealed)
		mprotect((void *)page, page_size, protection);
	return true;
}

static void refill_table(const struct dl_phdr_info *object, struct change *change,
			 ElfW(Sxword) table_tag, ElfW(Sxword) size_tag)
{
	const ElfW(Rela) *relocations = (void *)dynamic_entry(object, table_tag);
	const ElfW(Sym) *symbols = (void *)dynamic_entry(object, DT_SYMTAB);
	const char *names = (void *)dynamic_entry(object, DT_STRTAB);
	size_t count = dynamic_entry(object, size_tag) / sizeof(*relocations);
	/* Most relocations name no symbol, and those come first. */
	size_t first = table_tag == DT_RELA ? dynamic_entry(object, DT_RELACOUNT) : 0;

	for (size_t i = first; relocations && symbols && names && i < count; i++) {
		const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
		uintptr_t slot = object->dlpi_addr + relocations[i].r_offset;

		if (strcmp(name, change->symbol) == 0 && *(uintptr_t *)slot == change->from)
			change->has_failed |= !store(object, slot, change->to);
	}
}

static int change_object(struct dl_phdr_info *object, size_t size, void *argument)
{
	struct change *change = argument;

	(void)size;
	if (!strstr(object->dlpi_name, change->part))
		return 0;
	refill_table(object, change, DT_RELA, DT_RELASZ);
	refill_table(object, change, DT_JMPREL, DT_PLTRELSZ);
	if (change->definition && find_segment(object, PT_LOAD, change->definition))
		change->has_failed |=
			!store(object, change->definition, change->to - object->dlpi_addr);
	return 0;
}

/* NOLINTEND(performance-no-int-to-ptr) */

static bool make(struct change change)
{
	/* Relocations have another form on 32-bit systems. */
	if (sizeof(uintptr_t) != sizeof(uint64_t))
		return false;
	dl_iterate_phdr(change_object, &change);
	return !change.has_failed;
}

bool linkage_refill(const char *part, const char *symbol, const void *from, const void *to)
{
	return make((struct change){part, symbol, (uintptr_t)from, (uintptr_t)to, 0, false});
}

bool linkage_redirect(const char *symbol, const void *from, const void *to)
{
	const ElfW(Sym) *entry = NULL;
	Dl_info found;

	return dladdr1(from, &found, (void **)&entry, RTLD_DL_SYMENT) && entry &&
	       strcmp(found.dli_sname, symbol) == 0 &&
	       make((struct change){"", symbol, (uintptr_t)from, (uintptr_t)to,
				    (uintptr_t)&entry->st_value, false});
}
