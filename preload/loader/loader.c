/*
 * librspreload.so itself: the first stage, which any dynamic linker can load into any program. It
 * needs no library and no symbol version. Each function that it exports jumps through a slot: to
 * the main library's wrapper where that library fits the program, and else to the next definition.
 *
 * It is built to leave the floating-point registers alone, since they may hold arguments.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/membarrier.h>
#include <stddef.h>
#include <sys/syscall.h>

/* Made by the build, from the main library. */
#include <exports.h>

#include "loader/lookup.h"
#include "loader/mark.h"

/* The main library for each libc. name_beside() needs them to be of one length. */
#define MAIN_NAME "librspreload-main.so"
#define MUSL_NAME "librspreload-musl.so"

#pragma weak __errno_location
extern char **environ __attribute__((weak));
extern char has_asan __asm__("__asan_init") __attribute__((weak));
extern char has_tsan __asm__("__tsan_init") __attribute__((weak));
extern char has_msan __asm__("__msan_init") __attribute__((weak));

struct slot {
	void *target; /* at first, code that calls choose_target() */
	char name[];
};

/* clang-format off */
#ifdef __x86_64__
#define JUMP(slot) "jmp *" slot "(%rip)\n1: lea " slot "(%rip), %r11\njmp first_call\n"
#define PUSH(name) "push %" #name "\n.cfi_adjust_cfa_offset 8\n"
#define POP(name) "pop %" #name "\n.cfi_adjust_cfa_offset -8\n"
#define FIRST_CALL \
	PUSH(rax) PUSH(rdi) PUSH(rsi) PUSH(rdx) PUSH(rcx) PUSH(r8) PUSH(r9) \
	"mov %r11, %rdi\ncall choose_target\nmov %rax, %r11\n" \
	POP(r9) POP(r8) POP(rcx) POP(rdx) POP(rsi) POP(rdi) POP(rax) "jmp *%r11\n"
#else
/* `hint 34` admits an indirect branch where the processor checks them. */
#define JUMP(slot) "hint 34\nadr x16, " slot "\nldr x17, [x16]\nbr x17\n1: hint 34\nb first_call\n"
#define PAIRS(verb) verb " x0, x1, [sp, 16]\n" verb " x2, x3, [sp, 32]\n" \
	verb " x4, x5, [sp, 48]\n" verb " x6, x7, [sp, 64]\n"
#define FIRST_CALL \
	"stp x29, x30, [sp, -80]!\n.cfi_def_cfa_offset 80\n.cfi_offset x30, -72\n" PAIRS("stp") \
	"mov x0, x16\nbl choose_target\nmov x17, x0\n" PAIRS("ldp") \
	"ldp x29, x30, [sp], 80\n.cfi_def_cfa_offset 0\n.cfi_restore x30\nbr x17\n"
#endif

#define EXPORT(name) \
	".globl " name "\n.type " name ", %function\n" name ": " JUMP("2f") \
	".size " name ", . - " name "\n" \
	".pushsection .data\n.balign 8\n2: .quad 1b\n.asciz \"" name "\"\n.popsection\n"

__asm__(".pushsection .text\n.balign 4\n.cfi_startproc\n" EXPORTS(EXPORT) EXPORT("dl_iterate_phdr")
	"first_call: " FIRST_CALL ".cfi_endproc\n.popsection\n");
/* clang-format on */

/* The store of `is_settled` also carries `library`. Two threads that both begin do no harm. */
static _Atomic bool has_begun, is_settled;
static const struct link_map *library;

static void *find_next(const char *name)
{
	return loader_find_after(loader_self(), name);
}

#define NEXT(name) ((__typeof__(name) *)find_next(#name))

/* Writes the path of the main library, if that is in the folder of `file`. */
static bool name_beside(char path[PATH_MAX], const char *file)
{
	const char *name = loader_is_musl() ? MUSL_NAME : MAIN_NAME;
	size_t folder = 0;

	for (size_t i = 0; file[i]; i++) {
		if (i + sizeof(MAIN_NAME) >= PATH_MAX)
			return false;
		path[i] = file[i];
		folder = file[i] == '/' ? i + 1 : folder;
	}
	for (size_t i = 0; i < sizeof(MAIN_NAME); i++)
		path[folder + i] = name[i];
	return true;
}

/* NULL under a libc that is too old for the main library. The program's dlerror() stays clear. */
static void *open_library(void)
{
	char *(*resolve)(const char *, char *) = find_next("realpath"), path[PATH_MAX];
	const char *own_path = loader_self()->l_name;
	long (*call)(long, ...) = find_next("syscall");

	/* Otherwise musl's dlopen() leaves ignored the signal that is SIGRTMIN to a glibc child. */
	if (loader_is_musl())
		call(SYS_membarrier, (long)MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0L);
	void *opened = name_beside(path, own_path) ? NEXT(dlopen)(path, RTLD_NOW) : NULL;

	/* We may have been loaded through a link in another folder. */
	if (!opened && resolve(own_path, path) && name_beside(path, path))
		opened = NEXT(dlopen)(path, RTLD_NOW);
	if (!opened)
		NEXT(dlerror)();
	return opened;
}

/* A sanitizer wraps the same calls as we do, and an earlier copy of ours serves the program. */
static bool fits(void)
{
	bool is_glibc = find_next("gnu_get_libc_version") && find_next("__libc_malloc");

	return !&has_asan && !&has_tsan && !&has_msan && (is_glibc || loader_is_musl()) &&
	       find_next("dlopen") && loader_self() == loader_first_of_ours();
}

static bool is_marked(void)
{
	long (*call)(long, ...) = find_next("syscall");

	return call(SYS_mprotect, (long)MARK_ADDRESS, 0L, 0L) && errno == MARK_ERROR;
}

__attribute__((constructor)) static void load(void)
{
	if (has_begun)
		return;
	has_begun = true;
	if (fits()) {
		int saved_errno = errno;

		library = is_marked() ? NULL : open_library();
		errno = saved_errno;
	}
	is_settled = true;
}

/*
 * The fork handlers that are registered first run last before a fork, and first after it. Those
 * that take our locks must be these, or another library's would run under them. So a place is kept
 * for them at the first registration, if that comes before the main library is loaded.
 */
typedef void fork_handler(void);
int register_at_fork(fork_handler *prepare, fork_handler *parent, fork_handler *child,
		     void *object) __asm__("__register_atfork")
	__attribute__((visibility("default")));

/* They are set once, while the constructors run. */
static fork_handler *inner_handlers[3];

#define RUN_INNER(index)                                                                           \
	static void run_inner_##index(void)                                                        \
	{                                                                                          \
		if (inner_handlers[index])                                                         \
			inner_handlers[index]();                                                   \
	}
RUN_INNER(0)
RUN_INNER(1)
RUN_INNER(2)

int register_at_fork(fork_handler *prepare, fork_handler *parent, fork_handler *child, void *object)
{
	static bool has_place;
	__typeof__(register_at_fork) *next = find_next("__register_atfork");

	if (!next)
		return ENOSYS;
	if (!has_begun && !has_place && fits())
		has_place = !next(run_inner_0, run_inner_1, run_inner_2, NULL);
	if (!has_place || !has_begun || is_settled || inner_handlers[0])
		return next(prepare, parent, child, object);
	inner_handlers[0] = prepare;
	inner_handlers[1] = parent;
	inner_handlers[2] = child;
	return 0;
}

struct visit {
	int (*visitor)(struct dl_phdr_info *object, size_t size, void *argument);
	void *argument;
};

static int visit_other(struct dl_phdr_info *object, size_t size, void *argument)
{
	const struct visit *visit = argument;

	return object->dlpi_addr == loader_self()->l_addr
		       ? 0
		       : visit->visitor(object, size, visit->argument);
}

/* ASan ends the program unless its runtime is the first library that it sees. */
static int iterate_without_us(int (*visitor)(struct dl_phdr_info *, size_t, void *), void *argument)
{
	return NEXT(dl_iterate_phdr)(visit_other, &(struct visit){visitor, argument});
}

/* For a name that this libc lacks, which a program can have found only by asking for it. */
static int missing(void)
{
	errno = ENOSYS;
	return -1;
}

/* musl's dynamic linker gives sendfile() for sendfile64(), and so on, if nobody defines those. */
static void *find_without_64(const char *name)
{
	char shorter[NAME_MAX];
	size_t length = 0;

	for (; name[length] && !loader_names_equal(name + length, "64"); length++)
		shorter[length] = name[length];
	shorter[length] = '\0';
	return find_next(shorter);
}

/*
 * Other libraries' constructors run before ours. Their calls pass us by, since dlopen() would
 * deadlock inside an allocator that is starting. But we must know of handlers and epoll sets.
 */
static bool needs_library_at_once(const char *name)
{
	static const char names[][sizeof("epoll_create1")] = {"sigaction",     "signal",
							      "__sysv_signal", "signalfd",
							      "epoll_create",  "epoll_create1"};
	bool is_listed = false;

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		is_listed |= loader_names_equal(name, names[i]);
	/* libc sets the environment when it has started. */
	return is_listed && &environ && environ;
}

__attribute__((used)) static void *choose_target(struct slot *slot)
{
	if (!has_begun && needs_library_at_once(slot->name))
		load();
	bool is_final = is_settled;
	void *target = is_final && library ? loader_find_in(library, slot->name) : NULL;

	if (&has_asan && loader_names_equal(slot->name, "dl_iterate_phdr"))
		target = iterate_without_us;
	if (!target && !(target = find_next(slot->name)) && !(target = find_without_64(slot->name)))
		return missing;
	if (is_final)
		__atomic_store_n(&slot->target, target, __ATOMIC_RELEASE);
	return target;
}
