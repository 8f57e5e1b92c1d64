/* NOLINTBEGIN(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
#include "spawns.h"

#include <spawn.h>
#include <sys/wait.h>

#include "common.h"

static char *const arguments[] = {"/bin/true", NULL};

static void by_system(void)
{
	expect(system("true"), 0);
}

static void by_popen(void)
{
	expect(pclose(popen("true", "r")), 0);
}

static void by_posix_spawn(void)
{
	pid_t child;

	expect(posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ), 0);
	child_await(child);
}

static void by_vfork(void)
{
	pid_t child = vfork();

	if (!child)
		_exit(execv(arguments[0], arguments));
	child_await(child);
}

static void by_fork(void)
{
	pid_t child = fork();

	if (!child)
		_exit(execv(arguments[0], arguments));
	child_await(child);
}

void (*const spawns[SPAWN_COUNT])(void) = {by_system, by_popen, by_posix_spawn, by_vfork, by_fork};

void fork_worker(int signal)
{
	pid_t child = fork();
	int status;

	if (!child)
		_exit(raise(signal));
	expect(waitpid(child, &status, 0), child);
	expect(status, signal);
}
/* NOLINTEND(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
