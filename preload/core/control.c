#include "core/control.h"

#include <sys/epoll.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "base/private_table.h"
#include "core/capture.h"
#include "core/process.h"
#include "wait/service.h"

/* Without a status table or a pipe, our thread has to look by itself. */
#define LOOK_INTERVAL (400 * MILLISECOND)

_Atomic uint32_t control_notices_read;

static void (*apply_to_connections)(bool have_changed);

/* Threads may run this at once. Each ends only when what it did agrees with the order. */
static void obey(void)
{
	uint32_t notices;

	do {
		notices = *status_notices;
		bool has_changed = process_obey_order();

		if (notices != control_notices_read)
			capture_heed();
		if (has_changed || notices != control_notices_read)
			apply_to_connections(has_changed);
		control_notices_read = notices;
	} while (notices != *status_notices);
	status_note_read(notices);
}

void control_heed(void)
{
	if (likely(status_is_published() && *status_notices == control_notices_read))
		return;
	/* Starting a thread takes locks in libc that interrupted code may hold. */
	if (!process_rules() || guard_is_in_handler() || fork_memory_is_borrowed())
		return;
	int saved_errno = errno;
	obey();
	errno = saved_errno;
}

/* Our thread's alone. "True" is the process's number, so that a forked child finds it false. */
static pid_t watches_wake_pipe;

/* The command opens the pipe under /proc and closes it again, which is an edge each time. */
static void listen_for_orders(struct job *job)
{
	pid_t self = fork_memory_owner();

	if (watches_wake_pipe != self && status_wake_pipe() >= 0 &&
	    !service_watch_new(status_wake_pipe(), EPOLLIN | EPOLLET, job))
		watches_wake_pipe = self;
	bool is_woken = watches_wake_pipe == self && status_is_published();
	service_post_at(job, is_woken ? FOREVER : clock_after(LOOK_INTERVAL));
	control_heed();
}

static struct job listening = {.run = listen_for_orders};

static void stop_listening(struct job *job)
{
	(void)job;
	if (watches_wake_pipe == fork_memory_owner())
		service_unwatch(status_wake_pipe());
	watches_wake_pipe = 0;
	status_close_wake_pipe();
	service_cancel(&listening);
}

static void start_listening(struct job *job)
{
	static struct job stopping = {.run = stop_listening};

	(void)job;
	service_on_stop(&stopping);
	listen_for_orders(&listening);
}

void control_watch(void)
{
	static struct job starting = {.run = start_listening};

	/* On our thread, the pipe could take a number that the program is about to count on. */
	if (thread_role == THREAD_OF_PROGRAM)
		status_open_wake_pipe();
	/* Always posted: the thread may just be running its cleanups. */
	service_post_unhurried(&starting);
}

void control_start(void (*apply)(bool have_changed))
{
	apply_to_connections = apply;
}
