#include <linux/sched.h>
#include <sched.h>
#include <sys/wait.h>

#include "common.h"
#include "ways.h"

static int run(struct errand *errand)
{
	return errand_run(errand, &through_libc);
}

static int status_of(pid_t child)
{
	child_await(child);
	return EXIT_SUCCESS;
}

static int run_in(pid_t child, struct errand *errand)
{
	if (!child)
		_exit(run(errand));
	return status_of(child);
}

/* Forks a child that waits until the parent has closed `*gate`, or has gone. */
static pid_t fork_behind_gate(int *gate)
{
	int ends[2];
	char byte;

	expect(pipe(ends), 0);
	pid_t child = fork();
	close(ends[child ? 0 : 1]);
	if (!child)
		expect(read(ends[0], &byte, 1), 0);
	*gate = ends[1];
	return child;
}

static int child_goes_on_parent_idles(struct errand *errand)
{
	return run_in(fork(), errand);
}

static int child_goes_on_parent_closes(struct errand *errand)
{
	pid_t child = fork();

	if (child)
		close(errand->fd);
	return run_in(child, errand);
}

static int child_goes_on_parent_closed_first(struct errand *errand)
{
	int gate;
	pid_t child = fork_behind_gate(&gate);

	if (child) {
		close(errand->fd);
		close(gate);
	}
	return run_in(child, errand);
}

static int child_goes_on_parent_exits(struct errand *errand)
{
	return fork() ? EXIT_SUCCESS : run(errand);
}

static int child_goes_on_parent_exited_first(struct errand *errand)
{
	int gate;

	if (fork_behind_gate(&gate))
		_exit(EXIT_SUCCESS);
	return run(errand);
}

static int child_goes_on_parent_executed(struct errand *errand)
{
	int gate;

	fcntl(errand->fd, F_SETFD, FD_CLOEXEC);
	return fork_behind_gate(&gate) ? execl("/bin/true", "true", NULL) : run(errand);
}

static int child_goes_on_after_parent_read(struct errand *errand)
{
	int gate;
	pid_t child = fork_behind_gate(&gate);
	char first[100];

	if (child) {
		expect(recv(errand->fd, first, sizeof(first), MSG_WAITALL), sizeof(first));
		close(gate);
	}
	errand->in.offset += sizeof(first);
	errand->unread -= sizeof(first);
	return run_in(child, errand);
}

static int grandchild_goes_on(struct errand *errand)
{
	pid_t child = fork();

	if (child)
		return status_of(child);
	return child_goes_on_parent_exited_first(errand);
}

static int parent_goes_on_child_idles(struct errand *errand)
{
	int gate;
	pid_t child = fork_behind_gate(&gate);

	if (!child)
		return EXIT_SUCCESS;
	int status = run(errand);
	close(gate);
	return status | status_of(child);
}

static int parent_goes_on_child_closes(struct errand *errand)
{
	pid_t child = fork();

	return child ? status_of(child) | run(errand) : close(errand->fd);
}

static int parent_goes_on_child_exits(struct errand *errand)
{
	pid_t child = fork();

	return child ? status_of(child) | run(errand) : EXIT_SUCCESS;
}

static int parent_goes_on_child_is_killed(struct errand *errand)
{
	pid_t child = fork();

	if (!child)
		raise(SIGKILL);
	expect(waitpid(child, NULL, 0), child);
	return run(errand);
}

static int parent_goes_on_child_executes(struct errand *errand)
{
	fcntl(errand->fd, F_SETFD, FD_CLOEXEC);
	pid_t child = fork();
	return child ? status_of(child) | run(errand) : execl("/bin/true", "true", NULL);
}

static int parent_goes_on_after_child_peeked(struct errand *errand)
{
	pid_t child = fork();
	char byte;

	if (child)
		return status_of(child) | run(errand);
	return recv(errand->fd, &byte, 1, MSG_PEEK) != 1 || !seeded_match(errand->in, &byte, 1);
}

static int by_daemon(struct errand *errand)
{
	return daemon(true, true) || run(errand);
}

static int by_fork_without_handlers(struct errand *errand)
{
	return run_in(_Fork(), errand);
}

static int by_raw_clone(struct errand *errand)
{
	return run_in((pid_t)syscall(SYS_clone, SIGCHLD, NULL, NULL, NULL, NULL), errand);
}

static int by_raw_clone3(struct errand *errand)
{
	struct clone_args arguments = {.exit_signal = SIGCHLD};

	return run_in((pid_t)syscall(SYS_clone3, &arguments, sizeof(arguments)), errand);
}

static int run_cloned(void *errand)
{
	return run(errand);
}

static int clone_with(int flags, struct errand *errand)
{
	_Alignas(64) char stack[256 * KIB];

	return status_of(clone(run_cloned, stack + sizeof(stack), flags | SIGCHLD, errand));
}

static int by_clone(struct errand *errand)
{
	return clone_with(0, errand);
}

static int by_clone_sharing_descriptors(struct errand *errand)
{
	return clone_with(CLONE_FILES, errand);
}

const struct way ways_of_forking[] = {
	WAY(child_goes_on_parent_idles, HANDED_BACK),
	WAY(child_goes_on_parent_closes, HANDED_BACK),
	WAY(child_goes_on_parent_closed_first, HANDED_BACK),
	WAY(child_goes_on_parent_exits, HANDED_BACK),
	WAY(child_goes_on_parent_exited_first, HANDED_BACK),
	WAY(child_goes_on_parent_executed, HANDED_BACK),
	{"child_goes_on_after_parent_read", child_goes_on_after_parent_read, HANDED_BACK, true},
	WAY(grandchild_goes_on, HANDED_BACK),
	WAY(parent_goes_on_child_idles, HANDED_BACK),
	WAY(parent_goes_on_child_closes, HANDED_BACK),
	WAY(parent_goes_on_child_exits, HANDED_BACK),
	WAY(parent_goes_on_child_is_killed, HANDED_BACK),
	WAY(parent_goes_on_child_executes, HANDED_BACK),
	{"parent_goes_on_after_child_peeked", parent_goes_on_after_child_peeked, HANDED_BACK, true},
	WAY(by_daemon, HANDED_BACK),
	WAY(by_fork_without_handlers, HANDED_BACK),
	WAY(by_raw_clone, HANDED_BACK),
	WAY(by_raw_clone3, HANDED_BACK),
	WAY(by_clone, HANDED_BACK),
	WAY(by_clone_sharing_descriptors, HANDED_BACK),
	{0},
};
