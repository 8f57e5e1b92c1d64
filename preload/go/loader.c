/*
 * Runs a Go program that has no C library inside this process, which has one, and the preload. It
 * is started with the program's own arguments. Whatever fails, the kernel runs the program instead.
 */
#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/sys.h"
#include "go/calls.h"
#include "go/divert.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

#define PAGE 4096UL
#define PAGE_UP(address) (((address) + PAGE - 1) & -PAGE)
#define SEGMENT_LIMIT 32
#define ADDRESS_LIMIT (1UL << 46)
#define EXIT_NOT_RUNNABLE 126

/* Go keeps its goroutine just below the thread pointer, so this must be our only such variable. */
static _Thread_local void *goroutine;

static bool map_segment(int fd, const Elf64_Phdr *segment, uintptr_t base)
{
	uintptr_t start = (base + segment->p_vaddr) & -PAGE;
	uintptr_t filled = base + segment->p_vaddr + segment->p_filesz;
	uintptr_t end = base + segment->p_vaddr + segment->p_memsz;
	int rights = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
		     (segment->p_flags & PF_X ? PROT_EXEC : 0);

	if (segment->p_offset + segment->p_filesz > (uint64_t)lseek(fd, 0, SEEK_END) ||
	    (end > filled && !(rights & PROT_WRITE)) ||
	    mmap((void *)start, filled - start, rights, MAP_PRIVATE | MAP_FIXED, fd,
		 (off_t)(segment->p_offset & -PAGE)) == MAP_FAILED)
		return false;
	if (end > filled)
		memset((void *)filled, 0, PAGE_UP(filled) - filled);
	return end <= PAGE_UP(filled) ||
	       !mprotect((void *)PAGE_UP(filled), end - PAGE_UP(filled), rights);
}

/* A position-independent program needs its own addresses filled in, and must need nothing else. */
static bool relocate(const Elf64_Dyn *entry, uintptr_t base)
{
	const Elf64_Rela *changes = NULL;
	size_t count = 0;

	for (; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == DT_RELA)
			changes = (void *)(base + entry->d_un.d_ptr);
		else if (entry->d_tag == DT_RELASZ)
			count = entry->d_un.d_val / sizeof(*changes);
		else if (entry->d_tag == DT_NEEDED || entry->d_tag == DT_TEXTREL)
			return false;
	for (size_t i = 0; changes && i < count; i++) {
		if (ELF64_R_TYPE(changes[i].r_info) != R_X86_64_RELATIVE)
			return false;
		*(uintptr_t *)(base + changes[i].r_offset) = base + (uintptr_t)changes[i].r_addend;
	}
	return true;
}

static bool map_program(int fd, const Elf64_Ehdr *elf, uintptr_t *base)
{
	Elf64_Phdr segments[SEGMENT_LIMIT], *end = segments + elf->e_phnum % SEGMENT_LIMIT;
	size_t size = elf->e_phnum * sizeof(*segments);
	uintptr_t low = UINTPTR_MAX, high = 0;

	if (elf->e_phnum >= SEGMENT_LIMIT ||
	    pread(fd, segments, size, (off_t)elf->e_phoff) != (ssize_t)size)
		return false;
	for (const Elf64_Phdr *it = segments; it < end; it++) {
		if (it->p_type != PT_LOAD)
			continue;
		if (it->p_vaddr < high || it->p_filesz > it->p_memsz ||
		    (it->p_vaddr | it->p_memsz | it->p_offset) >= ADDRESS_LIMIT)
			return false;
		low = high ? low : it->p_vaddr & -PAGE;
		high = it->p_vaddr + it->p_memsz;
	}
	void *room = mmap(elf->e_type == ET_EXEC ? (void *)low : NULL, high - low, PROT_NONE,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	*base = (uintptr_t)room - low;
	bool is_mapped = room != MAP_FAILED && (elf->e_type != ET_EXEC || !*base);

	for (const Elf64_Phdr *it = segments; is_mapped && it < end; it++)
		is_mapped = it->p_type != PT_LOAD || map_segment(fd, it, *base);
	for (const Elf64_Phdr *it = segments; is_mapped && it < end; it++)
		is_mapped =
			it->p_type != PT_DYNAMIC || relocate((void *)(*base + it->p_vaddr), *base);
	for (const Elf64_Phdr *it = segments; is_mapped && it < end; it++)
		if (it->p_type == PT_GNU_RELRO)
			mprotect((void *)((*base + it->p_vaddr) & -PAGE), it->p_memsz & -PAGE,
				 PROT_READ);
	return is_mapped;
}

static void *do_nothing(void *unused)
{
	return unused;
}

/* With its first thread libc takes signal 33, which Go must then take from it. */
static bool start_first_thread(void)
{
	pthread_t thread;

	return !pthread_create(&thread, NULL, do_nothing, NULL) && !pthread_join(thread, NULL);
}

/* A seccomp filter that was made for Go may kill for the calls with which libc starts a thread. */
static bool may_start_threads(void)
{
	int status;

	if (!sys_call(SYS_prctl, PR_GET_SECCOMP))
		return true;
	pid_t child = fork();
	if (!child) {
		sys_call(SYS_prctl, PR_SET_DUMPABLE, false);
		_exit(!start_first_thread());
	}
	return child > 0 && waitpid(child, &status, 0) == child && !status;
}

/* Only the kernel can give a file's privileges to the process, or refuse to run it. */
static bool is_plain_program(const char *path)
{
	struct stat file;

	return !access(path, X_OK) && !stat(path, &file) &&
	       (!(file.st_mode & S_ISUID) || file.st_uid == getuid()) &&
	       (!(file.st_mode & S_ISGID) || file.st_gid == getgid()) &&
	       (!getuid() || getxattr(path, "security.capability", NULL, 0) <= 0);
}

static bool load(const char *path, uintptr_t *entry)
{
	struct go_plan plan;
	uintptr_t base = 0;

	if ((uintptr_t)(&goroutine + 1) != go_thread_pointer() ||
	    !dlopen(MAIN_LIBRARY, RTLD_NOW | RTLD_NOLOAD) || go_plan_read(&plan, path) ||
	    plan.uses_libc || !is_plain_program(path) || !may_start_threads() ||
	    !start_first_thread())
		return false;
	int fd = sys_open(path, O_RDONLY, 0);
	bool is_mapped = fd >= 0 && map_program(fd, &plan.elf, &base);
	sys_close(fd);
	*entry = base + plan.elf.e_entry;
	return is_mapped && !rspreload_go_divert(&plan, base, realpath(path, NULL) ?: path);
}

/* With a stack as the kernel makes it: the count, arguments, variables and auxiliary vector. */
static _Noreturn void start(uintptr_t entry, int argc, char **argv, const Elf64_auxv_t *auxiliary)
{
	size_t variables = 0, pairs = 0;

	while (environ[variables++])
		;
	while (auxiliary[pairs++].a_type != AT_NULL)
		;
	uintptr_t *stack = alloca((argc + 2 + variables + 2 * pairs) * sizeof(*stack));
	void *end = mempcpy(stack + 1, argv, (argc + 1) * sizeof(*argv));

	stack[0] = (uintptr_t)argc;
	end = mempcpy(end, environ, variables * sizeof(*environ));
	memcpy(end, auxiliary, pairs * sizeof(*auxiliary));
	__asm__ volatile("mov %0, %%rsp; jmp *%1" : : "r"(stack), "r"(entry) : "memory");
	__builtin_unreachable();
}

/* NOLINTEND(performance-no-int-to-ptr) */

int main(int argc, char **argv)
{
	const char *path = getenv(GO_PROGRAM_VARIABLE);
	char **auxiliary = argv + argc + 1;
	uintptr_t entry;

	if (!path) {
		fputs(GO_LOADER ": only `rspreload run --go` starts this\n", stderr);
		return EXIT_NOT_RUNNABLE;
	}
	while (*auxiliary++)
		;
	unsetenv(GO_PROGRAM_VARIABLE);
	if (load(path, &entry)) {
		sys_call(SYS_prctl, PR_SET_NAME, basename(path));
		start(entry, argc, argv, (const Elf64_auxv_t *)auxiliary);
	}
	execv(path, argv);
	perror(path);
	return EXIT_NOT_RUNNABLE;
}
