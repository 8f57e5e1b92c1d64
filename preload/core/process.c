#include "core/process.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/log.h"
#include "base/private_table.h"
#include "core/rules/reader.h"
#include "core/sandbox/sandbox.h"
#include "core/status/orders.h"
#include "core/status/stamped_rules.h"
#include "core/status/table.h"
#include "wait/service.h"

/* Connections point into the rules that they met, so no version is ever freed. */
struct version {
	struct rules *rules;
	struct bundle shown; /* without the keys */
	struct version *older;
};

/* One reading of the rules. It is too large for a stack. */
struct reading {
	struct rules_reader reader;
	struct rules *rules;
	char *first_error;
};

static struct {
	char *program, *text, *path, *directory, *journal;
	bool has_log_file;
} at_start;

static struct version *reloaded; /* our thread's alone, newest first */

/* The pointers' stores and loads also carry what they point to. The rest carry nothing. */
static const struct version *_Atomic in_force;
static char *_Atomic unreported_error;
static _Atomic uint32_t last_stamp;
static _Atomic bool released, is_off;

static char *copy_of_variable(const char *name)
{
	const char *value = secure_getenv(name);

	return value ? strdup(value) : NULL;
}

static bool may_name_relative_key(const char *text)
{
	while (text && (text = strcasestr(text, "key="))) {
		text += strlen("key=");
		if (*text != '/' && !(strncasecmp(text, "none", 4) == 0 && strchr(" ;", text[4])))
			return true;
	}
	return false;
}

void process_note_settings(void)
{
	at_start.text = copy_of_variable(RULES_VARIABLE);
	at_start.path = copy_of_variable(CONFIG_VARIABLE);
	at_start.journal = copy_of_variable("JOURNAL_STREAM");
	at_start.has_log_file = secure_getenv("RSPRELOAD_LOG_FILE");
	/* Only if need be: an inherited filter, which we have yet to try, may kill for this call.
	 */
	if (may_name_relative_key(at_start.text) || (at_start.path && at_start.path[0] != '/'))
		at_start.directory = getcwd(NULL, 0);
	at_start.program = strdup(program_invocation_short_name);
}

static struct standing_order read_order(void)
{
	struct rlimit limit = {0};

	sys_call(SYS_prlimit64, 0, RLIMIT_LOCKS, NULL, &limit);
	struct standing_order order = order_from_limit(limit.rlim_cur);
	if (order.off || !host_is_off())
		return order;
	/* As an order of its own, the switch follows the process into a chroot or a container. */
	order.off = true;
	struct rlimit off = {order_to_limit(order), limit.rlim_max};
	sys_call(SYS_prlimit64, 0, RLIMIT_LOCKS, &off, NULL);
	/* `on --host` may have passed just before that. */
	order.off = host_is_off();
	if (!order.off)
		sys_call(SYS_prlimit64, 0, RLIMIT_LOCKS, &limit, NULL);
	return order;
}

static void keep_first_error(struct rules_reader *reader, const struct rule_problem *problem)
{
	if (problem->is_error && reader->errors == 1)
		container_of(reader, struct reading, reader)->first_error =
			text_format("%s:%u: %s", problem->source, problem->line, problem->cause);
}

/* NULL without memory. */
static struct version *make_version(struct rules *rules)
{
	struct version *version = rules ? heap_take(sizeof(*version) + rules->bundle.size) : NULL;

	if (!version)
		return NULL;
	*version = (struct version){rules, {(char *)(version + 1), rules->bundle.size}, NULL};
	memcpy(version->shown.bytes, rules->bundle.bytes, rules->bundle.size);
	bundle_hide_secrets(&version->shown);
	return version;
}

/* Tells the command which rules are in force, now that the order with this stamp is obeyed. */
static void show_rules(uint32_t stamp)
{
	last_stamp = stamp;
	status_show_rules(&(struct stamped_rules){in_force->shown, stamp});
}

/* Threads that get here together each read, and one wins: a lock would need care at fork(). */
static void read_first_rules(struct reading *reading)
{
	struct rules_reader *reader = &reading->reader;
	uint32_t stamp = read_order().stamp;

	reader->program = at_start.program;
	reader->settings_dir = SETTINGS_DIR;
	reader->report = keep_first_error;
	if (!files_note(&reader->files, DIRECTORY_ENTRY, at_start.directory))
		return;
	struct rules *rules = rules_read_first(reader, at_start.text, at_start.path);
	if (rules && reader->errors)
		rules_clear(rules);
	struct version *version = make_version(rules);
	if (!version ||
	    !atomic_compare_exchange_strong(&in_force, &(const struct version *){NULL}, version)) {
		heap_give(reading->first_error);
		heap_give(version);
		rules_free(rules);
		return;
	}
	unreported_error = reading->first_error;
	show_rules(stamp);
}

void process_read_settings(void)
{
	if (likely(in_force) || released || !at_start.program || fork_memory_is_borrowed())
		return;
	int saved_errno = errno;
	guard_enter();
	struct reading *reading = heap_take(sizeof(*reading));
	if (reading)
		read_first_rules(reading);
	heap_give(reading);
	guard_leave();
	errno = saved_errno;
}

/* Takes over `rules`. Rules that go back and forth take no more memory each time. */
static void put_in_force(struct rules *rules)
{
	struct version *version = reloaded;

	while (version && !bundle_equals(&version->rules->bundle, &rules->bundle))
		version = version->older;
	if (!version && (version = make_version(rules))) {
		version->older = reloaded;
		reloaded = version;
	} else {
		rules_free(rules);
	}
	if (version)
		in_force = version;
}

static int read_again(void *argument)
{
	struct reading *reading = argument;

	reading->rules = rules_read_again(&reading->reader);
	return 0;
}

/* The command sends the files if it can. Otherwise they are read here. */
static int reload(void *order)
{
	uint32_t stamp = ((const struct standing_order *)order)->stamp;
	struct reading *reading = stamp == last_stamp ? NULL : heap_take(sizeof(*reading));
	struct stamped_rules sent;

	if (!reading)
		return 0;
	bool was_sent = status_take_new_rules(&sent);
	reading->reader.report = keep_first_error;
	reading->reader.files.instead = was_sent ? &sent.bundle : NULL;
	reading->reader.files.earlier = &in_force->rules->bundle;
	in_private_table(read_again, reading);
	if (reading->first_error)
		log_error("%s; keeping the old rules", reading->first_error);
	/* After a chroot, the files only seem to have been removed. */
	if (reading->reader.errors ||
	    (!was_sent && strcmp(reading->rules->source, BUILT_IN_SOURCE) == 0))
		rules_free(reading->rules);
	else
		put_in_force(reading->rules);
	/* The command writes the order after the files, so its next notice is for those. */
	show_rules(was_sent ? sent.stamp : stamp);
	bundle_free(&sent.bundle);
	heap_give(reading->first_error);
	heap_give(reading);
	return 0;
}

bool process_obey_order(void)
{
	struct standing_order order = read_order();
	bool reloads = order.stamp && order.stamp != last_stamp;
	bool switches = atomic_exchange(&is_off, order.off) != order.off;

	if (reloads && service_call(reload, &order)) {
		log_error("no thread can start to read new rules; keeping the old");
		show_rules(order.stamp);
	}
	return reloads || switches;
}

const struct rules *process_rules_in_force(void)
{
	const struct version *version = in_force;

	return version ? version->rules : NULL;
}

bool process_may_follow(void)
{
	if (released || !sandbox_examine())
		return false;
	if (unlikely(!sandbox_allows(NEED_BASICS)))
		released = true;
	return !released;
}

/* A pipe or a socket may lead to the program's client, as under inetd. */
static bool may_report(void)
{
	struct stat file = {0};
	char *inode = NULL;

	sys_call(SYS_fstat, STDERR_FILENO, &file);
	return log_threshold || at_start.has_log_file || S_ISCHR(file.st_mode) ||
	       S_ISREG(file.st_mode) ||
	       (at_start.journal && strtoull(at_start.journal, &inode, 10) == file.st_dev &&
		*inode == ':' && strtoull(inode + 1, NULL, 10) == file.st_ino);
}

/* Whether a socket may be followed, by the steps that only the first one needs. */
__attribute__((noinline)) static bool prepare_rules(void)
{
	if (!process_may_follow())
		return false;
	process_read_settings();
	char *error = atomic_exchange(&unreported_error, NULL);
	if (error && may_report())
		log_line("%s; staying on TCP", error);
	return in_force;
}

const struct rules *process_rules(void)
{
	static _Atomic bool is_prepared;

	if (unlikely(!is_prepared || unreported_error)) {
		if (!prepare_rules())
			return NULL;
		is_prepared = true;
	}
	return released ? NULL : in_force->rules;
}

/* Only upstream's file has rules for UDP, and without it no UDP socket has the rules read. */
static bool may_have_upstreams_rules(void)
{
	static _Atomic bool is_absent;
	struct stat file;

	if (at_start.path && at_start.path[0])
		return strcmp(basename(at_start.path), UPSTREAM_FILE) == 0;
	if (!is_absent && sys_call(SYS_newfstatat, AT_FDCWD, SETTINGS_DIR "/" UPSTREAM_FILE, &file))
		is_absent = true;
	return !is_absent;
}

bool process_routes_datagrams(int domain, int protocol)
{
	if (!in_force && !released && (domain == AF_INET || domain == AF_INET6) &&
	    may_have_upstreams_rules())
		process_read_settings();
	return rules_want_datagram(process_rules_in_force(), domain, protocol) && process_rules() &&
	       !read_order().off && process_allows_direct();
}

static bool forgoes_direct;

void process_forgo_direct(void)
{
	forgoes_direct = true;
}

bool process_allows_direct(void)
{
	/* rsockets choose their transport themselves. */
	return !is_off && !forgoes_direct && sandbox_allows(NEED_SHM | NEED_VERBS);
}

bool process_is_off(void)
{
	return is_off;
}

void process_mark_released(void)
{
	released = true;
}

bool process_is_released(void)
{
	return released;
}
