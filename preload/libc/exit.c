/* The ways in which a process ends. Each first gets the lanes' last bytes to their peers. */
#include <string.h>

#include "base/clock.h"
#include "base/private_table.h"
#include "base/text.h"
#include "core/status/table.h"
#include "libc/internal.h"
#include "rsocket/socket.h"
#include "wait/service.h"

/* Closing takes a round trip on the fabric at most. This is for one that has failed. */
#define EXIT_LIMIT (3 * SECOND)
#define LOOK_INTERVAL (100 * MILLISECOND)

static void finish(void)
{
	rsockets_finish();
	/* Inside a guard, this is the handler of a fault in our own code, with locks held. */
	if (!process_rules_in_force() || process_is_released() || guard.depth ||
	    fork_memory_is_borrowed())
		return;
	guard_enter();
	streams_finish(clock_after(EXIT_LIMIT));
	status_report_exit();
	guard_leave();
}

static void finish_at_exit(int status, void *unused)
{
	(void)status;
	(void)unused;
	finish();
}

/* Its destructor runs however the main thread ends: by pthread_exit(), cancellation or return. */
static pthread_key_t thread_key;
static void before_thread_ends(void *unused);

static void watch_this_thread(void)
{
	(void)pthread_setspecific(thread_key, &thread_key);
}

/* Unlike a destructor, this runs after every library's destructors, which may still write. */
void exit_watch(void)
{
	(void)on_exit(finish_at_exit, NULL);
	(void)at_quick_exit(finish);
	if (pthread_key_create(&thread_key, before_thread_ends) != 0)
		return;
	watch_this_thread();
	fork_register(FORK_MAIN_THREAD, (struct fork_hooks){.child = watch_this_thread});
}

WRAPPER void _exit(int status)
{
	finish();
	for (;;)
		sys_call(SYS_exit_group, status);
}
ALIAS(_Exit, _exit);

/*
 * A process whose main thread has called pthread_exit() ends with its last thread, and ours must
 * not be that. The kernel counts the main thread until then.
 */
static bool only_ours_is_left(void)
{
	char status[4096];

	return strstr(text_file_read("/proc/self/status", status, sizeof(status)),
		      private_table_is_open() ? "\nThreads:\t3\n" : "\nThreads:\t2\n");
}

static void *exit_in_own_thread(void *unused)
{
	(void)unused;
	exit(EXIT_SUCCESS);
}

/* "True" is the process's number, so that a forked child finds them false. */
static _Atomic pid_t main_thread_has_ended, is_looking;

static bool may_have_lanes(void)
{
	return !process_is_released() && descriptor_next(0, NULL) >= 0;
}

static void look_for_last_thread(struct job *job)
{
	pthread_t thread;

	if (!may_have_lanes()) {
		is_looking = 0;
		exit_mind_last_thread();
		service_release();
		return;
	}
	/* The exit handlers need this thread to go on serving. */
	if (!only_ours_is_left() || pthread_create(&thread, NULL, exit_in_own_thread, NULL) != 0)
		service_post_at(job, clock_after(LOOK_INTERVAL));
}

void exit_mind_last_thread(void)
{
	static struct job look = {.run = look_for_last_thread};
	pid_t self = fork_memory_owner();

	if (main_thread_has_ended != self || !may_have_lanes() ||
	    atomic_exchange(&is_looking, self) == self)
		return;
	if (service_hold() == 0)
		service_post(&look);
	else
		is_looking = 0;
}

void exit_keep_our_thread(void)
{
	if (fork_memory_is_borrowed() || guard_is_in_handler())
		return;
	guard_enter();
	if (may_have_lanes() && service_hold_with_table() == 0) {
		/* Set first, so that a main thread that ends just now cannot be missed. */
		service_set_staying(true);
		if (main_thread_has_ended == fork_memory_owner())
			service_set_staying(false);
		service_release();
	}
	guard_leave();
}

static bool is_main_thread(void)
{
	return !process_is_released() && gettid() == fork_memory_owner();
}

static void before_thread_ends(void *unused)
{
	(void)unused;
	if (!is_main_thread())
		return;
	/* Without /proc, our threads could not tell that they are the last. */
	if (text_file_number("/proc/self/stat", 0) <= 0)
		release_for_good(REASON_DISPLACED);
	guard_enter();
	main_thread_has_ended = fork_memory_owner();
	service_set_staying(false);
	exit_mind_last_thread();
	guard_leave();
#ifndef __GLIBC__
	musl_before_main_thread_ends();
#endif
}

void exit_this_thread(int status)
{
	guard_enter();
	bool is_last = is_main_thread() && service_writable_fd() >= 0 && only_ours_is_left();
	guard_leave();
	if (is_last)
		_exit(status);
	before_thread_ends(NULL);
	for (;;)
		sys_call(SYS_exit, status);
}
