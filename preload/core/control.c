#include "core/control.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "base/log.h"
#include "base/own_fd.h"
#include "core/process.h"
#include "core/rules/reader.h"
#include "core/status/annex.h"
#include "core/status/orders.h"
#include "wait/service.h"

/* Without a ledger or a knocker, our thread has to look by itself. */
#define LOOK_INTERVAL (400 * MILLISECOND)

__attribute__((used)) static const char sign[] = ORDERS_SIGN;

_Atomic uint32_t control_knocks_heard;

static void (*apply_to_connections)(bool have_changed);

/* The stamp in the standing order, when rules were last read for it. It carries no other data. */
static _Atomic uint32_t stamp_heeded;

/* Holds the process's number for true, so that a forked child starts without. */
static _Atomic pid_t is_watching;
static int knocker = -1; /* our thread's alone */

static struct standing_order read_order(void)
{
	struct rlimit limit = {0};

	sys_call(SYS_prlimit64, 0, RLIMIT_LOCKS, NULL, &limit);
	return order_from_limit(limit.rlim_cur);
}

static void log_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	if (problem->is_error && reader->errors == 1)
		log_error("%s:%u: %s; keeping the old rules", problem->source, problem->line,
			  problem->cause);
}

/* On our thread, whose stack has room. With nothing in the annex, the files are read here. */
static int reload(void *standing_order)
{
	uint32_t stamp = ((const struct standing_order *)standing_order)->stamp;
	const struct rules *old = process_rules_in_force();
	struct annex_copy sent;

	if (stamp == stamp_heeded)
		return 0;
	bool was_sent = ledger_take_new_rules(&sent);
	/* The standing order is written after the annex, so the next knock is for those rules. */
	stamp_heeded = was_sent ? sent.stamp : stamp;

	struct rules_reader reader = {
		.report = log_problem,
		.files = {.instead = was_sent ? &sent.bundle : NULL, .earlier = &old->bundle}};
	struct rules *rules = rules_read_again(&reader);
	/* After a chroot, the files only seem to have been removed. */
	if (reader.errors || (!was_sent && strcmp(rules->source, BUILT_IN_SOURCE) == 0)) {
		rules_free(rules);
		rules = NULL;
	}
	process_replace_rules(rules, stamp_heeded);
	annex_release(&sent);
	return 0;
}

/* Threads may run this at once. Each ends only when what it did agrees with the order. */
static void obey(void)
{
	struct standing_order order;
	uint32_t knocks;

	do {
		knocks = *ledger_knocks;
		order = read_order();
		bool reloads = order.stamp && order.stamp != stamp_heeded;
		bool switches = process_set_off(order.off);

		if (reloads && service_call(reload, &order)) {
			log_error("no thread can start to read new rules; keeping the old");
			stamp_heeded = order.stamp;
			process_replace_rules(NULL, order.stamp);
		}
		if (reloads || switches || knocks != control_knocks_heard)
			apply_to_connections(reloads || switches);
		control_knocks_heard = knocks;
	} while (knocks != *ledger_knocks);
	ledger_note_heard(knocks);
}

void control_heed(void)
{
	if (likely(ledger_is_published() && *ledger_knocks == control_knocks_heard))
		return;
	/* Starting a thread takes locks in libc that interrupted code may hold. */
	if (!process_rules() || guard_is_in_handler() || fork_memory_is_borrowed())
		return;
	int saved_errno = errno;
	obey();
	errno = saved_errno;
}

/* The command opens the pipe under /proc and closes it again, which is an edge each time. */
static void open_knocker(struct job *job)
{
	int ends[2] = {-1, -1};

	if (sys_call(SYS_pipe2, ends, O_CLOEXEC | O_NONBLOCK))
		return;
	sys_close(ends[1]);
	int fd = own_fd_if_spare(ends[0]);
	if (fd < 0 || service_watch(fd, EPOLLIN | EPOLLET, job)) {
		own_fd_close(fd);
		return;
	}
	knocker = fd;
}

static void listen_for_orders(struct job *job)
{
	if (knocker < 0)
		open_knocker(job);
	ledger_note_knocker(knocker);
	service_post_at(job, knocker < 0 || !ledger_is_published() ? clock_after(LOOK_INTERVAL)
								   : FOREVER);
	control_heed();
}

static struct job listening = {.run = listen_for_orders};

static void stop_listening(struct job *job)
{
	(void)job;
	ledger_note_knocker(-1);
	if (knocker >= 0)
		service_unwatch(knocker);
	own_fd_close(knocker);
	knocker = -1;
	service_cancel(&listening);
	is_watching = 0;
}

static void start_listening(struct job *job)
{
	static struct job stopping = {.run = stop_listening};

	(void)job;
	if (is_watching == fork_memory_owner())
		return;
	is_watching = fork_memory_owner();
	knocker = -1;
	service_on_stop(&stopping);
	listen_for_orders(&listening);
}

void control_watch(void)
{
	static struct job starting = {.run = start_listening};

	/* Always posted: the thread may just be running its cleanups. */
	service_post_unhurried(&starting);
}

void control_start(void (*apply)(bool have_changed))
{
	apply_to_connections = apply;
}
