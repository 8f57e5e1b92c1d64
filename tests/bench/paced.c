/*
 * Sends one request over and over to a server on loopback whose replies all have one length. The
 * requests come at random times, as from many users, and each takes a connection that is free.
 * After a warm-up it prints the round trips, and the CPU of itself and the server.
 *
 * Usage: paced PORT SERVER_PID RATE SECONDS REQUEST    A rate of 0 keeps every connection busy.
 */
#include <stdbool.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common.h"
#include "timings.h"

#define CONNECTIONS 10
#define WARM_UP_SECONDS 0.2

static struct connection {
	int fd;
	long awaited; /* bytes; 0 while it is free */
	double sent_at;
} connections[CONNECTIONS];

static const char *request;
static char reply[64 * 1024];
static long reply_length;
static int set;

static void send_request(struct connection *connection)
{
	connection->awaited = reply_length;
	connection->sent_at = seconds_now();
	CHECKED(send(connection->fd, request, strlen(request), 0));
}

static void open_connections(int port)
{
	const struct sockaddr_in address = {.sin_family = AF_INET,
					    .sin_port = htons((uint16_t)port),
					    .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};

	set = (int)CHECKED(epoll_create1(0));
	for (struct connection *each = connections; each < connections + CONNECTIONS; each++) {
		each->fd = sending_at_once((int)CHECKED(socket(AF_INET, SOCK_STREAM, 0)));
		CHECKED(connect(each->fd, (const struct sockaddr *)&address, sizeof(address)));
		CHECKED(epoll_ctl(set, EPOLL_CTL_ADD, each->fd,
				  &(struct epoll_event){EPOLLIN, {each}}));
	}
}

static void learn_reply_length(void)
{
	send_request(connections);
	CHECKED(recv(connections->fd, reply, 1, MSG_PEEK));
	usleep(20 * 1000);
	reply_length = CHECKED(recv(connections->fd, reply, sizeof(reply), 0));
}

/* They are used in turn. */
static struct connection *free_connection(void)
{
	static int last;

	for (int tried = 0; tried < CONNECTIONS; tried++)
		if (!connections[last = (last + 1) % CONNECTIONS].awaited)
			return &connections[last];
	return NULL;
}

static void take_replies(double patience, struct timings *timings)
{
	const struct timespec timeout = {(time_t)patience, (long)(fmod(patience, 1) * 1e9)};
	struct epoll_event events[CONNECTIONS];
	long count = CHECKED(epoll_pwait2(set, events, CONNECTIONS, &timeout, NULL));

	for (long i = 0; i < count; i++) {
		struct connection *connection = events[i].data.ptr;
		long size = CHECKED(recv(connection->fd, reply, sizeof(reply), 0));

		if (!size || size > connection->awaited)
			errx(EXIT_FAILURE, "the server's replies have changed");
		if (!(connection->awaited -= size))
			timings_add(timings, seconds_now() - connection->sent_at);
	}
}

static void run(double rate, double seconds, struct timings *timings)
{
	double now = seconds_now(), due = now, end = now + seconds;

	while (now < end) {
		struct connection *connection = NULL;

		while (due <= now && (connection = free_connection())) {
			send_request(connection);
			due -= rate ? log(1 - drand48()) / rate : 0;
		}
		take_replies(fmax((due > now ? due : end) - seconds_now(), 0), timings);
		now = seconds_now();
	}
}

int main(int argc, char **argv)
{
	static struct timings warm_up, timings;

	if (argc != 6)
		errx(EXIT_FAILURE, "usage: paced PORT SERVER_PID RATE SECONDS REQUEST");
	pid_t server = number_from(argv[2]);
	double rate = strtod(argv[3], NULL), seconds = strtod(argv[4], NULL);

	request = argv[5];
	/* Or the kernel would gather the timers, and with them the requests, into bursts. */
	prctl(PR_SET_TIMERSLACK, 1);
	open_connections(number_from(argv[1]));
	learn_reply_length();
	run(rate, WARM_UP_SECONDS, &warm_up);
	double before = cpu_seconds_of(0) + cpu_seconds_of(server);
	run(rate, seconds, &timings);
	timings_print(&timings, seconds, cpu_seconds_of(0) + cpu_seconds_of(server) - before);
	return EXIT_SUCCESS;
}
