/*
 * Go's own table of functions, which a stripped program keeps, says where each function starts. A
 * site counts only if its function has exactly the bytes that we know.
 */
#include "go/plan.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/sys.h"

#define OLDEST_MINOR 19
#define NEWEST_MINOR 26

#define NOT_GO "is not a Go program"
#define UNKNOWN_VERSION "is a Go program of a version other than 1.19 to 1.26"
#define UNKNOWN_CODE "is a Go program whose runtime is not as we know it"

#define NAME_BYTES 64
#define LONGEST_FUNCTION 4096
#define CALL_OPCODE 0xe8

/* .go.buildinfo has a header, the length of the version, and the version. */
#define VERSION_OFFSET 33

#define CODE(text) text, sizeof(text) - 1
#define CALL(number) CODE("\xb8" number "\x00\x00\x0f\x05")
#define SYSCALL6 CODE("\x49\x89\xf2\x48\x89\xfa\x48\x89\xce\x48\x89\xdf\x0f\x05")

static const struct known {
	enum go_site site;
	const char *function, *bytes;
	size_t size;
} known[] = {
	{GO_SYSCALL, "runtime/internal/syscall.Syscall6", SYSCALL6},
	{GO_SYSCALL, "internal/runtime/syscall.Syscall6", SYSCALL6},
	{GO_SYSCALL, "internal/runtime/syscall/linux.Syscall6", SYSCALL6},
	{GO_VFORK, "syscall.rawVforkSyscall", CODE("\x48\x8b\x44\x24\x08\x41\x5c\x0f\x05")},
	{GO_EXIT, "runtime.exit", CALL("\xe7\x00")},
	{GO_SIGACTION, "runtime.rt_sigaction", CALL("\x0d\x00")},
	{GO_SET_TLS, "runtime.settls", CODE("\x48\xc7\xc0\x9e\x00\x00\x00\x0f\x05")},
	{GO_NEW_THREAD, "runtime.clone", CALL("\x38\x00")},
	{GO_END_THREAD, "runtime.exitThread", CALL("\x3c\x00")},
	{GO_EPOLL_CREATE, "runtime.epollcreate", CALL("\xd5\x00")},
	{GO_EPOLL_CREATE1, "runtime.epollcreate1", CALL("\x23\x01")},
	{GO_EPOLL_CTL, "runtime.epollctl", CALL("\xe9\x00")},
	{GO_EPOLL_WAIT, "runtime.epollwait", CALL("\x19\x01")},
	{GO_LIBC_SIGACTION, "runtime.callCgoSigaction", CODE("\x48\x83\xe4\xf0\xff\xd0")},
	{GO_ALL_THREADS_DONE, "syscall.runtime_doAllThreadsSyscall", NULL, GO_JUMP_BYTES},
};

struct span {
	const uint8_t *bytes;
	size_t size;
};

/* A function, by offsets from the start of Go's code. */
struct function {
	uint32_t start, end;
};

struct table_header {
	uint8_t mark[8];
	uint64_t function_count, unused[2], names, unused_too[3], functions;
};

struct reading {
	struct span file, version, table, text, interpreter;
	bool has_thread_locals;
	/* A function in assembly may share its name with a wrapper, which the linker puts later. */
	struct function found[GO_SITE_COUNT], start_world;
	const struct known *expected[GO_SITE_COUNT];
};

/* All reading goes through this. It gives as much of the range as there is. */
static struct span part(struct span whole, uint64_t offset, uint64_t size)
{
	if (offset >= whole.size)
		return (struct span){whole.bytes, 0};
	return (struct span){whole.bytes + offset,
			     size < whole.size - offset ? size : whole.size - offset};
}

static bool take(struct span from, uint64_t offset, void *to, size_t size)
{
	from = part(from, offset, size);
	return from.size == size && memcpy(to, from.bytes, size);
}

static bool is_named(struct span names, uint64_t offset, const char *name)
{
	struct span text = part(names, offset, NAME_BYTES);

	return memchr(text.bytes, '\0', text.size) && strcmp((const char *)text.bytes, name) == 0;
}

static const uint8_t *search(struct span in, const void *bytes, size_t size)
{
	return in.size ? memmem(in.bytes, in.size, bytes, size) : NULL;
}

static void read_sections(struct reading *reading, struct go_plan *plan)
{
	const Elf64_Ehdr *elf = &plan->elf;
	struct span headers = part(reading->file, elf->e_shoff, elf->e_shnum * sizeof(Elf64_Shdr));
	Elf64_Shdr section;

	if (!take(headers, elf->e_shstrndx * sizeof(section), &section, sizeof(section)))
		return;
	struct span names = part(reading->file, section.sh_offset, section.sh_size);
	for (size_t at = 0; take(headers, at, &section, sizeof(section)); at += sizeof(section)) {
		struct span content = part(reading->file, section.sh_offset, section.sh_size);
		bool has_version = is_named(names, section.sh_name, ".go.buildinfo");

		plan->is_go |= has_version || is_named(names, section.sh_name, ".note.go.buildid");
		if (has_version)
			reading->version = content;
		/* In a position-independent program, a C linker puts the table in .data.rel.ro. */
		if (is_named(names, section.sh_name, ".gopclntab") ||
		    is_named(names, section.sh_name, ".data.rel.ro.gopclntab") ||
		    (!reading->table.size && is_named(names, section.sh_name, ".data.rel.ro")))
			reading->table = content;
	}
}

static void read_segments(struct reading *reading, struct go_plan *plan)
{
	struct span headers =
		part(reading->file, plan->elf.e_phoff, plan->elf.e_phnum * sizeof(Elf64_Phdr));
	Elf64_Phdr segment;

	for (size_t at = 0; take(headers, at, &segment, sizeof(segment)); at += sizeof(segment)) {
		if (segment.p_type == PT_INTERP)
			reading->interpreter =
				part(reading->file, segment.p_offset, segment.p_filesz);
		reading->has_thread_locals |= segment.p_type == PT_TLS;
		if (segment.p_type == PT_LOAD && segment.p_flags == (PF_R | PF_X) &&
		    plan->elf.e_entry - segment.p_vaddr < segment.p_filesz)
			plan->text = segment;
	}
	reading->text = part(reading->file, plan->text.p_offset, plan->text.p_filesz);
}

static bool knows_version(struct span info)
{
	char text[sizeof("go1.NN")];

	if (!take(info, VERSION_OFFSET, text, sizeof(text)) || memcmp(text, "go1.", 4) != 0)
		return false;
	unsigned tens = (unsigned)text[4] - '0', ones = (unsigned)text[5] - '0';
	return tens < 10 && ones < 10 && tens * 10 + ones >= OLDEST_MINOR &&
	       tens * 10 + ones <= NEWEST_MINOR;
}

/* The mark starts with 0xf0 up to Go 1.19, and 0xf1 since. Names follow the header at once. */
static bool find_table(struct span *table, struct table_header *header)
{
	for (size_t at = 0; take(*table, at, header, sizeof(*header)); at += sizeof(uint64_t))
		if ((header->mark[0] & ~1) == 0xf0 &&
		    memcmp(header->mark + 1, "\xff\xff\xff\0\0\1\x08", 7) == 0 &&
		    header->names - sizeof(*header) < NAME_BYTES) {
			*table = part(*table, at, SIZE_MAX);
			return true;
		}
	return false;
}

static bool read_functions(struct reading *reading, struct go_plan *plan)
{
	struct table_header header;

	if (!find_table(&reading->table, &header))
		return false;
	struct span names = part(reading->table, header.names, SIZE_MAX);
	struct span list = part(reading->table, header.functions, SIZE_MAX);
	for (uint64_t i = 0; i < header.function_count; i++) {
		/* An entry has two words, and a function ends where the next starts. */
		struct {
			uint32_t start, details, end;
		} entry;
		uint32_t name;

		if (!take(list, i * 2 * sizeof(uint32_t), &entry, sizeof(entry)) ||
		    !take(list, entry.details + sizeof(uint32_t), &name, sizeof(name)))
			return false;
		struct function function = {entry.start, entry.end};
		for (const struct known *it = known; it < known + ARRAY_SIZE(known); it++)
			if (!reading->expected[it->site] && is_named(names, name, it->function)) {
				reading->expected[it->site] = it;
				reading->found[it->site] = function;
			}
		if (is_named(names, name, "runtime.startTheWorld"))
			reading->start_world = function;
		plan->uses_libc |= is_named(names, name, "crosscall2");
	}
	return true;
}

static const uint8_t *search_call(struct span body, uint32_t body_start, uint32_t target)
{
	uint32_t distance;

	for (uint32_t at = 0; take(body, at + 1, &distance, sizeof(distance)); at++)
		if (body.bytes[at] == CALL_OPCODE &&
		    body_start + at + GO_JUMP_BYTES + distance == target)
			return body.bytes + at;
	return NULL;
}

static bool find_sites(const struct reading *reading, struct go_plan *plan)
{
	/* The table does not say where Go's code starts, but one function is known by its bytes. */
	const uint8_t *anchor = search(reading->text, SYSCALL6);
	uint64_t start = anchor ? (uint64_t)(anchor - reading->text.bytes) : 0;
	struct span code = part(reading->text, start - reading->found[GO_SYSCALL].start, SIZE_MAX);

	for (enum go_site site = 0; site < GO_SITE_COUNT; site++) {
		const struct known *expected = reading->expected[site];
		struct function function = reading->found[site];
		struct span body = part(part(code, function.start, function.end - function.start),
					0, LONGEST_FUNCTION);

		if (!expected && site < GO_VFORK)
			return false;
		if (!expected)
			continue;
		const uint8_t *at = expected->bytes ? search(body, expected->bytes, expected->size)
						    : search_call(body, function.start,
								  reading->start_world.start);
		if (!at)
			return false;
		plan->sites[site].address =
			plan->text.p_vaddr + (uint64_t)(at - reading->text.bytes);
		plan->sites[site].size = expected->size;
		memcpy(plan->sites[site].bytes, at, expected->size);
	}
	return true;
}

const char *go_plan_parse(struct go_plan *plan, const uint8_t *file, size_t size)
{
	struct reading reading = {.file = {file, size}};

	*plan = (struct go_plan){0};
	if (take(reading.file, 0, &plan->elf, sizeof(plan->elf)) &&
	    memcmp(plan->elf.e_ident, ELFMAG, SELFMAG) == 0 &&
	    plan->elf.e_ident[EI_CLASS] == ELFCLASS64)
		read_sections(&reading, plan);
	if (!plan->is_go)
		return NOT_GO;
	if (plan->elf.e_machine != EM_X86_64)
		return "is a Go program for a processor other than x86-64";
	if (!knows_version(reading.version))
		return UNKNOWN_VERSION;
	read_segments(&reading, plan);
	if (!read_functions(&reading, plan) || !find_sites(&reading, plan))
		return UNKNOWN_CODE;
	/* Two C libraries cannot share a thread. */
	if (!reading.interpreter.size && (plan->uses_libc || reading.has_thread_locals))
		return "is a Go program with a statically linked C library";
	if (plan->uses_libc && search(reading.interpreter, CODE("/ld-musl-")))
		return "is a Go program that is linked with musl";
	return NULL;
}

const char *go_plan_read(struct go_plan *plan, const char *path)
{
	int fd = sys_open(path, O_RDONLY | O_NONBLOCK, 0);
	struct stat file = {0};

	*plan = (struct go_plan){0};
	if (fd < 0)
		return NOT_GO;
	sys_call(SYS_fstat, fd, &file);
	void *bytes = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
	sys_close(fd);
	if (bytes == MAP_FAILED)
		return NOT_GO;
	const char *obstacle = go_plan_parse(plan, bytes, (size_t)file.st_size);
	munmap(bytes, (size_t)file.st_size);
	return obstacle;
}
