/*
 * The carriers exchange messages, each a length and that many bytes, which the accepting end sends
 * back. Small ones keep the connection busy until the command asks for large ones.
 */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "command/probe.h"
#include "command/program.h"

#define COMMAND_FD 0
#define LISTENER_FD 3
#define SMALL_MESSAGE_BYTES 32
#define PAUSE_MILLISECONDS 10
/* Time for a second try, with smaller packets. */
#define LEAST_TIMEOUT (3 * SECOND)

bool send_whole(int fd, const void *bytes, size_t size)
{
	return send(fd, bytes, size, MSG_NOSIGNAL) == (ssize_t)size;
}

bool receive_whole(int fd, void *bytes, size_t size)
{
	return recv(fd, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

static bool has_input(int fd, int milliseconds)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) > 0;
}

static struct message {
	uint32_t length; /* big-endian */
	uint8_t bytes[LARGE_MESSAGE_BYTES];
} sent, received;

static bool exchange(int fd, uint32_t length)
{
	sent.length = htonl(length);
	for (size_t i = 0; i < length; i++)
		sent.bytes[i] = (uint8_t)random();
	return send_whole(fd, &sent, sizeof(length) + length) &&
	       receive_whole(fd, received.bytes, length) &&
	       memcmp(sent.bytes, received.bytes, length) == 0;
}

static bool call(const char *host, const char *port)
{
	int lookup_error, fd = probe_open(host, port, false, &lookup_error);
	bool works = fd >= 0;

	while (works && !has_input(COMMAND_FD, PAUSE_MILLISECONDS))
		works = exchange(fd, SMALL_MESSAGE_BYTES);
	for (int i = 0; works && i < LARGE_MESSAGE_COUNT; i++)
		works = exchange(fd, LARGE_MESSAGE_BYTES);
	return works;
}

static bool answer(void)
{
	int fd = accept(LISTENER_FD, NULL, NULL);

	for (int large = 0; large < LARGE_MESSAGE_COUNT;) {
		if (!receive_whole(fd, &received.length, sizeof(received.length)))
			return false;
		size_t length = ntohl(received.length);
		if (length > LARGE_MESSAGE_BYTES || !receive_whole(fd, received.bytes, length) ||
		    !send_whole(fd, received.bytes, length))
			return false;
		large += length == LARGE_MESSAGE_BYTES;
	}
	return true;
}

int carrier_run(const char *host, const char *port)
{
	bool works = host ? call(host, port) : answer();
	char order;

	/* It stays, so that the command can read its status table. */
	send_whole(COMMAND_FD, &works, sizeof(works));
	while (receive_whole(COMMAND_FD, &order, sizeof(order)))
		;
	return !works;
}

/* The service's rule, made to fit the carrier's own connection and to pair at once. */
static char *carriers_rule(const struct probe *probe)
{
	const struct route *route = probe->route;
	FREED char *key =
		route->key_kind == KEY_SECRET ? realpath(probe->rule->key_path, NULL) : NULL;
	uint64_t timeout = route->timeout == RULE_UNSET ? 0 : route->timeout;
	char *rule = NULL;
	size_t size;
	FILE *text = allocated(open_memstream(&rule, &size));

	fprintf(text, "auto any *:* via=verbs after=0 key=\"%s\" timeout=%lluns",
		route->key_kind == KEY_NONE ? "none"
		: key			    ? key
					    : probe->rule->key_path,
		(unsigned long long)(timeout < LEAST_TIMEOUT ? LEAST_TIMEOUT : timeout));
	if (route->names_peers)
		fputs(" peer=*", text);
	if (route->cleartext)
		fputs(" cleartext=yes", text);
	if (route->names_class)
		fprintf(text, " tos=%u", route->traffic_class);
	if (route->buffer != RULE_UNSET)
		fprintf(text, " buffer=%llu", (unsigned long long)route->buffer);
	fclose(text);
	return allocated(rule);
}

static int spawn_carrier(struct probe *probe, int line)
{
	char host[NI_MAXHOST], port[NI_MAXSERV];
	char *words[] = {"rspreload", "probe", ("--" CARRIER_OPTION), host, port, NULL};
	posix_spawn_file_actions_t files;
	union socket_address peer;
	socklen_t length = address_to_socket(&probe->peer, &peer);

	getnameinfo(&peer.any, length, host, sizeof(host), port, sizeof(port),
		    NI_NUMERICHOST | NI_NUMERICSERV);
	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, line, COMMAND_FD);
	if (probe->listens) {
		posix_spawn_file_actions_adddup2(&files, probe->listener, LISTENER_FD);
		words[3] = NULL;
	}
	int error = posix_spawn(&probe->carrier, "/proc/self/exe", &files, NULL, words, environ);
	posix_spawn_file_actions_destroy(&files);
	return error;
}

bool carrier_start(struct probe *probe)
{
	FREED char *preload = find_preload();
	int ends[2];

	if (!preload) {
		errno = ENOENT;
		return false;
	}
	FREED char *rule = carriers_rule(probe);
	setenv("LD_PRELOAD", preload, true);
	setenv(RULES_VARIABLE, rule, true);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return false;
	int error = spawn_carrier(probe, ends[1]);
	close(ends[1]);
	probe->carrier_line = ends[0];
	errno = error;
	return !error;
}

bool carrier_send_large(const struct probe *probe, int milliseconds)
{
	char works = false;

	return send_whole(probe->carrier_line, "", 1) &&
	       has_input(probe->carrier_line, milliseconds) &&
	       receive_whole(probe->carrier_line, &works, sizeof(works)) && works;
}

void carrier_stop(struct probe *probe)
{
	if (!probe->carrier)
		return;
	kill(probe->carrier, SIGKILL);
	waitpid(probe->carrier, NULL, 0);
	close(probe->carrier_line);
}
