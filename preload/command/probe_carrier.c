/*
 * The carriers exchange messages, each a length and that many bytes, which the accepting end sends
 * back. Small ones keep the connection busy until the command asks for large ones.
 */
#include <netdb.h>
#include <spawn.h>
#include <sys/wait.h>

#include "command/probe.h"
#include "command/program.h"

#define COMMAND_FD 0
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

static bool answer(int listener)
{
	int fd = accept(listener, NULL, NULL);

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

int carrier_run(const char *place, const char *port)
{
	bool works = port ? call(place, port) : answer((int)strtol(place, NULL, 10));
	char order;

	/* It stays, so that the command can read its status table. */
	send_whole(COMMAND_FD, &works, sizeof(works));
	while (receive_whole(COMMAND_FD, &order, sizeof(order)))
		;
	return !works;
}

/* The service's rule, made to fit the carrier's own connection and to pair at once. */
static const char *carriers_rule(void)
{
	const struct route *route = probe.route;
	const char *key =
		route->key_kind == KEY_NONE ? "none" : kept(realpath(probe.rule->key_path, NULL));
	uint64_t timeout = route->timeout == RULE_UNSET ? 0 : route->timeout;
	strings words = {0};

	APPEND(words, formatted("auto any *:* via=verbs after=0 key=\"%s\" timeout=%" PRIu64 "ns",
				key ?: probe.rule->key_path, MAX(timeout, LEAST_TIMEOUT)));
	APPEND(words, route->names_peers ? "peer=*" : "");
	APPEND(words, route->cleartext ? "cleartext=yes" : "");
	APPEND(words, route->names_class ? formatted("tos=%u", route->traffic_class) : "");
	APPEND(words,
	       route->buffer == RULE_UNSET ? "" : formatted("buffer=%" PRIu64, route->buffer));
	return joined(words, " ");
}

static int spawn_carrier(int line)
{
	char host[NI_MAXHOST], port[NI_MAXSERV];
	char *words[] = {"rspreload", "probe", ("--" CARRIER_OPTION), host, port, NULL};
	posix_spawn_file_actions_t files;
	union socket_address peer;
	socklen_t length = address_to_socket(&probe.peer, &peer);

	getnameinfo(&peer.any, length, host, sizeof(host), port, sizeof(port),
		    NI_NUMERICHOST | NI_NUMERICSERV);
	if (probe.listens) {
		snprintf(host, sizeof(host), "%d", probe.listener);
		words[4] = NULL;
	}
	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, line, COMMAND_FD);
	int error = posix_spawn(&probe.carrier, "/proc/self/exe", &files, NULL, words, environ);
	posix_spawn_file_actions_destroy(&files);
	close(line);
	return error;
}

bool carrier_start(void)
{
	const char *preload = find_preload();
	int ends[2];

	if (!preload || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return false;
	setenv("LD_PRELOAD", preload, true);
	setenv(RULES_VARIABLE, carriers_rule(), true);
	probe.carrier_line = ends[0];
	errno = spawn_carrier(ends[1]);
	return !errno;
}

bool carrier_send_large(int milliseconds)
{
	char works = false;

	return send_whole(probe.carrier_line, "", 1) &&
	       has_input(probe.carrier_line, milliseconds) &&
	       receive_whole(probe.carrier_line, &works, sizeof(works)) && works;
}

void carrier_stop(void)
{
	if (!probe.carrier)
		return;
	kill(probe.carrier, SIGKILL);
	waitpid(probe.carrier, NULL, 0);
}
