#include "wait/blocking.h"

#include <unistd.h>

#include "wait/wait.h"

/* The kernel cannot wake us for "more than is there now", so a peek for more looks this often. */
#define PEEK_INTERVAL MILLISECOND
#define SURVEY_INTERVAL (5 * SECOND)

/* A call's wait on one endpoint. It spans several waits, and holds the file open throughout. */
struct block {
	struct wait wait;
	struct listener listener;
	struct undo undo;
	struct endpoint *endpoint;
	int fd;
	uint32_t events;
	uint64_t deadline;
	bool has_waited;
	bool is_accept; /* it may sleep for long, while the program changes its handlers */

	/* For a peek that has seen some input, so that only a new arrival will do. */
	bool wants_more, saw_end;
	uint64_t seen_edge;

	/* For a recv that any byte may wake. Its looks are tries, which spares a poll. */
	struct io *io;
	int flags;
	ssize_t result;

	struct pollfd fds[1 + WAITER_SPARE_FDS];
};

static int look(struct wait *wait, bool arm)
{
	struct block *block = container_of(wait, struct block, wait);
	struct endpoint *endpoint = block->endpoint;
	struct readiness ready = {0};

	wait->fd_count = 0;
	if (block->io && !arm) {
		block->result = endpoint->ops->recv(endpoint, block->io, block->flags);
		return block->result != -EAGAIN;
	}
	if (arm)
		endpoint_listen(endpoint, &block->listener, &wait->waiter);
	endpoint->ops->poll(endpoint, block->events, arm, &ready);
	if (unlikely(block->wants_more)) {
		bool arrived = ready.input_edge != block->seen_edge;

		block->seen_edge = ready.input_edge;
		block->saw_end = ready.events & (POLLRDHUP | POLL_ALWAYS);
		return arrived || block->saw_end;
	}
	if (arm && ready.kernel_events) {
		int fd = ready.has_kernel_fd ? ready.kernel_fd : block->fd;

		block->fds[0] = (struct pollfd){.fd = fd, .events = (short)ready.kernel_events};
		wait->fd_count = 1;
	}
	return (ready.events & (block->events | POLL_ALWAYS)) != 0;
}

static void release(struct undo *undo)
{
	struct block *block = container_of(undo, struct block, undo);

	endpoint_unlisten(block->endpoint, &block->listener);
	endpoint_drop_open(block->endpoint);
}

/* False if the file is closed. Otherwise undo_pop() ends it. */
static bool begin(struct block *block, struct endpoint *endpoint, int fd, uint32_t events)
{
	uint64_t timeout = events & POLLIN ? endpoint->recv_timeout : endpoint->send_timeout;

	if (!endpoint_hold_open(endpoint))
		return false;
	*block = (struct block){
		.wait = {.look = look,
			 .fds = block->fds,
			 .spin = endpoint->spin,
			 .is_for_one = true},
		.endpoint = endpoint,
		.fd = fd,
		.events = events,
		.deadline = clock_after(timeout ? timeout : FOREVER),
	};
	undo_push(&block->undo, release);
	return true;
}

/*
 * Without the preload we cannot tell which handler has ended a ppoll(). That matters only if some
 * have SA_RESTART and some lack it. Relaxed: an old survey is as good as one made a moment earlier.
 */
static struct {
	_Atomic uint64_t due;
	_Atomic bool differ;
} handlers;

/* Returns whether every handler restarts. */
static bool survey_handlers(void)
{
	bool restarts = false, interrupts = false;

	for (int signal = 1; signal < NSIG; signal++) {
		struct {
			void (*handler)(int);
			unsigned long flags, restorer, mask;
		} action = {0};
		bool is_fault = signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE ||
				signal == SIGILL || signal == SIGABRT;

		sys_call(SYS_rt_sigaction, signal, NULL, &action, KERNEL_SIGSET_BYTES);
		if (is_fault || action.handler == SIG_DFL || action.handler == SIG_IGN)
			continue;
		interrupts |= !(action.flags & SA_RESTART);
		/* libc's own signals come too seldom to be worth a slower sleep. */
		restarts |= action.flags & SA_RESTART && (signal <= SIGSYS || signal >= SIGRTMIN);
	}
	handlers.differ = restarts && interrupts;
	handlers.due = clock_after(SURVEY_INTERVAL);
	return !interrupts;
}

static bool needs_kernels_restart(const struct block *block)
{
	if (guard_sees_signals || block->deadline != FOREVER)
		return false;
	if (!clock_until(handlers.due))
		survey_handlers();
	return handlers.differ || block->is_accept;
}

/* 0 if the call should try again. */
static int wait_once(struct block *block)
{
	uint64_t left = clock_until(block->deadline);

	block->wait.timeout = block->wants_more ? size_min(left, PEEK_INTERVAL) : left;
	block->wait.waiter.needs_kernels_restart = needs_kernels_restart(block);
	/* A call whose waits all end at their first look would never notice a signal. */
	int result = block->has_waited && guard.interrupted ? -EINTR : wait_run(&block->wait);
	block->has_waited = true;
	if (result == 0)
		return block->wait.timeout == left ? -EAGAIN : 0;
	if (result != -EINTR)
		return result < 0 ? result : 0;
	/* As in the kernel, a call with a timeout is never restarted. */
	if (block->deadline != FOREVER)
		return -EINTR;
	return guard_sees_signals || survey_handlers() ? -ERESTART : -EINTR;
}

static bool may_wait(const struct endpoint *endpoint, int flags)
{
	return !(flags & MSG_DONTWAIT) &&
	       !atomic_load_explicit(&endpoint->nonblocking, memory_order_relaxed);
}

/*
 * Goes on with a send (POLLOUT) or a recv (POLLIN) whose first try gave `result`, until `target`
 * bytes have moved. Returns the last result, and adds the bytes to `moved`.
 */
static ssize_t move_rest(struct endpoint *endpoint, int fd, uint32_t events, struct io *io,
			 int flags, ssize_t result, size_t target, size_t *moved)
{
	struct block block;
	bool has_begun = false;

	for (;;) {
		*moved += result > 0 ? (size_t)result : 0;
		flags |= *moved ? IO_KEEP_ERROR : 0;
		if (result > 0 ? *moved >= target : result != -EAGAIN || !may_wait(endpoint, flags))
			break;
		if (result == -EAGAIN) {
			if (!has_begun && !(has_begun = begin(&block, endpoint, fd, events)))
				return -EBADF;
			block.io = events == POLLIN && !endpoint->low_water ? io : NULL;
			block.flags = flags;
			block.events |= events == POLLIN && *moved ? POLLPRI : 0;
			block.result = -EAGAIN;
			if ((result = wait_once(&block)))
				break;
			if ((result = block.result) != -EAGAIN)
				continue;
		}
		result = (events == POLLIN ? endpoint->ops->recv : endpoint->ops->send)(endpoint,
											io, flags);
	}
	if (has_begun)
		undo_pop();
	return result;
}

ssize_t blocking_send_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
			   ssize_t result)
{
	size_t size = io->left + (result > 0 ? (size_t)result : 0), moved = 0;

	result = move_rest(endpoint, fd, POLLOUT, io, flags, result, size, &moved);
	/* An epoll item that was armed while there was room has to be armed again. */
	if (result == -EAGAIN)
		endpoint_notify(endpoint);
	if (result == -EPIPE && !moved && !(flags & MSG_NOSIGNAL))
		sys_call(SYS_tgkill, getpid(), gettid(), SIGPIPE);
	return moved ? (ssize_t)moved : result;
}

/* How many of `size` bytes a recv has to wait for. */
static size_t target_of(const struct endpoint *endpoint, size_t size, int flags)
{
	size_t low_water = atomic_load_explicit(&endpoint->low_water, memory_order_relaxed);

	return flags & MSG_WAITALL ? size : size_min(low_water, size);
}

ssize_t blocking_recv_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
			   ssize_t result)
{
	size_t target = target_of(endpoint, io->left + (result > 0 ? (size_t)result : 0), flags);
	size_t moved = 0;

	result = move_rest(endpoint, fd, POLLIN, io, flags & ~MSG_WAITALL, result, target, &moved);
	return moved ? (ssize_t)moved : result;
}

/* A peek starts again from the first byte each time, until it sees its target or the end. */
ssize_t blocking_look(struct endpoint *endpoint, int fd, struct io *io, int flags)
{
	const struct io start = *io;
	size_t target = target_of(endpoint, io->left, flags), seen;
	bool has_begun = false;
	struct block block;
	ssize_t result;

	do {
		*io = start;
		result = endpoint->ops->recv(endpoint, io, flags & ~MSG_WAITALL);
		seen = result > 0 ? (size_t)result : 0;
		if ((seen ? seen >= target || (has_begun && block.saw_end) : result != -EAGAIN) ||
		    !may_wait(endpoint, flags))
			break;
		if (!has_begun && !(has_begun = begin(&block, endpoint, fd, POLLIN)))
			return seen ? (ssize_t)seen : -EBADF;
		block.wants_more = seen;
		result = wait_once(&block);
	} while (!result && start.left);
	if (has_begun)
		undo_pop();
	/* As in TCP, a recv into no room waits once, and returns 0 whatever ended the wait. */
	return seen || (has_begun && !start.left) ? (ssize_t)seen : result;
}

int blocking_wait(struct endpoint *endpoint, int fd, uint32_t events, uint64_t deadline)
{
	struct block block;

	if (!begin(&block, endpoint, fd, events))
		return -EBADF;
	block.deadline = deadline;
	block.is_accept = events & POLLIN && endpoint->ops->kind != ENDPOINT_DATAGRAM;
	int result = wait_once(&block);
	undo_pop();
	return result;
}

void blocking_drop_reference(struct undo *undo)
{
	endpoint_put(container_of(undo, struct blocking_reference, undo)->endpoint);
}
