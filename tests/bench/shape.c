/*
 * Traffic of a chosen shape between blocking clients and an epoll server in a second process. It
 * prints the round trips, and the CPU of both processes from their start.
 *
 * Usage: shape [SETTING=NUMBER...]    The settings are the members of `shape` below.
 */
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"
#include "timings.h"

#define REQUEST_SIZE 64
#define MOST_THREADS 256

static struct {
	int requests;	 /* by each client; or */
	int seconds;	 /* how long each goes on */
	int clients;	 /* threads */
	int pool;	 /* connections that a client uses in turn */
	int lifetime;	 /* requests on a connection before it is replaced; 0 for no limit */
	int reply;	 /* bytes */
	int pause;	 /* microseconds after each reply */
	int workers;	 /* the server's threads, on one epoll set */
	int spawn_every; /* milliseconds between children of the server, which inherit its sockets
			  */
	int local;	 /* 1 for Unix sockets */
} shape = {.clients = 1, .pool = 1, .reply = REQUEST_SIZE, .workers = 1};

static void read_setting(const char *text)
{
#define SETTING(name)                                                                              \
	{                                                                                          \
#name "=", &shape.name                                                             \
	}
	const struct {
		const char *prefix;
		int *value;
	} settings[] = {SETTING(requests),    SETTING(seconds), SETTING(clients), SETTING(pool),
			SETTING(lifetime),    SETTING(reply),	SETTING(pause),	  SETTING(workers),
			SETTING(spawn_every), SETTING(local)};

	for (size_t i = 0; i < sizeof(settings) / sizeof(settings[0]); i++) {
		size_t length = strlen(settings[i].prefix);

		if (strncmp(text, settings[i].prefix, length) == 0) {
			*settings[i].value = number_from(text + length);
			return;
		}
	}
	errx(EXIT_FAILURE, "no such setting: %s", text);
}

static union {
	struct sockaddr any;
	struct sockaddr_in internet;
	struct sockaddr_un local;
} service;
static socklen_t service_length;
static int listener, set;

static void *zeroed(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory)
		err(EXIT_FAILURE, "calloc");
	return memory;
}

static void start_thread(pthread_t *thread, void *(*body)(void *), void *argument)
{
	if (pthread_create(thread, NULL, body, argument))
		errx(EXIT_FAILURE, "cannot start a thread");
}

/* Several workers take a socket for one request at a time. */
static void enrol(int fd, int operation)
{
	struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

	if (shape.workers > 1)
		event.events |= EPOLLONESHOT;
	if (shape.workers > 1 || operation == EPOLL_CTL_ADD)
		CHECKED(epoll_ctl(set, operation, fd, &event));
}

static bool answer(int fd, const char *reply)
{
	char request[REQUEST_SIZE];

	return recv(fd, request, sizeof(request), MSG_WAITALL) == sizeof(request) &&
	       CHECKED(send(fd, reply, (size_t)shape.reply, 0)) == shape.reply;
}

static void *work(void *unused)
{
	char *reply = memset(zeroed(1, (size_t)shape.reply), 'r', (size_t)shape.reply);
	struct epoll_event event;

	while (CHECKED(epoll_wait(set, &event, 1, -1))) {
		if (event.data.fd == listener)
			enrol(sending_at_once((int)CHECKED(accept(listener, NULL, NULL))),
			      EPOLL_CTL_ADD);
		if (event.data.fd == listener || answer(event.data.fd, reply))
			enrol(event.data.fd, EPOLL_CTL_MOD);
		else
			close(event.data.fd);
	}
	free(reply);
	return unused;
}

static void *spawn_children(void *unused)
{
	char *arguments[] = {"true", NULL};
	pid_t child;

	do
		usleep((useconds_t)shape.spawn_every * 1000);
	while (!posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) &&
	       waitpid(child, NULL, 0) == child);
	errx(EXIT_FAILURE, "cannot spawn");
	return unused;
}

static void serve(void)
{
	pthread_t thread;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	set = (int)CHECKED(epoll_create1(EPOLL_CLOEXEC));
	enrol(listener, EPOLL_CTL_ADD);
	if (shape.spawn_every)
		start_thread(&thread, spawn_children, NULL);
	for (int i = 1; i < shape.workers; i++)
		start_thread(&thread, work, NULL);
	work(NULL);
}

/* The kernel chooses the port, or the abstract name. */
static void open_listener(void)
{
	service.any.sa_family = shape.local ? AF_UNIX : AF_INET;
	service.internet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	listener = (int)CHECKED(socket(service.any.sa_family, SOCK_STREAM, 0));
	CHECKED(bind(listener, &service.any,
		     shape.local ? sizeof(sa_family_t) : sizeof(service.internet)));
	CHECKED(listen(listener, SOMAXCONN));
	service_length = sizeof(service);
	CHECKED(getsockname(listener, &service.any, &service_length));
}

struct connection {
	int fd, uses;
};

static void exchange(struct connection *connection, char *reply)
{
	static const char request[REQUEST_SIZE];

	if (!connection->uses++) {
		connection->fd = sending_at_once(
			(int)CHECKED(socket(service.any.sa_family, SOCK_STREAM, 0)));
		CHECKED(connect(connection->fd, &service.any, service_length));
	}
	reply[shape.reply - 1] = 0;
	CHECKED(send(connection->fd, request, sizeof(request), 0));
	CHECKED(recv(connection->fd, reply, (size_t)shape.reply, MSG_WAITALL));
	if (reply[shape.reply - 1] != 'r')
		errx(EXIT_FAILURE, "a reply was cut short");
	if (connection->uses == shape.lifetime) {
		close(connection->fd);
		connection->uses = 0;
	}
}

static void *run_client(void *argument)
{
	struct connection *pool = zeroed((size_t)shape.pool, sizeof(*pool));
	char *reply = zeroed(1, (size_t)shape.reply);
	struct timings *timings = argument;
	double now = seconds_now(), end = now + shape.seconds;

	while (timings->count < shape.requests || now < end) {
		double start = seconds_now();

		exchange(&pool[timings->count % shape.pool], reply);
		now = seconds_now();
		timings_add(timings, now - start);
		if (shape.pause)
			usleep((useconds_t)shape.pause);
	}
	free(reply);
	free(pool);
	return NULL;
}

int main(int argc, char **argv)
{
	static struct timings all, each[MOST_THREADS];
	pthread_t clients[MOST_THREADS];

	for (int i = 1; i < argc; i++)
		read_setting(argv[i]);
	if (shape.clients > MOST_THREADS || shape.pool < 1 || shape.reply < 1)
		errx(EXIT_FAILURE, "a setting is out of range");
	open_listener();
	pid_t server = (pid_t)CHECKED(fork());
	if (!server)
		serve();
	close(listener);

	double start = seconds_now();
	for (int i = 0; i < shape.clients; i++)
		start_thread(&clients[i], run_client, &each[i]);
	for (int i = 0; i < shape.clients; i++) {
		pthread_join(clients[i], NULL);
		timings_merge(&all, &each[i]);
	}
	timings_print(&all, seconds_now() - start, cpu_seconds_of(0) + cpu_seconds_of(server));
	kill(server, SIGKILL);
	waitpid(server, NULL, 0);
	return EXIT_SUCCESS;
}
