/*
 * The bytes before each `syscall` instruction become a jump to a trampoline, which runs them and
 * jumps to a stub. The instruction itself stays, for the calls that the stub hands back.
 */
#include "go/divert.h"

#include <errno.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "go/calls.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers */

#define PAGE 4096UL
/* How far a jump of five bytes can go, with a margin. */
#define REACH (1UL << 30)
#define SEARCH_STEP (1UL << 20)
#define TRAMPOLINE_BYTES 64
#define JUMP_OPCODE 0xe9

#define REFUSED "is a Go program in a sandbox that forbids changing code"

/* Below the program, so that its heap may grow. */
static uint8_t *map_page_near(uintptr_t text)
{
	for (uintptr_t distance = SEARCH_STEP; distance < REACH && distance < text;
	     distance += SEARCH_STEP) {
		void *wanted = (void *)(text - distance);
		void *page = mmap(wanted, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
				  -1, 0);

		if (page == wanted)
			return page;
		if (page == MAP_FAILED)
			break;
		munmap(page, PAGE);
	}
	return NULL;
}

static void write_trampoline(uint8_t *to, enum go_site site, const uint8_t *code, size_t size)
{
	uintptr_t stub = (uintptr_t)(site == GO_VFORK ? go_enter_vfork : go_enter), next;

	if (site == GO_ALL_THREADS_DONE) {
		int32_t distance;

		memcpy(&distance, code + 1, sizeof(distance));
		next = (uintptr_t)(code + GO_JUMP_BYTES + distance);
		stub = (uintptr_t)go_enter_all_threads_done;
	} else {
		to = mempcpy(to, code, size - GO_SYSCALL_BYTES);
		next = go_sites[site] = (uintptr_t)code + size - GO_SYSCALL_BYTES;
	}
	to = mempcpy(to, "\x49\xbb", 2); /* movabs $next, %r11 */
	to = mempcpy(to, &next, sizeof(next));
	to = mempcpy(to, "\xff\x25\0\0\0\0", 6); /* jmp *0(%rip) */
	memcpy(to, &stub, sizeof(stub));
}

static void patch(enum go_site site, uint8_t *code, const uint8_t *trampoline)
{
	/*
	 * If libc's sigaction() says EINVAL, Go asks the kernel. Its handlers then stay out of the
	 * preload's wrapper, which would run some on our C stack, where Go aborts.
	 */
	static const uint8_t give_einval[] = {0xb8, EINVAL, 0, 0, 0, 0x90};
	int32_t distance = (int32_t)(trampoline - (code + GO_JUMP_BYTES));

	if (site == GO_LIBC_SIGACTION) {
		memcpy(code, give_einval, sizeof(give_einval));
		return;
	}
	if (site != GO_ALL_THREADS_DONE)
		code[0] = JUMP_OPCODE;
	memcpy(code + 1, &distance, sizeof(distance));
}

const char *rspreload_go_divert(const struct go_plan *plan, uintptr_t base, const char *program)
{
	uintptr_t text = (base + plan->text.p_vaddr) & -PAGE;
	size_t size = base + plan->text.p_vaddr + plan->text.p_filesz - text;
	uint8_t *code[GO_SITE_COUNT], *page = size < REACH ? map_page_near(text) : NULL;
	const char *obstacle = page ? NULL : "is a Go program with no free memory near its code";

	for (enum go_site site = 0; !obstacle && site < GO_SITE_COUNT; site++) {
		const struct go_code *found = &plan->sites[site];

		code[site] = found->address ? (uint8_t *)(base + found->address) : NULL;
		if (code[site] && memcmp(code[site], found->bytes, found->size) != 0)
			obstacle = "is a Go program whose code a debugger or a tracer has changed";
		else if (code[site])
			write_trampoline(page + (size_t)site * TRAMPOLINE_BYTES, site, code[site],
					 found->size);
	}
	/* The code stays executable, since a sandbox might not let it become so again. */
	if (!obstacle && (mprotect(page, PAGE, PROT_READ | PROT_EXEC) ||
			  mprotect((void *)text, size, PROT_READ | PROT_WRITE | PROT_EXEC)))
		obstacle = REFUSED;
	if (obstacle) {
		if (page)
			munmap(page, PAGE);
		return obstacle;
	}
	bool is_ready = go_prepare_calls(program);
	for (enum go_site site = 0; is_ready && site < GO_SITE_COUNT; site++)
		if (code[site])
			patch(site, code[site], page + (size_t)site * TRAMPOLINE_BYTES);
	mprotect((void *)text, size, PROT_READ | PROT_EXEC);
	return is_ready ? NULL : "is a Go program that cannot start a thread";
}

/* NOLINTEND(performance-no-int-to-ptr) */

const char *rspreload_go_divert_self(void)
{
	struct go_plan plan;
	const char *obstacle = go_plan_read(&plan, "/proc/self/exe");

	if (!obstacle && !plan.uses_libc)
		obstacle = "is a Go program without cgo, which needs `rspreload run --go`";
	return obstacle ?: rspreload_go_divert(&plan, getauxval(AT_ENTRY) - plan.elf.e_entry, NULL);
}
