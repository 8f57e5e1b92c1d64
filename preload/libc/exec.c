/* Starting other programs, which get plain TCP sockets. */
#include <alloca.h>
#include <string.h>

#include "base/clock.h"
#include "core/status/table.h"
#include "libc/internal.h"
#include "stream/search.h"

#define DRAIN_LIMIT (3 * SECOND)

/* Streams that the exec would close go back to TCP too, since it may fail. */
static void before_exec(void)
{
	faults_before_new_program();
	if (process_is_released())
		return;
	if (fork_memory_is_borrowed()) {
		release_for_spawn();
		return;
	}
	release_for_exec();
	guard_enter();
	streams_await_closed(clock_after(DRAIN_LIMIT));
	status_report();
	guard_leave();
}

static int after_failed_exec(int result)
{
	int error = errno;

	faults_after_new_program();
	if (!process_is_released() && !fork_memory_is_borrowed())
		release_undo_exec();
	errno = error;
	return result;
}

#define EXEC(call) (before_exec(), after_failed_exec(call))

WRAPPER int execve(const char *path, char *const argv[], char *const envp[])
{
	return EXEC(NEXT(execve)(path, argv, envp));
}

WRAPPER int execv(const char *path, char *const argv[])
{
	return EXEC(NEXT(execv)(path, argv));
}

WRAPPER int execvp(const char *file, char *const argv[])
{
	return EXEC(NEXT(execvp)(file, argv));
}

WRAPPER int execvpe(const char *file, char *const argv[], char *const envp[])
{
	return EXEC(NEXT(execvpe)(file, argv, envp));
}

WRAPPER int fexecve(int fd, char *const argv[], char *const envp[])
{
	return EXEC(NEXT(fexecve)(fd, argv, envp));
}

int execveat_of_program(int directory, const char *path, char *const argv[], char *const envp[],
			int flags)
{
	return EXEC((int)with_errno(sys_call(SYS_execveat, directory, path, argv, envp, flags)));
}
ALIAS(execveat, execveat_of_program);

/* The vector is on the stack, since the caller may be the child of vfork() or a signal handler. */
static int exec_list(int (*exec)(const char *, char *const[], char *const[]), const char *name,
		     const char *first, va_list rest, bool ends_with_environment)
{
	size_t count = 0;
	va_list counting;

	va_copy(counting, rest);
	for (const char *argument = first; argument; argument = va_arg(counting, const char *))
		count++;
	va_end(counting);

	char **argv = alloca((count + 1) * sizeof(*argv));
	argv[0] = (char *)first;
	for (size_t i = 1; i <= count; i++)
		argv[i] = va_arg(rest, char *);
	return exec(name, argv, ends_with_environment ? va_arg(rest, char **) : environ);
}

#define DEFINE_EXEC_LIST(name, exec, ends_with_environment)                                        \
	WRAPPER int name(const char *path, const char *first, ...)                                 \
	{                                                                                          \
		va_list rest;                                                                      \
                                                                                                   \
		va_start(rest, first);                                                             \
		int result = exec_list(exec, path, first, rest, ends_with_environment);            \
		va_end(rest);                                                                      \
		return result;                                                                     \
	}

DEFINE_EXEC_LIST(execl, execve, false)
DEFINE_EXEC_LIST(execle, execve, true)
DEFINE_EXEC_LIST(execlp, execvpe, false)

/* These fork and exec inside libc, where no preload sees it. */

static void end_spawn(void *unused)
{
	(void)unused;
	spawn_end();
	faults_after_new_program();
}

/* system() can be cancelled, or left by a handler's jump. */
static void begin_spawn(abandon_handler *abandon)
{
	faults_before_new_program();
	spawn_begin();
	on_abandon(abandon, end_spawn, NULL);
	release_for_spawn();
}

#define RETURN_SPAWN(call)                                                                         \
	abandon_handler abandon;                                                                   \
	begin_spawn(&abandon);                                                                     \
	__typeof__(call) result = (call);                                                          \
	on_abandon_end(&abandon, true);                                                            \
	return result

/* glibc has the last two from 2.39 on. */
#define DEFINE_SPAWN(name)                                                                         \
	static int any_##name(                                                                     \
		int *child, const char *path, const posix_spawn_file_actions_t *actions,           \
		const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])       \
	{                                                                                          \
		if (!NEXT(name))                                                                   \
			return ENOSYS;                                                             \
		RETURN_SPAWN(NEXT(name)(child, path, actions, attributes, argv, envp));            \
	}                                                                                          \
	ALIAS(name, any_##name)

DEFINE_SPAWN(posix_spawn);
DEFINE_SPAWN(posix_spawnp);
DEFINE_SPAWN(pidfd_spawn);
DEFINE_SPAWN(pidfd_spawnp);

WRAPPER int posix_spawn_file_actions_adddup2(posix_spawn_file_actions_t *actions, int fd,
					     int target)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (stream_of(endpoint))
		stream_note_spawn_action(stream_of(endpoint));
	return NEXT(posix_spawn_file_actions_adddup2)(actions, fd, target);
}

WRAPPER int system(const char *command)
{
	RETURN_SPAWN(NEXT(system)(command));
}

WRAPPER FILE *popen(const char *command, const char *mode)
{
	RETURN_SPAWN(NEXT(popen)(command, mode));
}

WRAPPER int wordexp(const char *text, wordexp_t *words, int flags)
{
	if (flags & WRDE_NOCMD || (!strstr(text, "$(") && !strchr(text, '`')))
		return NEXT(wordexp)(text, words, flags);
	RETURN_SPAWN(NEXT(wordexp)(text, words, flags));
}

/* The parent leaves by libc's own _exit(), which would not wait for closed streams. */
WRAPPER int daemon(int keeps_directory, int keeps_streams)
{
	release_everything(REASON_SHARED);
	return NEXT(daemon)(keeps_directory, keeps_streams);
}
