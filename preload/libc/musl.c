/* What glibc does for the preload and musl does not. Only the build for musl has this file. */
#include "core/linkage.h"
#include "libc/fortify.h"
#include "libc/internal.h"
#include "wait/service.h"

/* Where x86-64's setjmp() keeps the stack pointer. */
#define JUMP_STACK_POINTER 6

/* Our code lies between these. */
extern const char own_start[] __asm__("__ehdr_start") __attribute__((visibility("hidden")));
extern const char own_end[] __asm__("_DYNAMIC") __attribute__((visibility("hidden")));

#define LIBC_FUNCTIONS(X) X(fdopen) X(fopen) X(freopen) X(longjmp) X(popen) X(tmpfile)

static struct {
#define MEMBER(name) __typeof__(name) *(name);
	LIBC_FUNCTIONS(MEMBER)
} libc;

static struct __ptcb *innermost_cleanup(void)
{
	struct __ptcb probe;

	_pthread_cleanup_push(&probe, NULL, NULL);
	_pthread_cleanup_pop(&probe, 0);
	return probe.__next;
}

static bool is_ours(const struct __ptcb *cleanup)
{
	return (uintptr_t)cleanup->__f - (uintptr_t)own_start < (uintptr_t)(own_end - own_start);
}

/* Frames on the stack for signals are younger than all others, wherever that stack lies. */
static bool is_younger(uintptr_t frame, uintptr_t other)
{
	stack_t stack = {0};

	sys_call(SYS_sigaltstack, NULL, &stack);
	bool is_on_it = frame - (uintptr_t)stack.ss_sp < stack.ss_size;
	return is_on_it == (other - (uintptr_t)stack.ss_sp < stack.ss_size) ? frame < other
									    : is_on_it;
}

/* A handler may jump out of a call of ours. glibc then runs what on_abandon() has registered. */
WRAPPER void longjmp(jmp_buf place, int value)
{
	for (struct __ptcb *cleanup;
	     (cleanup = innermost_cleanup()) && is_ours(cleanup) &&
	     is_younger((uintptr_t)cleanup, place->__jb[JUMP_STACK_POINTER]);)
		_pthread_cleanup_pop(cleanup, 1);
	/* Plain setjmp() leaves anything there, which at worst costs a system call. */
	faults_expect_mask((const sigset_t *)place->__ss);
	libc.longjmp(place, value);
	__builtin_unreachable();
}
/* In musl it is sigsetjmp() that restores the mask. */
ALIAS(_longjmp, longjmp);
ALIAS(siglongjmp, longjmp);

/*
 * A program may put a socket under a file that it has opened. stdio has no tables here: each file
 * points at the functions that make its system calls. This is how a FILE begins.
 */
struct file_calls {
	void *before_close[3];
	int (*close)(FILE *file);
	void *before_read[4];
	size_t (*read)(FILE *file, unsigned char *bytes, size_t size);
	size_t (*write)(FILE *file, const unsigned char *bytes, size_t size);
};

/* Those of a file that has a descriptor. */
static struct file_calls libc_file;

static void pin_file(FILE *file)
{
	if (descriptor_table_is_used())
		pin_descriptor(fileno(file), REASON_STDIO);
}

static size_t file_read(FILE *file, unsigned char *bytes, size_t size)
{
	pin_file(file);
	return libc_file.read(file, bytes, size);
}

static size_t file_write(FILE *file, const unsigned char *bytes, size_t size)
{
	pin_file(file);
	return libc_file.write(file, bytes, size);
}

static int file_close(FILE *file)
{
	forget_descriptor(fileno(file));
	return libc_file.close(file);
}

/* A file that is not laid out as we expect is left alone. */
static FILE *watch(FILE *file)
{
	struct file_calls *calls = (struct file_calls *)file;

	if (file && calls->close == libc_file.close && calls->read == libc_file.read &&
	    calls->write == libc_file.write) {
		calls->close = file_close;
		calls->read = file_read;
		calls->write = file_write;
	}
	return file;
}

WRAPPER FILE *fopen(const char *path, const char *mode)
{
	return watch(libc.fopen(path, mode));
}

WRAPPER FILE *freopen(const char *path, const char *mode, FILE *file)
{
	pin_file(file);
	forget_descriptor(fileno(file));
	return watch(libc.freopen(path, mode, file));
}

WRAPPER FILE *tmpfile(void)
{
	return watch(libc.tmpfile());
}

static FILE *watched_fdopen(int fd, const char *mode)
{
	return watch(libc.fdopen(fd, mode));
}

static FILE *watched_popen(const char *command, const char *mode)
{
	return watch(libc.popen(command, mode));
}

static int find_thread_list_lock(void *lock)
{
	return (int)sys_call(SYS_prctl, PR_GET_TID_ADDRESS, lock);
}

/*
 * A thread that ends has the kernel unlock musl's list of threads. Until 1.2.5, fork() forgets to
 * ask for that, and the threads that outlive the main one would hang. Ours knows the address.
 */
void musl_before_main_thread_ends(void)
{
	int *lock = NULL;

	if (service_writable_fd() < 0)
		return;
	guard_enter();
	service_call(find_thread_list_lock, &lock);
	guard_leave();
	if (lock)
		sys_call(SYS_set_tid_address, lock);
	else
		release_for_good(REASON_DISPLACED);
}

static void (*last_at_exit)(int status, void *argument);

/* It has one caller, which needs neither the status nor the argument. */
int on_exit(void (*run)(int status, void *argument), void *argument)
{
	(void)argument;
	last_at_exit = run;
	return 0;
}

/* musl runs the exit handlers first, and then destructors in the reverse order of loading. */
__attribute__((destructor)) static void end(void)
{
	if (last_at_exit)
		last_at_exit(0, NULL);
}

/* From 1.2.5 on, musl's clone() refuses to make a thread. */
static int clone_thread(int (*run)(void *), void *stack, int flags, void *argument,
			pid_t *parent_id, void *storage, pid_t *child_id)
{
	register pid_t *r10 __asm__("r10") = child_id;
	register void *r8 __asm__("r8") = storage;
	long result = SYS_clone;

	__asm__ volatile("syscall; test %%eax, %%eax; jnz 1f\n"
			 "mov %[argument], %%rdi; call *%[run]\n"
			 "mov %%eax, %%edi; mov %[exit], %%eax; syscall\n"
			 "1:"
			 : "+a"(result)
			 : "D"((long)flags), "S"(stack), "d"(parent_id), "r"(r10),
			   "r"(r8), [run] "b"(run), [argument] "r"(argument), [exit] "i"(SYS_exit)
			 : "rcx", "r11", "cc", "memory");
	return (int)with_errno(result);
}

static ssize_t kernels_preadv2(int fd, const struct iovec *vector, int count, off_t at, int flags)
{
	return with_errno(sys_call(SYS_preadv2, fd, vector, count, at, 0, flags));
}

static ssize_t kernels_pwritev2(int fd, const struct iovec *vector, int count, off_t at, int flags)
{
	return with_errno(sys_call(SYS_pwritev2, fd, vector, count, at, 0, flags));
}

/* musl has no fortified calls, but libsodium and programs that were built for glibc make them. */

void report_overflow(void)
{
	abort();
}

int unchecked_vasprintf(char **text, int level, const char *format,
			va_list arguments) __asm__("__vasprintf_chk");
int unchecked_vasprintf(char **text, int level, const char *format, va_list arguments)
{
	(void)level;
	return vasprintf(text, format, arguments);
}

static int unchecked_vdprintf(int fd, int level, const char *format, va_list arguments)
{
	(void)level;
	return NEXT(vdprintf)(fd, format, arguments);
}

void checked_bzero(void *bytes, size_t size, size_t room) __asm__("__explicit_bzero_chk");
void checked_bzero(void *bytes, size_t size, size_t room)
{
	check_fits(size, room);
	explicit_bzero(bytes, size);
}

/* While this is set, malloc_is_thread_safe() distrusts an allocator that it does not know. */
char may_lack_locks __asm__("__libc_single_threaded");

/* Ahead of the other constructors, so that no wrapper finds its next definition missing. */
__attribute__((constructor(101))) static void fill_gaps(void)
{
#define FIND(name) libc.name = next_definition(#name);
	LIBC_FUNCTIONS(FIND)
	may_lack_locks = strcmp(linkage_path_of(malloc), linkage_path_of(libc.longjmp)) != 0;
	libc_file = *(struct file_calls *)stderr;
	libc_file.read = ((struct file_calls *)stdin)->read;
	next_functions.next_fdopen = watched_fdopen;
	next_functions.next_popen = watched_popen;
	next_functions.next___clone = (void *)clone_thread;
	next_functions.next___vdprintf_chk = unchecked_vdprintf;
	next_functions.next_preadv2 = NEXT(preadv2) ?: kernels_preadv2;
	next_functions.next_pwritev2 = NEXT(pwritev2) ?: kernels_pwritev2;
	next_functions.next_sysv_signal = next_definition("__sysv_signal");
}
