/*
 * The workload of the fault tests and the soak: checked streams on many connections, served by
 * edge-triggered epoll or by blocking threads.
 *
 * Usage: streams listen|connect ADDRESS PORT
 *
 * Each line of input is a word from `commands` and a number, and is answered with a line of JSON.
 * It exits at the end of its input.
 */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/sys.h"
#include "faults/connection.h"
#include "faults/inject.h"

#define CONNECTION_LIMIT 512
#define TICK_MILLISECONDS 50
#define CALLS_IN_A_TURN 8

enum {
	EVENT_INPUT = CONNECTION_LIMIT,
	EVENT_LISTENER
};

static struct slot {
	bool is_used, is_ready;
	struct connection connection;
} slots[CONNECTION_LIMIT];

static struct addrinfo *address;
static int epoll_fd, listener = -1;
static long outcomes[OUTCOME_COUNT], open_count, children;
static long pace, kept_open, lifetime, blocking_share, deaf;
static struct seeded dice;

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares the name */
#define each_slot(slot)                                                                            \
	for (struct slot *slot = slots; (slot) < slots + CONNECTION_LIMIT; (slot)++)               \
		if ((slot)->is_used)
/* NOLINTEND(bugprone-macro-parentheses) */

static void watch(int fd, uint32_t events, uint32_t tag)
{
	if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.u32 = tag}}))
		err(1, "epoll_ctl");
}

static void refill(struct slot *slot)
{
	slot->connection.allowance = pace < 0 ? INT64_MAX : pace;
	slot->connection.is_deaf = deaf;
}

static void adopt(int fd)
{
	struct slot *slot = slots;

	while (slot->is_used)
		if (++slot == slots + CONNECTION_LIMIT)
			errx(1, "too many connections");
	slot->is_used = true;
	open_count++;
	connection_start(&slot->connection, fd, listener < 0);
	refill(slot);
	if (lifetime)
		slot->connection.quota = draw(&dice, lifetime);
	if ((long)draw(&dice, 100) < blocking_share)
		connection_start_threads(&slot->connection);
	else
		watch(fd, EPOLLIN | EPOLLOUT | EPOLLET, slot - slots);
}

static void release(struct slot *slot)
{
	epoll_ctl(epoll_fd, EPOLL_CTL_DEL, slot->connection.fd, NULL);
	connection_close(&slot->connection);
	slot->is_used = slot->is_ready = false;
	open_count--;
}

static void open_connections(long count)
{
	while (count-- > 0) {
		int fd = socket(address->ai_family, SOCK_STREAM, 0);

		if (connect(fd, address->ai_addr, address->ai_addrlen))
			err(1, "connect");
		adopt(fd);
	}
}

static void finish_all(long unused)
{
	(void)unused;
	kept_open = 0;
	each_slot(slot)
	{
		slot->connection.quota = 0;
		slot->is_ready = true;
	}
}

static void __attribute__((noreturn)) finish_in_child(struct slot *taken)
{
	struct connection *connection = &taken->connection;

	each_slot(slot) if (slot != taken) close(slot->connection.fd);
	connection->quota = connection->out.place.offset + 100000;
	connection->allowance = INT64_MAX;
	connection_start_threads(connection);
	connection_close(connection);
	_exit(connection_outcome(connection));
}

/* The child inherits every connection. With `takes_one` it finishes one, which we close. */
static void fork_child(long takes_one)
{
	struct slot *taken = &slots[draw(&dice, open_count + 1)];

	takes_one &= taken->is_used && !taken->connection.has_threads;
	pid_t child = fork();
	if (child < 0)
		err(1, "fork");
	if (!child && takes_one)
		finish_in_child(taken);
	if (!child) {
		usleep(TICK_MILLISECONDS * 1000);
		_exit(OUTCOME_OPEN);
	}
	children++;
	if (takes_one)
		release(taken);
}

static const struct command {
	const char *word;
	long *setting;
	void (*action)(long number);
} commands[] = {
	{"report", NULL, NULL},
	{"pace", &pace, NULL},		     /* bytes a connection sends in a tick; -1: no limit */
	{"deaf", &deaf, NULL},		     /* 1: read nothing */
	{"keep", &kept_open, NULL},	     /* connect whenever fewer than this are open */
	{"lifetime", &lifetime, NULL},	     /* new connections send up to this; 0: no limit */
	{"blocking", &blocking_share, NULL}, /* the percentage of new ones that get threads */
	{"open", NULL, open_connections},
	{"finish", NULL, finish_all},
	{"fork", NULL, fork_child},
	{"fail-once", NULL, inject_failure},
	{"fail-from", NULL, inject_failures},
	{"break-queue-pairs", NULL, inject_queue_pair_errors},
};

static void report(void)
{
	const char *separator = "";

	printf("{\"whole\": %ld, \"cut\": %ld, \"reset\": %ld, \"corrupt\": %ld, \"children\": "
	       "%ld, "
	       "\"injected\": \"%s\", \"open\": {",
	       outcomes[OUTCOME_WHOLE], outcomes[OUTCOME_CUT], outcomes[OUTCOME_RESET],
	       outcomes[OUTCOME_CORRUPT], children, inject_first_failure());
	each_slot(slot)
	{
		struct tcp_info info = {0};
		socklen_t length = sizeof(info);
		uint64_t received = slot->connection.received;

		getsockopt(slot->connection.fd, IPPROTO_TCP, TCP_INFO, &info, &length);
		printf("%s\"%u\": [%" PRIu64 ", %" PRIu64 "]", separator,
		       slot->connection.client_port, received, (uint64_t)info.tcpi_bytes_received);
		separator = ", ";
	}
	puts("}}");
	(void)fflush(stdout);
}

/* The caller waits for each answer, so a read never has more than one line. */
static void obey(void)
{
	char line[64] = "";

	if (read(STDIN_FILENO, line, sizeof(line) - 1) <= 0)
		exit(0);
	size_t length = strcspn(line, " \n");
	long number = strtol(line + length, NULL, 10);
	line[length] = '\0';

	const struct command *command = commands;
	while (strcmp(command->word, line) != 0)
		if (++command == commands + ARRAY_SIZE(commands))
			errx(1, "unknown command %s", line);
	if (command->setting)
		*command->setting = number;
	if (command->action)
		command->action(number);
	report();
}

/* Only what the tick itself allows makes a connection ready: a lost edge must show as a hang. */
static void tick(void)
{
	int status;

	each_slot(slot)
	{
		const struct connection *connection = &slot->connection;

		slot->is_ready |= connection->has_threads || connection->is_deaf != deaf ||
				  (connection->allowance <= 0 && pace);
		refill(slot);
	}
	for (; children && waitpid(-1, &status, WNOHANG) > 0; children--)
		outcomes[WIFEXITED(status) && WEXITSTATUS(status) < OUTCOME_COUNT
				 ? WEXITSTATUS(status)
				 : OUTCOME_CORRUPT]++;
	open_connections(kept_open - open_count);
}

static bool serve(struct slot *slot)
{
	struct connection *connection = &slot->connection;

	slot->is_ready = !connection->has_threads;
	for (int i = 0; i < CALLS_IN_A_TURN && slot->is_ready; i++) {
		bool has_received = connection_receive(connection);

		slot->is_ready = connection_send(connection) || has_received;
	}
	enum outcome outcome = connection_outcome(connection);
	if (outcome != OUTCOME_OPEN) {
		outcomes[outcome]++;
		release(slot);
	}
	return slot->is_ready;
}

static void take_events(int timeout)
{
	struct epoll_event events[64];
	int count = epoll_wait(epoll_fd, events, ARRAY_SIZE(events), timeout);

	if (count < 0 && errno != EINTR)
		err(1, "epoll_wait");
	for (int i = 0, fd; i < count; i++) {
		if (events[i].data.u32 == EVENT_INPUT)
			obey();
		else if (events[i].data.u32 != EVENT_LISTENER)
			slots[events[i].data.u32].is_ready = true;
		else if ((fd = accept(listener, NULL, NULL)) >= 0)
			adopt(fd);
	}
}

static void start_listening(void)
{
	listener = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, SOMAXCONN))
		err(1, "listen");
	watch(listener, EPOLLIN, EVENT_LISTENER);
}

int main(int count, char **words)
{
	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
	uint64_t next_tick = 0;

	if (count != 4 || getaddrinfo(words[2], words[3], &hints, &address))
		errx(2, "usage: streams listen|connect ADDRESS PORT");
	dice.seed = (uint64_t)getpid();
	epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	watch(STDIN_FILENO, EPOLLIN, EVENT_INPUT);
	if (strcmp(words[1], "listen") == 0)
		start_listening();
	for (;;) {
		bool is_busy = false;

		if (!clock_until(next_tick)) {
			tick();
			next_tick = clock_after(TICK_MILLISECONDS * MILLISECOND);
		}
		each_slot(slot) is_busy |= slot->is_ready && serve(slot);
		take_events(is_busy ? 0 : TICK_MILLISECONDS);
	}
}
