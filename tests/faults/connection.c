#include "faults/connection.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#define LARGEST_CALL 65536
#define IDLE_MICROSECONDS 20000

void connection_start(struct connection *connection, int fd, bool is_client)
{
	/* The port is at the same offset in both families. */
	struct sockaddr_in6 client = {0};
	socklen_t length = sizeof(client);

	if (is_client)
		getsockname(fd, (struct sockaddr *)&client, &length);
	else
		getpeername(fd, (struct sockaddr *)&client, &length);
	uint64_t port = ntohs(client.sin6_port);
	*connection = (struct connection){
		.fd = fd,
		.is_client = is_client,
		.client_port = (uint16_t)port,
		.quota = PATTERN_ENDLESS,
		.out = pattern_start(2 * port + is_client),
		.in = pattern_start(2 * port + !is_client),
	};
	fcntl(fd, F_SETFL, O_NONBLOCK);
}

static bool fail(struct connection *connection, enum outcome outcome, const char *what)
{
	enum outcome open = OUTCOME_OPEN;

	if (atomic_compare_exchange_strong(&connection->failure, &open, outcome))
		warnx("port %u: %s (errno %d) with %" PRIu64 " bytes received",
		      connection->client_port, what, errno, atomic_load(&connection->received));
	return false;
}

bool connection_send(struct connection *connection)
{
	uint8_t bytes[LARGEST_CALL];
	struct pattern *out = &connection->out;

	if (connection->has_sent_all || connection->failure)
		return false;
	if (out->place.offset >= connection->quota || connection->saw_mark)
		pattern_finish(out);
	int64_t limit =
		out->end == PATTERN_ENDLESS ? atomic_load(&connection->allowance) : INT64_MAX;
	if (limit <= 0)
		return false;
	size_t size = pattern_fill(
		out, bytes, seeded_size(out->place, limit < LARGEST_CALL ? limit : LARGEST_CALL));
	ssize_t sent = send(connection->fd, bytes, size, MSG_NOSIGNAL);
	if (sent < 0)
		return errno != EAGAIN && fail(connection, OUTCOME_RESET, "send failed");
	out->place.offset += (size_t)sent;
	connection->allowance -= sent;
	if (pattern_is_whole(out) && connection->is_client && out->end % 2)
		shutdown(connection->fd, SHUT_WR);
	connection->has_sent_all = pattern_is_whole(out);
	return true;
}

bool connection_receive(struct connection *connection)
{
	uint8_t bytes[LARGEST_CALL];
	struct pattern *in = &connection->in;
	struct seeded other = {~in->place.seed, in->place.offset};

	if (connection->has_received_all || connection->failure || connection->is_deaf)
		return false;
	ssize_t size = recv(connection->fd, bytes, seeded_size(other, sizeof(bytes)), 0);
	if (size < 0)
		return errno != EAGAIN && fail(connection, OUTCOME_RESET, "recv failed");
	if (!size && !pattern_is_whole(in))
		return fail(connection, OUTCOME_CUT, "early end of file");
	bool is_right = pattern_check(in, bytes, (size_t)size);
	connection->received = in->place.offset;
	if (!is_right)
		return fail(connection, OUTCOME_CORRUPT, "a wrong byte");
	connection->saw_mark = pattern_is_whole(in);
	connection->has_received_all = pattern_is_whole(in) && (!size || !connection->is_client);
	return true;
}

static void *keep_sending(void *argument)
{
	struct connection *connection = argument;

	while (!connection->has_sent_all && !connection->failure)
		if (!connection_send(connection))
			usleep(IDLE_MICROSECONDS);
	return NULL;
}

static void *keep_receiving(void *argument)
{
	struct connection *connection = argument;

	while (!connection->has_received_all && !connection->failure)
		if (!connection_receive(connection))
			usleep(IDLE_MICROSECONDS);
	return NULL;
}

void connection_start_threads(struct connection *connection)
{
	fcntl(connection->fd, F_SETFL, 0);
	connection->has_threads = true;
	if (pthread_create(&connection->sender, NULL, keep_sending, connection) ||
	    pthread_create(&connection->receiver, NULL, keep_receiving, connection))
		errx(1, "cannot start a thread");
}

enum outcome connection_outcome(const struct connection *connection)
{
	if (connection->failure)
		return atomic_load(&connection->failure);
	return connection->has_sent_all && connection->has_received_all ? OUTCOME_WHOLE
									: OUTCOME_OPEN;
}

void connection_close(struct connection *connection)
{
	if (connection->has_threads) {
		if (connection->failure)
			shutdown(connection->fd, SHUT_RDWR);
		pthread_join(connection->sender, NULL);
		pthread_join(connection->receiver, NULL);
	}
	close(connection->fd);
	connection->fd = -1;
}
