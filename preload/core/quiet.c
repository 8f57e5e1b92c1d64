/* A library finds `stderr` through a slot that the loader has filled. We fill it again. */
#include "core/quiet.h"

#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

static FILE *log_stream;

static ssize_t write_to_log(void *unused, const char *text, size_t size)
{
	(void)unused;
	log_info("%.*s", (int)size - (size && text[size - 1] == '\n'), text);
	return (ssize_t)size;
}

static const ElfW(Phdr) * find_segment(const struct dl_phdr_info *library, ElfW(Word) type)
{
	for (size_t i = 0; i < library->dlpi_phnum; i++)
		if (library->dlpi_phdr[i].p_type == type)
			return &library->dlpi_phdr[i];
	return NULL;
}

/* The loader has already turned the entries that are offsets into addresses. */
static uintptr_t dynamic_entry(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
	const ElfW(Phdr) *segment = find_segment(library, PT_DYNAMIC);

	if (!segment || !(segment->p_flags & PF_W))
		return 0;
	const ElfW(Dyn) *entry = (void *)(library->dlpi_addr + segment->p_vaddr);
	while (entry->d_tag != DT_NULL && entry->d_tag != tag)
		entry++;
	return entry->d_un.d_ptr;
}

/* The loader makes the whole pages of the RELRO segment read-only. */
static void fill_slot(const struct dl_phdr_info *library, uintptr_t slot)
{
	const ElfW(Phdr) *sealed = find_segment(library, PT_GNU_RELRO);
	size_t page_size = (size_t)getpagesize();
	uintptr_t page = slot & ~(page_size - 1);
	uintptr_t start = sealed ? library->dlpi_addr + sealed->p_vaddr : 0;
	bool is_sealed =
		sealed && page + page_size > start && page + page_size <= start + sealed->p_memsz;

	if (*(FILE ***)slot != &stderr ||
	    (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)))
		return;
	*(FILE ***)slot = &log_stream;
	if (is_sealed)
		mprotect((void *)page, page_size, PROT_READ);
}

static int quiet_one(struct dl_phdr_info *library, size_t size, void *name)
{
	(void)size;
	if (!strstr(library->dlpi_name, name))
		return 0;
	const ElfW(Rela) *relocations = (void *)dynamic_entry(library, DT_RELA);
	const ElfW(Sym) *symbols = (void *)dynamic_entry(library, DT_SYMTAB);
	const char *names = (void *)dynamic_entry(library, DT_STRTAB);
	size_t count = dynamic_entry(library, DT_RELASZ) / sizeof(*relocations);

	for (size_t i = 0; relocations && symbols && names && i < count; i++)
		if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, "stderr") ==
		    0)
			fill_slot(library, library->dlpi_addr + relocations[i].r_offset);
	return 0;
}

/* NOLINTEND(performance-no-int-to-ptr) */

static void open_log_stream(void)
{
	log_stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_to_log});
	if (log_stream)
		(void)setvbuf(log_stream, NULL, _IONBF, 0);
}

void quiet_libraries(const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_log_stream);
	if (log_stream)
		dl_iterate_phdr(quiet_one, (void *)name);
}
