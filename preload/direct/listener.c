/*
 * Direct listeners: the kernel's TCP listener, and an rsocket on the same address.
 *
 * Only one process can have the rsocket, and it must be one that accepts. So a process that forks
 * before it has used its listener, as a master does, lets go of it, and the first to use it takes
 * it. The others serve TCP clients only.
 */
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/log.h"
#include "cm/internal.h"
#include "core/process.h"
#include "direct/direct.h"
#include "direct/internal.h"
#include "rsocket/common/waiting.h"
#include "stream/lookup.h"

#define START_INTERVAL SECOND
#define TURN_PAUSE (100 * MICROSECOND)

/* No error number and no descriptor: the wrapper is to take a TCP client, outside the guard. */
#define FOR_KERNEL INT_MIN

static _Atomic bool any_listener;

/* The listener's rule may name only some of its addresses, or some peers. */
static bool admits(const struct address *local, const struct address *peer)
{
	const struct rules *rules = process_rules();
	const struct route *route = rules ? rules_match(rules, ROLE_LISTEN, local, peer) : NULL;

	return route && route->action == RULE_DIRECT && process_allows_direct();
}

/* siw listens with a TCP socket of its own, so the program's has to stop. It stays bound. */
static bool give_up_tcp(struct direct *direct, int fd)
{
	if (direct->route->handshake != HANDSHAKE_MPA || direct->gave_up_tcp || !cm_saw_iwarp())
		return false;
	direct->gave_up_tcp = true;
	sys_set_int_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	return !sys_call(SYS_shutdown, fd, SHUT_RD);
}

static void start(struct rsocket *listener, int fd)
{
	struct direct *direct = listener->context;
	struct address local = {0};
	char text[ADDRESS_TEXT_BYTES];

	if (listener->state == RSOCKET_LISTENING || clock_until(direct->next_start) ||
	    !process_rules() || !process_allows_direct() || fork_memory_is_borrowed())
		return;
	rsocket_load_options(listener, fd);

	int error = direct_bind_alike(listener, fd);
	if (!error || error == -EINVAL) {
		error = rsocket_listen(listener, direct->backlog);
		if (error == -EADDRINUSE && give_up_tcp(direct, fd))
			error = rsocket_listen(listener, direct->backlog);
	}
	if (!error)
		return;
	direct->next_start = clock_after(START_INTERVAL);
	address_of_local_end(&local, fd);
	log_info("direct on %s takes tcp clients only: %s", address_format(&local, text),
		 strerrordesc_np(-error));
}

static void use(struct endpoint *endpoint)
{
	direct_of(endpoint)->was_used = true;
	start(rsocket_of(endpoint), rsocket_of(endpoint)->fd);
}

/* How many clients wait in the kernel's queue, or -1 if it does not listen. */
static int tcp_clients(const struct direct *direct, int fd)
{
	struct tcp_info info = {0};

	if (direct->gave_up_tcp)
		return direct->next_start == FOREVER ? -1 : 0;
	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return info.tcpi_state == TCP_LISTEN ? (int)info.tcpi_unacked : -1;
}

static void poll_listener(struct endpoint *endpoint, uint32_t wanted, bool arm,
			  struct readiness *ready)
{
	struct direct *direct = direct_of(endpoint);
	int clients = tcp_clients(direct, rsocket_of(endpoint)->fd);

	rsocket_poll(endpoint, POLLIN, arm, ready);
	if (ready->events & POLLHUP)
		ready->events = 0;
	if (clients)
		ready->events |= clients > 0 ? POLLIN | POLLRDNORM : POLLHUP;
	ready->kernel_events = direct->gave_up_tcp ? 0 : wanted & (POLLIN | POLLRDNORM);
	/* Between two accepts the kernel's queue only grows, so each arrival changes this. */
	ready->input_edge += (direct->accepts << 32) + (uint32_t)clients;
}

const struct endpoint_ops direct_listener_ops = {
	.kind = ENDPOINT_RSOCKET,
	.poll = poll_listener,
	.send = rsocket_send,
	.recv = rsocket_recv,
	.use = use,
	.forget_fd = rsocket_forget_fd,
	.close = rsocket_close,
	.free = direct_free,
};

static bool add_rsocket(struct endpoint *endpoint, int fd, int backlog)
{
	const struct rules *rules = process_rules();
	struct address local;

	if (!rules || !rules_use(rules, RULE_DIRECT) || !address_of_local_end(&local, fd))
		return false;

	const struct route *route = rules_match(rules, ROLE_LISTEN, &local, NULL);
	if (!route || route->action != RULE_DIRECT || route->handshake == HANDSHAKE_FORK ||
	    !stream_is_new(stream_of(endpoint)))
		return false;

	struct rsocket *listener = direct_create(fd, route, &direct_listener_ops);
	if (!listener)
		return false;
	any_listener = true;
	listener->listener.admits = admits;
	/* Each look at the kernel's queue is a system call. */
	listener->endpoint.spin = 0;
	direct_of(&listener->endpoint)->backlog = backlog;
	start(listener, fd);
	descriptor_replace(endpoint, &listener->endpoint);
	endpoint_put(&listener->endpoint);
	return true;
}

bool direct_listen(int fd, int backlog)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (!endpoint)
		return false;

	bool is_direct = stream_of(endpoint) && add_rsocket(endpoint, fd, backlog);
	if (endpoint->ops == &direct_listener_ops) {
		direct_of(endpoint)->next_start = 0;
		start(rsocket_of(endpoint), fd);
	}
	return is_direct;
}

static int take_rsocket_client(struct rsocket *listener, int fd, struct accept_call *call)
{
	const struct direct *direct = listener->context;
	int error = rsocket_take_connection(listener, fd, call);
	struct rsocket *client = call->accepted;

	/* It is no error that the rsocket does not listen: another process may have the port. */
	if (error)
		return listener->state == RSOCKET_LISTENING ? error : -EAGAIN;
	if (!direct_adopt(client, direct->route, &direct_connection_ops)) {
		sys_close(client->fd);
		rsocket_discard(client);
		return -ENOMEM;
	}
	direct_of(&client->endpoint)->was_accepted = true;
	direct_open_record(client, client->flow.lane);
	direct_watch_notices();
	return rsocket_install(client);
}

struct turn {
	struct undo undo;
	struct direct *direct;
	int fd;
};

static void end_turn(struct undo *undo)
{
	struct turn *turn = container_of(undo, struct turn, undo);

	sys_call(SYS_fcntl, turn->fd, F_SETLK, &(struct flock){.l_type = F_UNLCK});
	turn->direct->tcp_taker = 0;
}

/*
 * Whoever lost a race for a TCP client would sleep in the kernel's accept(), deaf to rsocket
 * clients. So threads take turns by `tcp_taker`, and processes by a lock on the socket.
 */
static int take_tcp_client(struct direct *direct, int fd, const struct accept_call *call)
{
	struct turn turn = {.direct = direct, .fd = fd};
	pid_t process = getpid();
	long result = -EAGAIN;

	if (atomic_exchange(&direct->tcp_taker, process) != process) {
		undo_push(&turn.undo, end_turn);
		if (sys_call(SYS_fcntl, fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) !=
			    -EAGAIN &&
		    tcp_clients(direct, fd))
			result = guard_cancellable_call(SYS_accept4, fd, (long)call->from,
							(long)call->length, call->flags, 0);
		undo_pop();
	}
	if (result == -EAGAIN)
		clock_sleep(TURN_PAUSE);
	return result == -EINTR ? -ERESTART : (int)result;
}

/* The two kinds of client take turns. */
static int take_client(struct rsocket *listener, int fd, struct accept_call *call)
{
	struct direct *direct = listener->context;
	bool tcp_is_ready = tcp_clients(direct, fd) != 0;
	bool tcp_is_first = direct->accepts++ % 2 && tcp_is_ready;
	int result = tcp_is_first ? -EAGAIN : take_rsocket_client(listener, fd, call);

	if (result != -EAGAIN || !tcp_is_ready)
		return result;
	return listener->endpoint.nonblocking ? FOR_KERNEL : take_tcp_client(direct, fd, call);
}

static ssize_t run_accept(struct endpoint *endpoint, int fd, void *call)
{
	uint64_t deadline = FOREVER;
	int result;

	if (endpoint->ops != &direct_listener_ops)
		return FOR_KERNEL;
	use(endpoint);
	do
		result = take_client(rsocket_of(endpoint), fd, call);
	while (result == -EAGAIN && !(result = wait_to_retry(endpoint, fd, POLLIN, 0, &deadline)));
	return result;
}

bool direct_accept(int fd, struct sockaddr *from, socklen_t *length, int flags, int *result)
{
	if (!any_listener || !descriptor_peek(fd) || flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC) ||
	    fork_memory_was_borrowed())
		return false;

	ssize_t outcome =
		blocking_call(fd, run_accept, &(struct accept_call){from, length, .flags = flags});
	if (outcome != FOR_KERNEL)
		*result = (int)with_errno(outcome);
	return outcome != FOR_KERNEL;
}

static void pause_listener(struct endpoint *endpoint, int fd)
{
	(void)fd;
	if (endpoint->ops == &direct_listener_ops)
		rsocket_shutdown(rsocket_of(endpoint), SHUT_RD);
}

static void pause_if_on_verbs(struct endpoint *endpoint, int fd)
{
	if (endpoint->ops == &direct_listener_ops && rsocket_of(endpoint)->listener.is_on_verbs)
		pause_listener(endpoint, fd);
}

static void pause_if_unused(struct endpoint *endpoint, int fd)
{
	struct readiness ready = {0};

	if (endpoint->ops != &direct_listener_ops || direct_of(endpoint)->was_used)
		return;
	rsocket_poll(endpoint, POLLIN, false, &ready);
	if (!ready.events)
		pause_listener(endpoint, fd);
}

static void visit_listeners(void (*visit)(struct endpoint *endpoint, int fd))
{
	if (!any_listener)
		return;
	guard_enter();
	descriptor_visit(visit);
	guard_leave();
}

void direct_pause_listeners(void)
{
	visit_listeners(pause_listener);
}

void direct_pause_verbs_listeners(void)
{
	visit_listeners(pause_if_on_verbs);
}

static void prepare_for_fork(void)
{
	visit_listeners(pause_if_unused);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_DIRECT, (struct fork_hooks){.prepare = prepare_for_fork});
}
