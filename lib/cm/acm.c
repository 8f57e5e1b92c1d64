/* Each question has a connection of its own, so nothing lasts, is shared or outlives a restart. */
#include "cm/acm.h"

#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/un.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/text.h"

const char *acm_run_directory = "/run";

static int start_connecting(const void *address, socklen_t size)
{
	int fd = sys_socket(((const struct sockaddr *)address)->sa_family,
			    SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (fd < 0)
		return fd;
	int error = (int)sys_call(SYS_connect, fd, address, size);
	if (!error || error == -EINPROGRESS)
		return fd;
	sys_close(fd);
	return error;
}

static int connect_to_daemon(void)
{
	struct sockaddr_in loopback = {AF_INET, .sin_addr = {htobe32(INADDR_LOOPBACK)}};
	struct sockaddr_un local = {.sun_family = AF_UNIX};
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/ibacm.port", acm_run_directory);
	long port = text_file_number(path, 0);
	loopback.sin_port = htobe16((uint16_t)port);
	if (port > 0 && port <= UINT16_MAX)
		return start_connecting(&loopback, sizeof(loopback));
	snprintf(local.sun_path, sizeof(local.sun_path), "%s/ibacm.sock", acm_run_directory);
	return start_connecting(&local, sizeof(local));
}

static bool await(int fd, short events, uint64_t deadline)
{
	struct pollfd entry = {.fd = fd, .events = events};
	long ready;

	do {
		struct timespec left = clock_to_timespec(clock_until(deadline));

		ready = sys_call(SYS_ppoll, &entry, 1, &left);
	} while (ready == -EINTR);
	return ready > 0;
}

/* How many bytes came: a whole message, unless the daemon failed. */
static size_t receive_reply(int fd, struct acm_msg *reply, uint64_t deadline)
{
	size_t have = 0;

	while ((have < sizeof(reply->hdr) || have < reply->hdr.length) &&
	       await(fd, POLLIN, deadline)) {
		ssize_t got = sys_recv(fd, (char *)reply + have, sizeof(*reply) - have, 0);

		if (got <= 0)
			break;
		have += (size_t)got;
	}
	return have;
}

bool acm_resolve(const struct acm_question *question, int timeout_ms, struct acm_answer *answer)
{
	uint64_t deadline = clock_after(clock_from_milliseconds(timeout_ms > 0 ? timeout_ms : 0));
	struct acm_msg message;
	size_t size = acm_encode(question, &message);
	int fd = size ? connect_to_daemon() : -EINVAL;

	if (fd < 0)
		return false;
	bool asked =
		await(fd, POLLOUT, deadline) && sys_send(fd, &message, size, 0) == (ssize_t)size;
	size = asked ? receive_reply(fd, &message, deadline) : 0;
	sys_close(fd);
	return acm_decode(&message, size, answer);
}
