/* rspreload off, on and reload: orders to running processes (core/status/orders.h). */
#include "command/order.h"

#include <sys/random.h>
#include <sys/resource.h>

#include "command/rules.h"

enum verb {
	VERB_OFF,
	VERB_ON,
	VERB_RELOAD,
};

/* Why a process gets an order. */
enum choice {
	IS_NAMED,
	IS_DESCENDANT,
	IS_ON_HOST, /* so only if it is concerned */
};

struct target {
	struct listed_process listed;
	const struct rules *rules; /* what a reload read for it, or for its master */
	bool has_bad_rules;
};

struct notice {
	pid_t pid;
	descriptor_list descriptors;
	uint32_t number;
};

/* The orders since the last order_finish(). */
static struct delivery {
	enum verb verb;
	uint32_t stamp;	  /* names a reload */
	uint32_t notices; /* that each order counts as */
	ARRAY_OF(struct notice) awaited;
	size_t obeyed;
	bool frees_lanes, failed;
} delivery;

static struct index targets = {compare_int, sizeof(struct target), NULL};

static bool runs_same_file(pid_t first, pid_t second)
{
	struct stat a, b;

	return !stat(process_path(first, "exe"), &a) && !stat(process_path(second, "exe"), &b) &&
	       a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* A forked worker has its master's keys, though it may not read them. So it gets new ones too. */
static bool take_masters_rules(struct target *target)
{
	const struct listed_process *own = &target->listed;
	const struct target *parent = index_find(&targets, &own->parent);

	if (!parent || !parent->rules || !own->is_only_forked || !own->stack ||
	    own->stack != parent->listed.stack || !runs_same_file(own->pid, own->parent))
		return false;
	target->rules = parent->rules;
	target->has_bad_rules = parent->has_bad_rules;
	return true;
}

static int read_own_rules(struct target *target, const struct process *process)
{
	struct rules_reader reader = {.report = print_problem};
	const struct rules *old = process_rules_in_brief(process).rules;

	target->rules = process_rules_on_disk(process, &reader);
	if (!target->rules)
		return -errno;
	if (strcmp(target->rules->source, RULES_VARIABLE) == 0)
		say(stdout,
		    "process %d (%s) has its rules in " RULES_VARIABLE ", so only keys can change",
		    process->pid, process->name);
	if (strcmp(target->rules->source, BUILT_IN_SOURCE) == 0 && old &&
	    strcmp(old->source, BUILT_IN_SOURCE) != 0)
		complain("warning: %s is gone, so process %d (%s) now has the built-in rule, "
			 "`" DEFAULT_RULE "`, for every port",
			 old->source, process->pid, process->name);
	if (reader.errors)
		complain("process %d keeps its old rules", process->pid);
	target->has_bad_rules = reader.errors;
	return 0;
}

static int change_limit(pid_t pid)
{
	struct rlimit limit;

	if (prlimit(pid, RLIMIT_LOCKS, NULL, &limit))
		return -errno;
	struct standing_order order = order_from_limit(limit.rlim_cur);
	if (delivery.verb == VERB_ON && !order.off)
		return 0;
	if (delivery.verb == VERB_RELOAD)
		order.stamp = delivery.stamp;
	else
		order.off = delivery.verb == VERB_OFF;
	limit.rlim_cur = order_to_limit(order);
	if (limit.rlim_cur > limit.rlim_max)
		return -ENOLCK;
	return prlimit(pid, RLIMIT_LOCKS, &limit, NULL) ? -errno : 0;
}

/* Root may lack CAP_SYS_RESOURCE. The kernel also accepts a caller whose real ids are the same. */
static int change_standing_order(pid_t pid)
{
	int error = change_limit(pid);

	if (error != -EPERM || geteuid())
		return error;
	id_list users = process_ids(pid, "Uid:"), groups = process_ids(pid, "Gid:");
	uid_t our_user = getuid();
	gid_t our_group = getgid();
	if (users.count && groups.count && !setresgid(groups.items[0], -1, -1) &&
	    !setresuid(users.items[0], -1, -1))
		error = change_limit(pid);
	if (setresuid(our_user, -1, -1) || setresgid(our_group, -1, -1))
		fail("cannot become root again: %s", strerror(errno));
	return error;
}

/* `rules` may be NULL. */
static int deliver(const struct process *process, const struct rules *rules)
{
	struct notice notice = {process->pid, process->descriptors, 0};
	CLOSED int table = table_open_among(notice.pid, notice.descriptors, O_RDWR);

	if (table >= 0)
		table_lock(table);
	if (table >= 0 && rules)
		IGNORE_RESULT(stamped_rules_write(
			table, RULES_NEW, &(struct stamped_rules){rules->bundle, delivery.stamp}));
	int error = change_standing_order(notice.pid);
	/* It reads the standing order after it has published, so one of us sees the other. */
	if (table < 0 && !process_descriptors(notice.pid, &notice.descriptors))
		table = table_open_among(notice.pid, notice.descriptors, O_RDWR);
	if (table >= 0 && (notice.number = table_notify(notice.pid, table, delivery.notices)))
		APPEND(delivery.awaited, notice);
	delivery.obeyed += !error;
	delivery.frees_lanes |= !error && delivery.verb != VERB_OFF;
	return error;
}

static int try_order(struct target *target, const struct process *process)
{
	if (process_takes_no_orders(process))
		return -ENOSYS;
	if (!process->library) {
		/* It passes the standing order on to its children. */
		change_standing_order(process->pid);
		return 0;
	}
	if (delivery.verb != VERB_RELOAD)
		return deliver(process, NULL);
	bool is_worker = take_masters_rules(target);
	int error = is_worker ? 0 : read_own_rules(target, process);
	delivery.failed |= target->has_bad_rules;
	if (error || target->has_bad_rules)
		return error;
	/* If it shows no rules, its settings were a guess, and it reads the files itself. */
	return deliver(process, is_worker || process->rules.size ? target->rules : NULL);
}

/* Returns whether the process has become a target, whose descendants get the order too. */
static bool give_order(const struct listed_process *listed, enum choice choice)
{
	struct target target = {.listed = *listed};
	struct process process;

	if (index_find(&targets, listed))
		return false;
	int error = process_read(&process, listed->pid);
	if (choice == IS_ON_HOST && !process.library &&
	    !(delivery.verb == VERB_ON && process.order.off))
		return false;
	if (!error)
		error = choice == IS_NAMED && !process.library ? -ENOPKG
							       : try_order(&target, &process);
	/* One that is just ending refuses all but root. */
	if (error && (choice == IS_NAMED || process_stat(listed->pid).is_running)) {
		complain("%s", process_error(listed->pid, error));
		delivery.failed = true;
	}
	return (choice != IS_NAMED || process_has_preload(listed->pid)) &&
	       index_add(&targets, &target);
}

/* True if it has found a new target. */
static bool sweep(enum choice choice)
{
	process_list all = list_processes();
	bool has_new = false;

	entries_each(each, all)
		if (choice == IS_ON_HOST || index_find(&targets, &each->parent))
			has_new |= give_order(each, choice);
	return has_new;
}

/* A process whose peer did not answer tries ever more rarely. That peer may be a target. */
static void wake_if_peer_is_silent(pid_t pid)
{
	RELEASED size_t mark = memory_mark();
	CLOSED int table = process_has_preload(pid) ? table_open(pid, O_RDWR) : -1;
	struct table_view view = table_read(table);

	entries_each(slot, view.slots)
		if (slot->record.reason == REASON_PEER_SILENT ||
		    slot->record.reason == REASON_PEER_LEFT) {
			table_lock(table);
			table_notify(pid, table, 1);
			return;
		}
}

void order_switch(const struct listed_process *process, bool off)
{
	delivery.verb = off ? VERB_OFF : VERB_ON;
	delivery.notices = 1;
	give_order(process, IS_DESCENDANT);
}

bool order_finish(void)
{
	process_list all = delivery.frees_lanes ? list_processes() : (process_list){0};
	bool has_failed = delivery.failed;

	entries_each(each, all)
		if (!index_find(&targets, each))
			wake_if_peer_is_silent(each->pid);
	uint64_t deadline = clock_after(ANSWER_LIMIT);
	entries_each(notice, delivery.awaited) {
		CLOSED int table = table_open_among(notice->pid, notice->descriptors, O_RDONLY);

		table_await(notice->pid, table, notice->number, deadline);
	}
	index_clear(&targets);
	delivery = (struct delivery){0};
	return !has_failed;
}

/* The file is on the disk before anybody is told that the host is off. */
static void set_host_switch(bool off)
{
	if (off)
		make_settings_dir();
	int error = off ? mknod(HOST_SWITCH, S_IFREG | S_IRUSR | S_IWUSR, 0) : unlink(HOST_SWITCH);
	if (error && errno != (off ? EEXIST : ENOENT))
		fail("cannot %s " HOST_SWITCH ": %s%s", off ? "make" : "remove", strerror(errno),
		     geteuid() ? "; run this as root" : "");
	CLOSED int folder = open(SETTINGS_DIR, O_RDONLY | O_CLOEXEC);
	fsync(folder);
	const char *closed = off ? closed_to_others(NULL) : NULL;
	if (closed)
		complain("%s, so their later programs will not see the switch", closed);
	delivery.failed = closed;
}

static int order(void)
{
	static const char *const outcomes[] = {"turned off", "turned on", "reloaded"};
	enum verb verb = chosen == &off_command	 ? VERB_OFF
			 : chosen == &on_command ? VERB_ON
						 : VERB_RELOAD;
	bool takes_all = option("all") || option("host");
	process_list named = {0};

	for (char **word = takes_all ? operands(0, 0) : operands(1, INT_MAX); *word; word++)
		APPEND(named, process_stat(pid_operand(*word)));
	delivery = (struct delivery){verb, .notices = verb == VERB_OFF ? NOTICES_OF_OFF : 1};
	IGNORE_RESULT(getrandom(&delivery.stamp, sizeof(delivery.stamp), 0));
	delivery.stamp = (delivery.stamp & ORDERS_STAMP_MASK) | 1;
	if (option("host"))
		set_host_switch(verb == VERB_OFF);
	if (verb == VERB_ON && host_is_off())
		fail(HOST_IS_OFF);
	entries_each(each, named)
		give_order(each, IS_NAMED);
	for (int sweeps = 0; sweeps < MOST_SWEEPS && sweep(takes_all ? IS_ON_HOST : IS_DESCENDANT);)
		sweeps++;
	size_t obeyed = delivery.obeyed;
	bool is_whole = order_finish();
	if (obeyed || is_whole)
		printf("%s %s\n", counted(obeyed, "process"), outcomes[verb]);
	if (option("host"))
		puts(verb == VERB_OFF ? "The host is off, and stays so until `rspreload on --host`."
				      : "The host is on.");
	return is_whole ? EXIT_SUCCESS : EXIT_FAILURE;
}

#define ARGUMENTS "PID... | --all"
#define WHOM                                                                                       \
	"It covers each process's descendants, present and future. Only a process's own user\n"    \
	"and root may do it.\n"                                                                    \
	"  --all   every process under the preload that the caller may see\n"
#define HOST "  --host  those, and every later one, across reboots and whatever its rules\n"

const struct command off_command = {
	"off",
	ARGUMENTS " | --host",
	"Move a running process's connections to TCP, and keep them there",
	"No byte is lost. Open connections of a direct rule have no TCP to move to, and "
	"stay.\n" WHOM HOST,
	order,
	.options = {"all", "host"},
};

const struct command on_command = {
	"on",  ARGUMENTS " | --host",	   "Let them have lanes again", WHOM HOST,
	order, .options = {"all", "host"},
};

const struct command reload_command = {
	"reload",
	ARGUMENTS,
	"Read a running process's rules and keys again",
	"They apply to open connections too. Rules with an error are refused, and the old "
	"stay.\n" WHOM,
	order,
	.options = {"all"},
};
