/* NOLINTBEGIN(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
#include <limits.h>
#include <spawn.h>
#include <wordexp.h>

#include "common.h"
#include "ways.h"

#define SPARE_FD 77

static char **holder_for(const struct errand *errand, const char *program)
{
	static char *arguments[3];

	arguments[0] = sibling_path(program);
	arguments[1] = errand_to_text(errand);
	return arguments;
}

static char **holder(const struct errand *errand)
{
	return holder_for(errand, "holder");
}

static int by_execve(struct errand *errand)
{
	return execve(holder(errand)[0], holder(errand), environ);
}

static int by_execv_of_a_static_program(struct errand *errand)
{
	char **arguments = holder_for(errand, "static_holder");

	return execv(arguments[0], arguments);
}

static int by_execvp(struct errand *errand)
{
	return execvp(holder(errand)[0], holder(errand));
}

static int by_execvpe(struct errand *errand)
{
	return execvpe(holder(errand)[0], holder(errand), environ);
}

static int by_execl(struct errand *errand)
{
	return execl(holder(errand)[0], "holder", holder(errand)[1], NULL);
}

static int by_execle_without_the_preload(struct errand *errand)
{
	return execle(holder(errand)[0], "holder", holder(errand)[1], NULL, (char *[]){NULL});
}

static int by_execlp(struct errand *errand)
{
	return execlp(holder(errand)[0], "holder", holder(errand)[1], NULL);
}

static int by_fexecve(struct errand *errand)
{
	return fexecve(open(holder(errand)[0], O_RDONLY | O_CLOEXEC), holder(errand), environ);
}

static int by_execveat(struct errand *errand)
{
	return execveat(AT_FDCWD, holder(errand)[0], holder(errand), environ, 0);
}

static int by_raw_execve(struct errand *errand)
{
	return (int)syscall(SYS_execve, holder(errand)[0], holder(errand), environ);
}

static int after_a_failed_exec(struct errand *errand)
{
	fcntl(errand->fd, F_SETFD, FD_CLOEXEC);
	expect_error(execl("/", "nothing", NULL), EACCES);
	return errand_run(errand, &through_libc);
}

static int by_fork_and_exec(struct errand *errand)
{
	pid_t child = fork();

	if (!child)
		return by_execv_of_a_static_program(errand);
	close(errand->fd);
	child_await(child);
	return EXIT_SUCCESS;
}

static int by_vfork(struct errand *errand)
{
	char **arguments = holder(errand);
	pid_t child = vfork();

	if (!child)
		_exit(execv(arguments[0], arguments));
	child_await(child);
	return EXIT_SUCCESS;
}

/* As Python's subprocess module does it. */
static int by_vfork_onto_standard_input(struct errand *errand)
{
	int fd = errand->fd, report = errand->report;

	fcntl(fd, F_SETFD, FD_CLOEXEC);
	errand->fd = STDIN_FILENO;
	errand->report = STDOUT_FILENO;
	char **arguments = holder_for(errand, "static_holder");
	pid_t child = vfork();
	if (!child) {
		dup2(fd, STDIN_FILENO);
		dup2(report, STDOUT_FILENO);
		close_range(STDERR_FILENO + 1, UINT_MAX, 0);
		_exit(execv(arguments[0], arguments));
	}
	close(fd);
	child_await(child);
	return EXIT_SUCCESS;
}

/* The child's own descriptors take the numbers of ours, by which it would wake our thread. */
static int by_vfork_over_our_descriptors(struct errand *errand)
{
	char **arguments = holder_for(errand, "static_holder");
	int null = open("/dev/null", O_RDWR);
	pid_t child = vfork();

	if (!child) {
		for (int fd = 0; (fd = next_high_descriptor(fd)) >= 0; fd++)
			dup2(null, fd);
		_exit(execv(arguments[0], arguments));
	}
	child_await(child);
	return EXIT_SUCCESS;
}

static int after_a_vfork_that_reuses_the_number(struct errand *errand)
{
	int fd = errand->fd, null = open("/dev/null", O_RDWR);
	pid_t child = vfork();

	if (!child) {
		close(fd);
		dup2(null, fd);
		if (write(fd, "stray", 5) == 5 && shutdown(fd, SHUT_RDWR) != 0)
			execl("/bin/true", "true", NULL);
		_exit(EXIT_FAILURE);
	}
	child_await(child);
	return errand_run(errand, &through_libc);
}

static int spawn(__typeof__(posix_spawn) call, const posix_spawn_file_actions_t *actions,
		 char **arguments)
{
	pid_t child;

	expect(call(&child, arguments[0], actions, NULL, arguments, environ), 0);
	child_await(child);
	return EXIT_SUCCESS;
}

static int by_posix_spawn(struct errand *errand)
{
	return spawn(posix_spawn, NULL, holder_for(errand, "static_holder"));
}

static int by_posix_spawnp(struct errand *errand)
{
	return spawn(posix_spawnp, NULL, holder(errand));
}

static int by_a_spawn_action(struct errand *errand)
{
	static posix_spawn_file_actions_t actions;

	fcntl(errand->fd, F_SETFD, FD_CLOEXEC);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, errand->fd, SPARE_FD);
	errand->fd = SPARE_FD;
	return spawn(posix_spawn, &actions, holder(errand));
}

static int after_a_spawn_that_leaves_it_out(struct errand *errand)
{
	fcntl(errand->fd, F_SETFD, FD_CLOEXEC);
	return spawn(posix_spawn, NULL, (char *[]){"/bin/true", NULL}) ||
	       errand_run(errand, &through_libc);
}

static const char *command(const struct errand *errand)
{
	setenv("HOLDER", holder(errand)[0], true);
	setenv("ERRAND", holder(errand)[1], true);
	return "\"$HOLDER\" $ERRAND";
}

static int by_system(struct errand *errand)
{
	return system(command(errand)) != 0;
}

static int by_popen(struct errand *errand)
{
	return pclose(popen(command(errand), "r")) != 0;
}

static int by_wordexp(struct errand *errand)
{
	static wordexp_t words;
	char text[64];

	snprintf(text, sizeof(text), "$(%s && echo done)", command(errand));
	return wordexp(text, &words, WRDE_SHOWERR);
}

const struct way ways_of_executing[] = {
	WAY(by_execve, HANDED_BACK),
	WAY(by_execv_of_a_static_program, HANDED_BACK),
	WAY(by_execvp, HANDED_BACK),
	WAY(by_execvpe, HANDED_BACK),
	WAY(by_execl, HANDED_BACK),
	WAY(by_execle_without_the_preload, HANDED_BACK),
	WAY(by_execlp, HANDED_BACK),
	WAY(by_fexecve, HANDED_BACK),
	WAY(by_execveat, HANDED_BACK),
	WAY(by_raw_execve, HANDED_BACK),
	WAY(after_a_failed_exec, EITHER),
	WAY(by_fork_and_exec, HANDED_BACK),
	WAY(by_vfork, HANDED_BACK),
	WAY(by_vfork_onto_standard_input, HANDED_BACK),
	WAY(by_vfork_over_our_descriptors, HANDED_BACK),
	WAY(after_a_vfork_that_reuses_the_number, UNDISTURBED),
	WAY(by_posix_spawn, HANDED_BACK),
	WAY(by_posix_spawnp, HANDED_BACK),
	WAY(by_a_spawn_action, HANDED_BACK),
	WAY(after_a_spawn_that_leaves_it_out, UNDISTURBED),
	WAY(by_system, HANDED_BACK),
	WAY(by_popen, HANDED_BACK),
	WAY(by_wordexp, HANDED_BACK),
	{0},
};
/* NOLINTEND(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
