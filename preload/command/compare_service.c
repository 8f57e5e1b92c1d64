#include "command/compare_service.h"

#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process.h"

/* Not the command's own, so that killing that by name spares it. */
#define RESTORER_NAME "rsp-restorer"

static uint64_t tick(void)
{
	return SECOND / (uint64_t)sysconf(_SC_CLK_TCK);
}

static bool is_off_now(pid_t pid)
{
	return order_from_limit(process_limit(pid, "Max file locks", false)).off;
}

static struct member *find_member(const struct tree *tree, pid_t pid)
{
	for (size_t i = 0; i < tree->count; i++)
		if (tree->members[i].listed.pid == pid)
			return &tree->members[i];
	return NULL;
}

static void tell_restorer(const struct tree *tree, const struct member *member)
{
	if (tree->restorer)
		send(tree->to_restorer, member, sizeof(*member), MSG_NOSIGNAL);
}

/*
 * A process whose parent ended before we saw it has inherited our order all the same. It still
 * shares its session, or after only a fork its stack's address, with us and not with its new
 * parent.
 */
static const struct member *kin_of_orphan(const struct tree *tree,
					  const struct listed_process *process)
{
	struct listed_process parent = {0};

	if (process->start < tree->began)
		return NULL;
	process_list_one(&parent, process->parent);
	bool has_own_session = process->session && process->session != parent.session;
	bool has_own_stack =
		process->is_only_forked && process->stack && process->stack != parent.stack;
	for (const struct member *each = tree->members; each < tree->members + tree->count; each++)
		if (((has_own_session && each->listed.session == process->session) ||
		     (has_own_stack && each->listed.stack == process->stack)) &&
		    process_has_preload(process->pid))
			return each;
	return NULL;
}

static void add_member(struct tree *tree, struct listed_process listed, bool belongs_off)
{
	struct member member = {.listed = listed, .belongs_off = belongs_off};

	tell_restorer(tree, &member);
	APPEND(tree->members, tree->count, member);
}

/* Brings each member's entry up to date. One that has ended counts until it is reaped. */
static void drop_reaped(struct tree *tree)
{
	for (size_t i = tree->count; i--;) {
		struct member *member = &tree->members[i];
		struct listed_process now = {0};

		process_list_one(&now, member->listed.pid);
		if (now.pid && now.start == member->listed.start) {
			member->listed = now;
			continue;
		}
		tree->cpu_of_ended += member->cpu + member->cpu_of_children;
		*member = tree->members[--tree->count];
	}
}

/* True if any was new. Once we have given orders, a new process takes after its parent. */
static bool find_members(struct tree *tree)
{
	struct process_list all = process_list_read();

	drop_reaped(tree);
	size_t before = tree->count;
	for (const struct listed_process *each = all.items; each < all.items + all.count; each++) {
		if (find_member(tree, each->pid) || each->pid == tree->restorer)
			continue;
		const struct member *kin = find_member(tree, each->parent);
		if (!kin && tree->began)
			kin = kin_of_orphan(tree, each);
		if (kin)
			add_member(tree, *each,
				   tree->began ? kin->belongs_off : is_off_now(each->pid));
	}
	free(all.items);
	return tree->count > before;
}

static bool restore_those(const struct tree *tree, bool off)
{
	struct process_list list = {0};

	for (size_t i = 0; i < tree->count; i++)
		if ((tree->members[i].belongs_off || host_is_off()) == off)
			APPEND(list.items, list.count, tree->members[i].listed);
	bool obeyed = order_switch(&list, off);
	free(list.items);
	return obeyed;
}

static bool restore(struct tree *tree)
{
	bool obeyed = true;

	for (int sweep = 0; sweep < MOST_SWEEPS && (find_members(tree) || !sweep); sweep++) {
		obeyed = restore_those(tree, true);
		obeyed &= restore_those(tree, false);
	}
	return obeyed;
}

/* A member without an id says that all is back as it was. */
static _Noreturn void be_restorer(struct tree *tree, int from_parent)
{
	static const int ignored[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE};
	struct member member;

	for (size_t i = 0; i < ARRAY_SIZE(ignored); i++)
		signal(ignored[i], SIG_IGN);
	setsid();
	prctl(PR_SET_NAME, RESTORER_NAME);
	send(from_parent, "", 1, MSG_NOSIGNAL);
	while (recv(from_parent, &member, sizeof(member), 0) == sizeof(member)) {
		struct member *known = find_member(tree, member.listed.pid);

		if (!member.listed.pid)
			_exit(EXIT_SUCCESS);
		if (known)
			*known = member;
		else
			APPEND(tree->members, tree->count, member);
	}
	_exit(restore(tree) ? EXIT_SUCCESS : EXIT_FAILURE);
}

static bool start_restorer(struct tree *tree)
{
	int ends[2];
	pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? -1 : fork();

	if (child < 0) {
		complain("cannot start the process that would restore the service: %s",
			 strerror(errno));
		return false;
	}
	close(ends[!!child]);
	if (!child)
		be_restorer(tree, ends[1]);
	/* Until it answers, a signal to our process group would take it too. */
	recv(ends[0], &(char){0}, 1, 0);
	tree->restorer = child;
	tree->to_restorer = ends[0];
	return true;
}

/*
 * A second comparison would take the first one's order for the service's own state. The locks are
 * on folders that only each process's user may open, and last until we and the restorer have gone.
 */
static bool lock_out_others(struct listed_process process)
{
	for (int kind = LOCK_EX;; kind = LOCK_SH) {
		int fd = open(process_path(process.pid, "fd"), O_RDONLY | O_CLOEXEC);

		if (fd >= 0 && flock(fd, kind | LOCK_NB) && errno == EWOULDBLOCK)
			return false;
		if (!process_list_one(&process, process.parent))
			return true;
	}
}

bool tree_take(struct tree *tree, pid_t root)
{
	struct listed_process listed;

	*tree = (struct tree){0};
	if (!process_list_one(&listed, root)) {
		process_complain(root, -ENOENT);
		return false;
	}
	if (!lock_out_others(listed)) {
		complain("another `rspreload compare` is at work on process %d or its family",
			 root);
		return false;
	}
	add_member(tree, listed, is_off_now(root));
	find_members(tree);
	tree->began = clock_read(CLOCK_BOOTTIME) / tick();
	if (start_restorer(tree))
		return true;
	free(tree->members);
	return false;
}

/* Whether somebody else has ordered `off` or `on` since we last did. That order is to stand. */
static bool heed_other_orders(struct tree *tree)
{
	bool came = host_is_off();

	if (tree->is_overruled)
		return true;
	drop_reaped(tree);
	for (struct member *each = tree->members; each < tree->members + tree->count; each++) {
		if (!each->is_switched)
			continue;
		bool had_off = order_off_came_between(each->mark, order_mark_of(each->listed.pid));
		bool is_off = is_off_now(each->listed.pid);
		/* The last test tells a process that has just ended from one that is on. */
		if ((is_off == tree->is_off && !had_off) ||
		    !process_list_one(&(struct listed_process){0}, each->listed.pid))
			continue;
		each->belongs_off = is_off || !tree->is_off;
		each->is_switched = false;
		tell_restorer(tree, each);
		came = true;
	}
	if (came)
		complain("somebody has turned the service off or on meanwhile, and that order "
			 "stands");
	tree->is_overruled = came;
	return came;
}

bool tree_switch(struct tree *tree, bool off)
{
	if (heed_other_orders(tree))
		return false;
	bool obeyed = true;
	for (size_t i = 0; off != tree->is_off && i < tree->count; i++)
		tree->members[i].is_switched = false;
	tree->is_off = off;
	for (int sweep = 0; obeyed && sweep < MOST_SWEEPS && (find_members(tree) || !sweep);
	     sweep++) {
		struct process_list list = {0};

		for (struct member *each = tree->members; each < tree->members + tree->count;
		     each++)
			if (!each->is_switched) {
				struct order_mark mark = order_mark_of(each->listed.pid);

				/* The first is kept, so that an `off` just before ours still shows.
				 */
				if (mark.birth != each->mark.birth)
					each->mark = mark;
				each->is_switched = true;
				APPEND(list.items, list.count, each->listed);
			}
		obeyed = order_switch(&list, off);
		free(list.items);
	}
	for (size_t i = 0; !obeyed && i < tree->count; i++)
		tree->members[i].is_switched = false;
	return obeyed;
}

bool tree_give_back(struct tree *tree)
{
	heed_other_orders(tree);
	bool obeyed = restore(tree);

	tell_restorer(tree, &(struct member){0});
	close(tree->to_restorer);
	waitpid(tree->restorer, NULL, 0);
	free(tree->members);
	return obeyed;
}

uint64_t tree_cpu(struct tree *tree)
{
	uint64_t reaped = 0;

	find_members(tree);
	for (struct member *each = tree->members; each < tree->members + tree->count; each++) {
		uint64_t children = each->listed.children_ticks * tick();
		clockid_t clock;

		if (!clock_getcpuclockid(each->listed.pid, &clock)) {
			uint64_t own = MAX(clock_read(clock), each->cpu);

			tree->cpu += own - each->cpu;
			each->cpu = own;
		}
		reaped += children - MIN(children, each->cpu_of_children);
		each->cpu_of_children = children;
	}
	/* A parent is credited with a child's whole life, of which we have counted a part. */
	tree->cpu += reaped - MIN(reaped, tree->cpu_of_ended);
	tree->cpu_of_ended = 0;
	return tree->cpu;
}
