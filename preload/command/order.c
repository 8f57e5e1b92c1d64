/* rspreload off, on and reload: orders to running processes (core/status/orders.h). */
#include "command/order.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "command/command.h"
#include "command/process_rules.h"

#define ANSWER_LIMIT SECOND
#define LOOK_INTERVAL (200 * MICROSECOND)
/* `rspreload off` counts as this many notices, so that a running `compare` can tell that it came.
 */
#define NOTICES_OF_OFF (1 << 16)

enum verb {
	VERB_OFF,
	VERB_ON,
	VERB_RELOAD,
};

struct target {
	struct listed_process listed;
	bool is_named;
	struct rules *rules; /* what a reload read for it, perhaps for its parent first */
	bool owns_rules, has_bad_rules;
	uint32_t notice; /* the one that its thread is to answer, or 0 */
};

/* One run of the command. */
struct delivery {
	enum verb verb;
	uint32_t stamp;
	struct target *targets;
	size_t count, obeyed;
	bool is_for_compare, failed;
};

static struct target *find_target(const struct delivery *delivery, pid_t pid)
{
	for (size_t i = 0; i < delivery->count; i++)
		if (delivery->targets[i].listed.pid == pid)
			return &delivery->targets[i];
	return NULL;
}

static void fail(struct delivery *delivery, const struct target *target, int error)
{
	/* One that is just ending refuses all but root. */
	if (!target->is_named &&
	    (error == -ENOENT || error == -ESRCH ||
	     !process_list_one(&(struct listed_process){0}, target->listed.pid)))
		return;
	process_complain(target->listed.pid, error == -ESRCH ? -ENOENT : error);
	delivery->failed = true;
}

static bool runs_same_file(pid_t first, pid_t second)
{
	struct stat a, b;

	return !stat(process_path(first, "exe"), &a) && !stat(process_path(second, "exe"), &b) &&
	       a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* A worker has its master's keys by fork(), though it may not read them. The kernel vouches. */
static const struct target *master_of(const struct delivery *delivery, const struct target *target)
{
	const struct listed_process *listed = &target->listed;
	const struct target *parent = find_target(delivery, listed->parent);

	return parent && parent->rules && listed->is_only_forked && listed->stack &&
			       listed->stack == parent->listed.stack &&
			       runs_same_file(listed->pid, listed->parent)
		       ? parent
		       : NULL;
}

static void warn_if_file_is_gone(const struct process *process)
{
	struct rules_reader reader = {.report = ignore_problem};
	struct rules *old = process_rules_shown(process, &reader);

	if (old && strcmp(old->source, BUILT_IN_SOURCE) != 0)
		complain("warning: %s is gone, so process %d (%s) now has the built-in rule, "
			 "`" DEFAULT_RULE "`, for every port",
			 old->source, process->pid, process->name);
	rules_free(old);
}

static bool read_rules_for(struct delivery *delivery, struct target *target,
			   const struct process *process)
{
	const struct target *master = master_of(delivery, target);
	struct rules_reader reader = {.report = print_problem};

	if (master) {
		target->rules = master->rules;
		target->has_bad_rules = master->has_bad_rules;
		return !target->has_bad_rules;
	}
	target->rules = process_rules_on_disk(process, &reader);
	target->owns_rules = true;
	target->has_bad_rules = reader.errors;
	if (!target->rules)
		fail(delivery, target, -errno);
	else if (strcmp(target->rules->source, RULES_VARIABLE) == 0)
		say(stdout,
		    "process %d (%s) has its rules in " RULES_VARIABLE ", so only keys can change",
		    process->pid, process->name);
	else if (strcmp(target->rules->source, BUILT_IN_SOURCE) == 0)
		warn_if_file_is_gone(process);
	if (reader.errors) {
		complain("process %d keeps its old rules", process->pid);
		delivery->failed = true;
	}
	return target->rules && !reader.errors;
}

static int change_limit(const struct delivery *delivery, pid_t pid)
{
	struct rlimit limit;

	if (prlimit(pid, RLIMIT_LOCKS, NULL, &limit))
		return -errno;
	struct standing_order order = order_from_limit(limit.rlim_cur);
	if (delivery->verb == VERB_ON && !order.off)
		return 0;
	if (delivery->verb == VERB_RELOAD)
		order.stamp = delivery->stamp;
	else
		order.off = delivery->verb == VERB_OFF;
	limit.rlim_cur = order_to_limit(order);
	if (limit.rlim_cur > limit.rlim_max)
		return -ENOLCK;
	return prlimit(pid, RLIMIT_LOCKS, &limit, NULL) ? -errno : 0;
}

/* Root may lack CAP_SYS_RESOURCE. The kernel also accepts a caller whose real ids are the same. */
static int change_standing_order(const struct delivery *delivery, pid_t pid)
{
	int error = change_limit(delivery, pid);
	uid_t our_user = getuid(), user;
	gid_t our_group = getgid(), group;

	if (error != -EPERM || geteuid() || process_ids(pid, "Uid:", &user, 1) != 1 ||
	    process_ids(pid, "Gid:", &group, 1) != 1)
		return error;
	if (!setresgid(group, -1, -1) && !setresuid(user, -1, -1))
		error = change_limit(delivery, pid);
	if (setresuid(our_user, -1, -1) || setresgid(our_group, -1, -1))
		exit(EXIT_FAILURE);
	return error;
}

static struct table_header read_header(int table)
{
	struct table_header header = {.wake_pipe = -1};

	IGNORE_RESULT(pread(table, &header, sizeof(header), 0));
	return header;
}

/* The pipe's number is read after the count has changed, and the process does the opposite. */
static void notify(struct target *target, int table, uint32_t count)
{
	struct table_header header = read_header(table);
	uint32_t notices = header.notices + count;

	IGNORE_RESULT(
		pwrite(table, &notices, sizeof(notices), offsetof(struct table_header, notices)));
	header = read_header(table);
	int pipe = process_open_pipe(target->listed.pid, header.wake_pipe);
	if (pipe < 0)
		return;
	close(pipe);
	target->notice = notices;
}

/* Two commands take turns. The process could hold the lock too, so this does not wait long. */
void order_lock_table(int table)
{
	uint64_t deadline = clock_after(ANSWER_LIMIT);

	while (flock(table, LOCK_EX | LOCK_NB) && clock_until(deadline))
		clock_sleep(LOOK_INTERVAL);
}

static int deliver(const struct delivery *delivery, struct target *target,
		   const struct process *process)
{
	pid_t pid = process->pid;
	int table = process_open_table(pid, O_RDWR);

	if (table >= 0) {
		order_lock_table(table);
		/* Without these, it reads the files itself. */
		if (target->rules && (!target->owns_rules || process->rules.bundle.size))
			IGNORE_RESULT(stamped_rules_write(
				table, RULES_NEW,
				&(struct stamped_rules){target->rules->bundle, delivery->stamp}));
	}
	int error = change_standing_order(delivery, pid);
	/* It reads the standing order after it has published, so one of us sees the other. */
	if (table < 0)
		table = process_open_table(pid, O_RDWR);
	if (table >= 0) {
		notify(target, table,
		       delivery->verb == VERB_OFF && !delivery->is_for_compare ? NOTICES_OF_OFF
									       : 1);
		close(table);
	}
	return error;
}

static void give_order(struct delivery *delivery, struct target *target)
{
	struct process process;
	int error = process_read(&process, target->listed.pid);

	if (!error && !process.library && target->is_named)
		error = -ENOPKG;
	if (!error && process.has_table && process.table.release == RELEASE_WITHOUT_ORDERS)
		error = -ENOSYS;
	if (!error && !process.library) {
		/* It passes the standing order on to its children. */
		change_standing_order(delivery, process.pid);
	} else if (!error &&
		   (delivery->verb != VERB_RELOAD || read_rules_for(delivery, target, &process))) {
		error = deliver(delivery, target, &process);
		delivery->obeyed += !error;
	}
	if (error)
		fail(delivery, target, error);
	process_release(&process);
}

static void add_target(struct delivery *delivery, struct listed_process listed, bool is_named)
{
	if (find_target(delivery, listed.pid))
		return;
	struct target target = {.listed = listed, .is_named = is_named};
	APPEND(delivery->targets, delivery->count, target);
	give_order(delivery, &delivery->targets[delivery->count - 1]);
}

static bool is_concerned(const struct delivery *delivery, pid_t pid)
{
	struct process process;
	bool concerned = !process_read(&process, pid) &&
			 (process.library || (delivery->verb == VERB_ON && process.order.off));

	process_release(&process);
	return concerned;
}

/* Adds every process that is concerned, or else the targets' descendants. True if any was new. */
static bool add_more(struct delivery *delivery, bool takes_all)
{
	struct process_list all = process_list_read();
	size_t before = delivery->count;

	for (struct listed_process *each = all.items; each < all.items + all.count; each++)
		if (takes_all
			    ? !find_target(delivery, each->pid) && is_concerned(delivery, each->pid)
			    : find_target(delivery, each->parent) != NULL)
			add_target(delivery, *each, false);
	free(all.items);
	return delivery->count > before;
}

static void add_named(struct delivery *delivery, char **words)
{
	for (char **word = words; *word; word++)
		pid_operand(*word);
	for (; *words; words++) {
		struct listed_process listed = {.pid = pid_operand(*words)};

		process_list_one(&listed, listed.pid);
		add_target(delivery, listed, true);
	}
}

static bool has_silent_peer(int table)
{
	struct table_view view = {0};
	bool has = false;

	if (!table_view_read(&view, table))
		for (size_t i = 0; i < view.count; i++)
			has |= view.slots[i].record.reason == REASON_PEER_SILENT ||
			       view.slots[i].record.reason == REASON_PEER_LEFT;
	free(view.slots);
	return has;
}

/* A process whose peer did not answer tries ever more rarely. That peer may be a target. */
static void notify_peers(const struct delivery *delivery)
{
	struct process_list all = process_list_read();

	for (size_t i = 0; i < all.count; i++) {
		struct target peer = {.listed = all.items[i]};
		bool may_be_peer = !find_target(delivery, peer.listed.pid) &&
				   process_has_preload(peer.listed.pid);
		int table = may_be_peer ? process_open_table(peer.listed.pid, O_RDWR) : -1;

		if (table < 0)
			continue;
		if (has_silent_peer(table)) {
			order_lock_table(table);
			notify(&peer, table, 1);
		}
		close(table);
	}
	free(all.items);
}

static void await_answer(const struct target *target, uint64_t deadline)
{
	int table = target->notice ? process_open_table(target->listed.pid, O_RDONLY) : -1;

	while (table >= 0) {
		struct table_header header = read_header(table);

		if ((int32_t)(header.notices_read - target->notice) >= 0 || header.wake_pipe < 0)
			break;
		if (!clock_until(deadline)) {
			if (process_has_preload(target->listed.pid))
				complain("process %d has not answered, and will obey when it next "
					 "runs",
					 target->listed.pid);
			break;
		}
		clock_sleep(LOOK_INTERVAL);
	}
	if (table >= 0)
		close(table);
}

void order_notify(pid_t pid, int table, bool awaits)
{
	struct target target = {.listed.pid = pid};

	notify(&target, table, 1);
	if (awaits)
		await_answer(&target, clock_after(ANSWER_LIMIT));
}

static void finish(struct delivery *delivery)
{
	uint64_t deadline = clock_after(ANSWER_LIMIT);

	for (size_t i = 0; i < delivery->count; i++) {
		await_answer(&delivery->targets[i], deadline);
		if (delivery->targets[i].owns_rules)
			rules_free(delivery->targets[i].rules);
	}
	free(delivery->targets);
}

bool order_switch(const struct process_list *processes, bool off)
{
	struct delivery delivery = {.verb = off ? VERB_OFF : VERB_ON, .is_for_compare = true};

	for (size_t i = 0; i < processes->count; i++)
		add_target(&delivery, processes->items[i], false);
	if (!off && delivery.obeyed)
		notify_peers(&delivery);
	finish(&delivery);
	return !delivery.failed;
}

struct order_mark order_mark_of(pid_t pid)
{
	int table = process_open_table(pid, O_RDONLY);

	if (table < 0)
		return (struct order_mark){0};
	struct table_header header = read_header(table);
	close(table);
	return (struct order_mark){header.birth, header.notices};
}

bool order_off_came_between(struct order_mark before, struct order_mark after)
{
	return before.birth && after.birth == before.birth &&
	       (int32_t)(after.notices - before.notices) >= NOTICES_OF_OFF;
}

/* The file is on the disk before anybody is told that the host is off. */
static bool set_host_switch(bool off)
{
	if (off)
		make_settings_dir();
	int error = off ? mknod(HOST_SWITCH, S_IFREG | S_IRUSR | S_IWUSR, 0) : unlink(HOST_SWITCH);
	if (error && errno != (off ? EEXIST : ENOENT)) {
		complain("cannot %s " HOST_SWITCH ": %s%s", off ? "make" : "remove",
			 strerror(errno), geteuid() ? "; run this as root" : "");
		return false;
	}
	int folder = open(SETTINGS_DIR, O_RDONLY | O_CLOEXEC);
	if (folder >= 0) {
		fsync(folder);
		close(folder);
	}
	return true;
}

static int order(enum verb verb, int argc, char **argv)
{
	const struct option options[] = {
		{"all", no_argument, NULL, 'a'},
		{verb == VERB_RELOAD ? NULL : "host", no_argument, NULL, 'H'},
		{0}};
	static const char *const outcomes[] = {"turned off", "turned on", "reloaded"};
	struct delivery delivery = {.verb = verb};
	bool all = false, host = false;

	for (int option; (option = next_option(argc, argv, options, false)) != -1; all = true)
		host |= option == 'H';
	expect_operands(argc, argv, all ? 0 : 1, all ? 0 : INT_MAX);
	if (host && !set_host_switch(verb == VERB_OFF))
		return EXIT_FAILURE;
	if (verb == VERB_ON && host_is_off()) {
		complain("the whole host is turned off; run `rspreload on --host`");
		return EXIT_FAILURE;
	}
	FREED char *closed = host && verb == VERB_OFF ? closed_to_others(NULL) : NULL;
	if (closed)
		complain("%s, so their later programs will not see the switch", closed);
	delivery.failed = closed;
	IGNORE_RESULT(getrandom(&delivery.stamp, sizeof(delivery.stamp), 0));
	delivery.stamp = (delivery.stamp & ORDERS_STAMP_MASK) | 1;
	if (!all)
		add_named(&delivery, argv + optind);
	/* What a refused process has started is left alone too. */
	for (size_t i = delivery.count; i--;)
		if (!process_has_preload(delivery.targets[i].listed.pid) &&
		    !delivery.targets[i].rules)
			delivery.targets[i] = delivery.targets[--delivery.count];
	for (int sweep = 0; sweep < MOST_SWEEPS && add_more(&delivery, all);)
		sweep++;
	if (verb != VERB_OFF && !all && delivery.obeyed)
		notify_peers(&delivery);
	finish(&delivery);
	if (delivery.obeyed || !delivery.failed)
		printf("%zu process%s %s\n", delivery.obeyed, delivery.obeyed == 1 ? "" : "es",
		       outcomes[verb]);
	if (host)
		puts(verb == VERB_OFF ? "The host is off, and stays so until `rspreload on --host`."
				      : "The host is on.");
	return delivery.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int off(int argc, char **argv)
{
	return order(VERB_OFF, argc, argv);
}

static int on(int argc, char **argv)
{
	return order(VERB_ON, argc, argv);
}

static int reload(int argc, char **argv)
{
	return order(VERB_RELOAD, argc, argv);
}

#define ARGUMENTS "PID... | --all"
#define WHOM                                                                                       \
	"It covers each process's descendants, present and future. Only a process's own user\n"    \
	"and root may do it.\n"                                                                    \
	"  --all   every process under the preload that the caller may see\n"
#define HOST "  --host  those, and every later one, across reboots and whatever its rules\n"

const struct command off_command = {
	"off", ARGUMENTS " | --host",
	"Move a running process's connections to TCP, and keep them there",
	"No byte is lost. Open connections of a direct rule have no TCP to move to, and "
	"stay.\n" WHOM HOST,
	off};

const struct command on_command = {"on", ARGUMENTS " | --host", "Let them have lanes again",
				   WHOM HOST, on};

const struct command reload_command = {"reload", ARGUMENTS,
				       "Read a running process's rules and keys again",
				       "They apply to open connections too. Rules with an error "
				       "are refused, and the old stay.\n" WHOM,
				       reload};
