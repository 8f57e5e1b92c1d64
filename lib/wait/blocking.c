#include "wait/blocking.h"

#include <unistd.h>

#include "wait/wait.h"

#define ALWAYS_REPORTED (POLLERR | POLLHUP)
/* The kernel cannot wake us for "more than is there now", so a peek for more looks this often. */
#define PEEK_INTERVAL MILLISECOND
#define SURVEY_INTERVAL (5 * SECOND)

/* A call's wait on one endpoint. It spans several waits, and holds the file open throughout. */
struct block {
	struct wait wait;
	struct wait_listener listener;
	struct undo undo;
	struct endpoint *endpoint; /* NULL until the first wait */
	int fd;
	uint32_t events;
	uint64_t deadline;
	bool wants_more; /* input is there, and only a new arrival will do */
	uint64_t seen_edge;
	bool saw_end;
	bool is_accept; /* it may sleep for long, while the program changes its handlers */
	struct pollfd fds[1 + WAITER_SPARE_FDS];
};

static int look(struct wait *wait, bool arm)
{
	struct block *block = container_of(wait, struct block, wait);
	struct endpoint *endpoint = block->endpoint;
	struct readiness ready = {0};

	if (arm)
		wait_listen(wait, &block->listener, endpoint);
	endpoint->ops->poll(endpoint, block->events, arm, &ready);
	wait->fd_count = 0;
	if (unlikely(block->wants_more)) {
		bool arrived = ready.input_edge != block->seen_edge;

		block->seen_edge = ready.input_edge;
		block->saw_end = ready.events & (POLLRDHUP | ALWAYS_REPORTED);
		return arrived || block->saw_end;
	}
	if (arm && ready.kernel_events) {
		int fd = ready.has_kernel_fd ? ready.kernel_fd : block->fd;

		block->fds[0] = (struct pollfd){.fd = fd, .events = (short)ready.kernel_events};
		wait->fd_count = 1;
	}
	return (ready.events & (block->events | ALWAYS_REPORTED)) != 0;
}

static void release(struct undo *undo)
{
	struct block *block = container_of(undo, struct block, undo);

	wait_unlisten(&block->listener, block->endpoint);
	endpoint_drop_open(block->endpoint);
}

static bool begin(struct block *block, struct endpoint *endpoint, int fd, uint32_t events,
		  uint64_t deadline)
{
	if (!endpoint_hold_open(endpoint))
		return false;
	block->wait = (struct wait){
		.look = look, .fds = block->fds, .spin = endpoint->spin, .is_for_one = true};
	block->listener.wait = NULL;
	block->endpoint = endpoint;
	block->fd = fd;
	block->events = events;
	block->deadline = deadline;
	block->wants_more = block->saw_end = block->is_accept = false;
	block->seen_edge = 0;
	undo_push(&block->undo, release);
	return true;
}

static ssize_t end(const struct block *block, size_t moved, ssize_t result)
{
	if (block->endpoint)
		undo_pop();
	return moved ? (ssize_t)moved : result;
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

static int wait_once(struct block *block)
{
	uint64_t left = clock_until(block->deadline);

	block->wait.timeout = block->wants_more ? size_min(left, PEEK_INTERVAL) : left;
	block->wait.waiter.needs_kernels_restart = needs_kernels_restart(block);
	int result = wait_run(&block->wait);
	if (result == 0)
		return block->wait.timeout == left ? -EAGAIN : 0;
	if (result != -EINTR)
		return result < 0 ? result : 0;
	/* As in the kernel, a call with a timeout is never restarted. */
	if (block->deadline != FOREVER)
		return -EINTR;
	return guard_sees_signals || survey_handlers() ? -ERESTART : -EINTR;
}

static int wait_for(struct block *block, struct endpoint *endpoint, int fd, uint32_t events,
		    bool wants_more)
{
	if (!block->endpoint) {
		uint64_t timeout =
			events & POLLIN ? endpoint->recv_timeout : endpoint->send_timeout;

		if (!begin(block, endpoint, fd, events, timeout ? clock_after(timeout) : FOREVER))
			return -EBADF;
	} else if (unlikely(guard.interrupted)) {
		/* A wait that is over at its first look would never notice. */
		return block->deadline == FOREVER ? -ERESTART : -EINTR;
	}
	block->wants_more = wants_more;
	return wait_once(block);
}

static bool may_wait(const struct endpoint *endpoint, int flags)
{
	return !(flags & MSG_DONTWAIT) &&
	       !atomic_load_explicit(&endpoint->nonblocking, memory_order_relaxed);
}

ssize_t blocking_send_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
			   ssize_t result)
{
	struct block block;
	size_t moved = 0;

	block.endpoint = NULL;
	for (;;) {
		if (result >= 0) {
			moved += (size_t)result;
			if (!io->left || !result)
				break;
		} else if (result != -EAGAIN || !may_wait(endpoint, flags) ||
			   (result = wait_for(&block, endpoint, fd, POLLOUT, false))) {
			break;
		}
		result = endpoint->ops->send(endpoint, io, flags | (moved ? IO_KEEP_ERROR : 0));
	}
	/* An epoll item that was armed while there was room has to be armed again. */
	if (result == -EAGAIN)
		endpoint_notify(endpoint);
	if (result == -EPIPE && !moved && !(flags & MSG_NOSIGNAL))
		sys_call(SYS_tgkill, getpid(), gettid(), SIGPIPE);
	return end(&block, moved, result);
}

/* A peek starts again from the first byte each time, until it sees `target` or the end. */
static ssize_t peek(struct endpoint *endpoint, int fd, struct io *io, int flags, size_t target)
{
	const struct io start = *io;
	struct block block;
	size_t seen = 0;
	ssize_t result;

	block.endpoint = NULL;
	do {
		*io = start;
		result = endpoint->ops->recv(endpoint, io, flags);
		seen = result > 0 ? (size_t)result : 0;
		if (seen ? seen >= target || (block.endpoint && block.saw_end) : result != -EAGAIN)
			break;
	} while (may_wait(endpoint, flags) &&
		 !(result = wait_for(&block, endpoint, fd, POLLIN, seen)));
	return end(&block, seen, result);
}

/* As in TCP, it waits once, and then returns 0 whatever ended the wait. */
static ssize_t recv_nothing(struct endpoint *endpoint, int fd, struct io *io, int flags)
{
	struct block block;
	ssize_t result = endpoint->ops->recv(endpoint, io, flags);

	if (result != -EAGAIN || !may_wait(endpoint, flags))
		return result;
	block.endpoint = NULL;
	wait_for(&block, endpoint, fd, POLLIN, false);
	return end(&block, 0, 0);
}

/* How many of `size` bytes a recv has to wait for. */
static size_t target_of(const struct endpoint *endpoint, size_t size, int flags)
{
	size_t low_water = atomic_load_explicit(&endpoint->low_water, memory_order_relaxed);

	if (endpoint->ops->kind == ENDPOINT_DATAGRAM)
		return 0;
	return flags & MSG_WAITALL ? size : size_min(low_water, size);
}

ssize_t blocking_look(struct endpoint *endpoint, int fd, struct io *io, int flags)
{
	size_t target = target_of(endpoint, io->left, flags);

	flags &= ~MSG_WAITALL;
	if (!io->left && endpoint->ops->kind != ENDPOINT_DATAGRAM)
		return recv_nothing(endpoint, fd, io, flags);
	return peek(endpoint, fd, io, flags, target);
}

ssize_t blocking_recv_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
			   ssize_t result)
{
	size_t target = target_of(endpoint, io->left + (result > 0 ? (size_t)result : 0), flags);
	struct block block;
	size_t moved = 0;

	flags &= ~MSG_WAITALL;
	block.endpoint = NULL;
	for (;;) {
		if (result >= 0) {
			moved += (size_t)result;
			if (moved >= target || !result)
				break;
		} else if (result != -EAGAIN || !may_wait(endpoint, flags) ||
			   (result = wait_for(&block, endpoint, fd, POLLIN, false))) {
			break;
		}
		result = endpoint->ops->recv(endpoint, io, flags | (moved ? IO_KEEP_ERROR : 0));
	}
	return end(&block, moved, result);
}

int blocking_wait(struct endpoint *endpoint, int fd, uint32_t events, uint64_t deadline)
{
	struct block block;

	if (!begin(&block, endpoint, fd, events, deadline))
		return -EBADF;
	block.is_accept = events & POLLIN && endpoint->ops->kind != ENDPOINT_DATAGRAM;
	return (int)end(&block, 0, wait_once(&block));
}

void blocking_drop_reference(struct undo *undo)
{
	endpoint_put(container_of(undo, struct blocking_reference, undo)->endpoint);
}
