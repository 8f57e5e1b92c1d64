#include "core/next.h"

#include <dlfcn.h>
#include <stdbool.h>

/* Allocators call these while they start, when a dlsym() that allocates would deadlock. */

static ssize_t early_read(int fd, void *buffer, size_t size)
{
	return with_errno(sys_read(fd, buffer, size));
}

static ssize_t early_write(int fd, const void *buffer, size_t size)
{
	return with_errno(sys_write(fd, buffer, size));
}

static int early_close(int fd)
{
	return (int)with_errno(sys_close(fd));
}

TAKES_ALL_ARGUMENTS static long early_syscall(long number, ...)
{
	long a[6];
	va_list arguments;

	va_start(arguments, number);
	for (size_t i = 0; i < ARRAY_SIZE(a); i++)
		a[i] = va_arg(arguments, long);
	va_end(arguments);
	return with_errno(sys_call(number, a[0], a[1], a[2], a[3], a[4], a[5]));
}

struct next_functions next_functions = {
	.next_read = early_read,
	.next_write = early_write,
	.next_close = early_close,
	.next_syscall = early_syscall,
};

void *next_definition(const char *name)
{
	int saved_errno = errno;
	void *definition = dlsym(RTLD_NEXT, name);

	/* A name that this libc lacks must not become the program's dlerror(). */
	if (!definition)
		dlerror();
	errno = saved_errno;
	return definition;
}

void next_resolve(void)
{
	/* Later, libc's table may lead back to us. Threads that race here store the same values. */
	static _Atomic bool is_done;

	if (is_done)
		return;
#define RESOLVE(name) next_functions.next_##name = next_definition(#name);
	NEXT_FUNCTIONS(RESOLVE)
	UNDECLARED_FUNCTIONS(RESOLVE)
#undef RESOLVE
	is_done = true;
}
