#include "base/private_table.h"

#include <limits.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/lock.h"
#include "base/thread.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#define UNSHARE_FIRST 2 /* CLOSE_RANGE_UNSHARE */

_Thread_local enum thread_role thread_role;

static struct table {
	/* The role that may run. Sequentially consistent, and it carries the fields below it. */
	_Atomic uint32_t turn;
	table_fn *function; /* to run; NULL for a result, or for the end of the thread */
	void *argument;
	int result;
	pid_t thread;

	_Atomic bool is_open; /* set after the thread's first turn */
	bool is_impossible;
} table;

static void pass_turn(enum thread_role role)
{
	table.turn = role;
	futex_wake_all(&table.turn);
}

static void await_turn(enum thread_role role)
{
	for (uint32_t turn; (turn = table.turn) != role;)
		futex_wait_until(&table.turn, turn, FOREVER);
}

static enum thread_role other_role(void)
{
	return thread_role == THREAD_PRIVATE ? THREAD_SERVICE : THREAD_PRIVATE;
}

/* Runs what the other thread asks for, until it passes the turn without a function. */
static void serve_other(void)
{
	for (await_turn(thread_role); table.function; await_turn(thread_role)) {
		int result = table.function(table.argument);

		table.result = result;
		table.function = NULL;
		pass_turn(other_role());
	}
}

static int call_other(table_fn *function, void *argument)
{
	table.function = function;
	table.argument = argument;
	pass_turn(other_role());
	serve_other();
	return table.result;
}

int in_private_table(table_fn *function, void *argument)
{
	return thread_role == THREAD_SERVICE && table.is_open ? call_other(function, argument)
							      : function(argument);
}

int in_programs_table(table_fn *function, void *argument)
{
	return thread_role == THREAD_PRIVATE ? call_other(function, argument) : function(argument);
}

static bool leave_programs_table(int kept)
{
	if (sys_call(SYS_close_range, kept + 1, UINT_MAX, UNSHARE_FIRST))
		return false;
	if (kept)
		sys_call(SYS_close_range, 0, kept - 1, 0);
	/* What a library prints must not reach a socket of ours. */
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		sys_call(SYS_dup3, kept, fd, 0);
	return true;
}

static void *hold_table(void *kept)
{
	bool has_table = leave_programs_table(*(int *)kept);

	thread_role = THREAD_PRIVATE;
	thread_settle("rspreload-open");
	table.thread = gettid();
	table.is_impossible = !has_table;
	if (has_table) {
		pass_turn(THREAD_SERVICE);
		serve_other();
	}
	pass_turn(THREAD_SERVICE);
	return NULL;
}

int private_table_open(int kept)
{
	if (table.is_open || table.is_impossible)
		return 0;
	table.turn = THREAD_PRIVATE;
	int error = thread_start(hold_table, &kept);

	if (error)
		return error;
	await_turn(THREAD_SERVICE);
	table.is_open = !table.is_impossible;
	return 0;
}

bool private_table_is_open(void)
{
	return table.is_open;
}

pid_t private_table_close(void)
{
	if (!table.is_open)
		return 0;
	table.is_open = false;
	call_other(NULL, NULL);
	return table.thread;
}

void private_table_forget_in_child(void)
{
	table = (struct table){0};
}
