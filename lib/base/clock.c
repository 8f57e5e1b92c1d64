#include "base/clock.h"

#include <elf.h>
#include <string.h>
#include <sys/auxv.h>

#if defined(__x86_64__)
#define VDSO_NAME "__vdso_clock_gettime"
#else
#define VDSO_NAME "__kernel_clock_gettime"
#endif

static int ask_kernel(clockid_t clock, struct timespec *time)
{
	return (int)sys_call(SYS_clock_gettime, clock, time);
}

/* The kernel maps the whole file, with its section headers. Under valgrind there is none. */
static clock_reader *find_in_vdso(void)
{
	int saved_errno = errno;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): that is the interface */
	const char *image = (const char *)getauxval(AT_SYSINFO_EHDR);
	const Elf64_Ehdr *file = (const Elf64_Ehdr *)image;

	errno = saved_errno;
	for (size_t i = 0; file && i < file->e_shnum; i++) {
		const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + file->e_shoff);

		if (sections[i].sh_type != SHT_DYNSYM)
			continue;
		const Elf64_Sym *symbols = (const Elf64_Sym *)(image + sections[i].sh_offset);
		const char *names = image + sections[sections[i].sh_link].sh_offset;
		const char *base = image + sections[i].sh_offset - sections[i].sh_addr;

		for (size_t j = 0; j < sections[i].sh_size / sizeof(*symbols); j++)
			if (strcmp(names + symbols[j].st_name, VDSO_NAME) == 0)
				return __extension__(clock_reader *)(base + symbols[j].st_value);
	}
	return ask_kernel;
}

static int read_for_first_time(clockid_t clock, struct timespec *time)
{
	clock_reader *reader = find_in_vdso();

	atomic_store_explicit(&clock_source, reader, memory_order_relaxed);
	return reader(clock, time);
}

clock_reader *_Atomic clock_source = read_for_first_time;
