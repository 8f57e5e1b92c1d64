/*
 * The processes whose lanes `compare` turns off and on, and how each was found. A second process,
 * the restorer, is told of each one before it is touched, and puts them back if we are killed.
 */
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/list.h"
#include "command/compare.h"
#include "command/order.h"

/* Not the command's own, so that killing that by name spares it. */
#define RESTORER_NAME "rsp-restorer"

enum state {
	UNTOUCHED,
	TURNED_OFF,
	TURNED_ON,
	RESTORED,
};

struct member {
	struct listed_process listed;
	bool belongs_off; /* as it was found, or as somebody has ordered since */
	enum state state;
	uint64_t table_birth; /* and its count of notices, from before our first order */
	uint32_t notices;
	uint64_t cpu, cpu_of_children; /* at the last reading */
	struct link link;
};

/* Both hold the members. */
static struct index by_pid = {compare_int, sizeof(struct member), NULL};
static struct list members;
static uint64_t began; /* since boot */
static uint64_t cpu_of_ended;
static bool has_lost_control; /* so the members' states say nothing */
static pid_t restorer;
static int to_restorer = -1;

static void set_member(const struct listed_process *listed, bool belongs_off)
{
	const struct member fresh = {*listed, .belongs_off = belongs_off};
	struct member *member = index_add(&by_pid, &fresh);

	send(to_restorer, &fresh, sizeof(fresh), MSG_NOSIGNAL);
	member->listed = fresh.listed;
	member->belongs_off = belongs_off;
	if (!member->link.list)
		list_append(&members, &member->link);
	comparison.processes = MAX(comparison.processes, members.count);
}

/*
 * A process whose parent ended before we saw it has inherited our order all the same. It shares its
 * session, or after only a fork its stack's address, with a member and not with its new parent.
 */
static const struct member *kin_of_orphan(const struct listed_process *process)
{
	if (!began || process->start < began)
		return NULL;
	struct listed_process parent = process_stat(process->parent);
	bool has_own_session = process->session && process->session != parent.session;
	bool has_own_stack =
		process->is_only_forked && process->stack && process->stack != parent.stack;

	list_each(each, &members, struct member, link)
		if ((has_own_session && each->listed.session == process->session) ||
		    (has_own_stack && each->listed.stack == process->stack))
			return process_has_preload(process->pid) ? each : NULL;
	return NULL;
}

/* Brings each member's entry up to date. One that has ended counts until it is reaped. */
static void drop_reaped(void)
{
	list_each(each, &members, struct member, link) {
		struct listed_process now = process_stat(each->listed.pid);

		if (now.start == each->listed.start) {
			each->listed = now;
			continue;
		}
		cpu_of_ended += each->cpu + each->cpu_of_children;
		list_remove(&each->link);
		index_remove(&by_pid, each);
	}
}

/* True if any was new. Once we have given orders, a new process takes after its parent. */
static bool find_members(void)
{
	RELEASED size_t mark = memory_mark();
	process_list all = list_processes();

	drop_reaped();
	size_t before = members.count;
	entries_each(each, all) {
		if (index_find(&by_pid, each) || each->pid == restorer)
			continue;
		const struct member *kin =
			index_find(&by_pid, &each->parent) ?: kin_of_orphan(each);
		if (kin)
			set_member(each, began ? kin->belongs_off : process_order(each->pid).off);
	}
	return members.count > before;
}

static struct table_header header_of(const struct member *member)
{
	CLOSED int table = table_open(member->listed.pid, O_RDONLY);

	return table_header(table);
}

static void switch_member(struct member *member, enum state state)
{
	struct table_header header = header_of(member);

	/* The first count is kept, so that an `off` just before ours still shows. */
	if (header.birth != member->table_birth)
		member->notices = header.notices;
	member->table_birth = header.birth;
	member->state = state;
	order_switch(&member->listed, state == RESTORED ? member->belongs_off || host_is_off()
							: state == TURNED_OFF);
}

static bool switch_all(enum state state)
{
	RELEASED size_t mark = memory_mark();
	bool obeyed = true;

	for (int sweep = 0; sweep < MOST_SWEEPS && (find_members() || !sweep); sweep++) {
		list_each(each, &members, struct member, link)
			if (each->state != state)
				switch_member(each, state);
		obeyed &= order_finish();
	}
	return obeyed;
}

/* If we are not killed, we kill it. */
static _Noreturn void be_restorer(int from_parent)
{
	static const int ignored[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE};
	struct member member;

	for (size_t i = 0; i < ARRAY_SIZE(ignored); i++)
		signal(ignored[i], SIG_IGN);
	setsid();
	prctl(PR_SET_NAME, RESTORER_NAME);
	send(from_parent, "", 1, MSG_NOSIGNAL);
	while (recv(from_parent, &member, sizeof(member), 0) == sizeof(member))
		set_member(&member.listed, member.belongs_off);
	_exit(switch_all(RESTORED) ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void start_restorer(void)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) || (restorer = fork()) < 0)
		fail("cannot start the process that would restore the service: %s",
		     strerror(errno));
	close(ends[!!restorer]);
	if (!restorer)
		be_restorer(ends[1]);
	to_restorer = ends[0];
	/* Until it answers, a signal to our process group would take it too. */
	recv(to_restorer, &(char){0}, 1, 0);
}

/*
 * A second comparison would take the first one's order for the service's own state. The locks are
 * on folders that only each process's user may open, and last until we and the restorer have gone.
 */
static void lock_out_others(pid_t root)
{
	for (pid_t pid = root; pid; pid = process_stat(pid).parent) {
		int fd = open(process_path(pid, "fd"), O_RDONLY | O_CLOEXEC);

		if (flock(fd, (pid == root ? LOCK_EX : LOCK_SH) | LOCK_NB) && errno == EWOULDBLOCK)
			fail("another `rspreload compare` is at work on process %d or its family",
			     root);
	}
}

void service_take(pid_t root)
{
	struct listed_process listed = process_stat(root);

	if (!listed.is_running)
		fail("%s", process_error(root, -ENOENT));
	lock_out_others(root);
	set_member(&listed, process_order(root).off);
	find_members();
	began = clock_read(CLOCK_BOOTTIME) / CLOCK_TICK * CLOCK_TICK;
	start_restorer();
}

/* Whether somebody else has ordered `off` or `on` since we last did. That order is to stand. */
static bool heed_other_order(struct member *member)
{
	struct table_header header = header_of(member);
	bool is_off = process_order(member->listed.pid).off;
	bool had_off = header.birth && header.birth == member->table_birth &&
		       (int32_t)(header.notices - member->notices) >= NOTICES_OF_OFF;

	/* One that has just ended would seem to be on. */
	if (!member->state || (is_off == (member->state == TURNED_OFF) && !had_off) ||
	    !process_stat(member->listed.pid).is_running)
		return false;
	set_member(&member->listed, is_off || member->state == TURNED_ON);
	return true;
}

static void heed_other_orders(void)
{
	RELEASED size_t mark = memory_mark();

	if (has_lost_control)
		return;
	has_lost_control = host_is_off();
	drop_reaped();
	list_each(each, &members, struct member, link)
		has_lost_control |= heed_other_order(each);
	if (has_lost_control)
		complain("somebody has turned the service off or on meanwhile, and that order "
			 "stands");
}

bool service_switch(enum side side)
{
	heed_other_orders();
	has_lost_control =
		has_lost_control || !switch_all(side == SIDE_OFF ? TURNED_OFF : TURNED_ON);
	return !has_lost_control;
}

bool service_give_back(void)
{
	heed_other_orders();
	bool obeyed = switch_all(RESTORED);

	kill(restorer, SIGKILL);
	waitpid(restorer, NULL, 0);
	return obeyed;
}

uint64_t service_cpu(void)
{
	static uint64_t total;
	uint64_t reaped = 0;

	find_members();
	list_each(each, &members, struct member, link) {
		uint64_t children = each->listed.cpu_of_children;
		clockid_t clock;

		if (!clock_getcpuclockid(each->listed.pid, &clock)) {
			uint64_t own = MAX(clock_read(clock), each->cpu);

			total += own - each->cpu;
			each->cpu = own;
		}
		reaped += children - MIN(children, each->cpu_of_children);
		each->cpu_of_children = children;
	}
	/* A parent is credited with a child's whole life, of which we have counted a part. */
	total += reaped - MIN(reaped, cpu_of_ended);
	cpu_of_ended = 0;
	return total;
}
