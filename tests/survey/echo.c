/*
 * An echo server and its client. Both end by themselves after ten minutes.
 *
 *   echo serve PORT [forks] [slow-on] [slow-off] [costly-on] [orphans] [name=NAME]
 *   echo ask HOST PORT CONNECTIONS REQUESTS GAP_MICROSECONDS
 *
 * The client sends a request on each connection, checks the answers, and pauses. It connects anew
 * after REQUESTS of them, unless that is 0.
 */
#include <arpa/inet.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define LIFE_SECONDS 600
#define MOST_CONNECTIONS 64
#define REQUEST_BYTES 100
#define DELAY_MICROSECONDS 20000
#define COST_NANOSECONDS 200000

static char **words;

static void require(bool holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(EXIT_FAILURE);
	}
}

static const char *option(const char *name)
{
	for (char **word = words + 3; *word; word++)
		if (strncmp(*word, name, strlen(name)) == 0)
			return *word + strlen(name);
	return NULL;
}

static int number(int index)
{
	return (int)strtol(words[index], NULL, 10);
}

static bool is_off(void)
{
	struct rlimit limit;

	return !getrlimit(RLIMIT_LOCKS, &limit) && limit.rlim_cur != RLIM_INFINITY &&
	       limit.rlim_cur & 1;
}

static long long cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool answer(int fd)
{
	char bytes[REQUEST_BYTES];
	ssize_t size = read(fd, bytes, sizeof(bytes));

	if (option("costly-on") && !is_off())
		for (long long end = cpu_time() + COST_NANOSECONDS; cpu_time() < end;)
			;
	return size > 0 && write(fd, bytes, (size_t)size) == size;
}

/* A daemon's way: the process in between is gone before anybody can see it. */
static void leave_orphan(void)
{
	if (fork())
		return;
	setsid();
	if (fork())
		_exit(0);
	printf("orphan %d\n", getpid());
	fflush(stdout);
	sleep(LIFE_SECONDS);
	_exit(0);
}

static void serve(void)
{
	struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(number(2))};
	struct pollfd ends[1 + MOST_CONNECTIONS] = {{socket(AF_INET6, SOCK_STREAM, 0), POLLIN, 0}};
	bool owes_orphan = option("orphans");

	if (option("name="))
		prctl(PR_SET_NAME, option("name="));
	signal(SIGCHLD, SIG_IGN);
	setsockopt(ends[0].fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	require(!bind(ends[0].fd, (void *)&address, sizeof(address)), "bind");
	require(!listen(ends[0].fd, MOST_CONNECTIONS), "listen");
	for (nfds_t count = 1; poll(ends, count, -1) > 0;) {
		for (nfds_t i = count; --i;)
			if (ends[i].revents && !answer(ends[i].fd)) {
				close(ends[i].fd);
				ends[i] = ends[--count];
			}
		if (option(is_off() ? "slow-off" : "slow-on"))
			usleep(DELAY_MICROSECONDS);
		if (owes_orphan && is_off()) {
			leave_orphan();
			owes_orphan = false;
		}
		int fd = ends[0].revents && count <= MOST_CONNECTIONS
				 ? accept(ends[0].fd, NULL, NULL)
				 : -1;
		if (fd < 0)
			continue;
		if (!option("forks")) {
			ends[count++] = (struct pollfd){fd, POLLIN, 0};
		} else if (fork()) {
			close(fd);
		} else {
			while (answer(fd))
				;
			exit(EXIT_SUCCESS);
		}
	}
}

static void ask_all(const int *ends, int count, unsigned serial)
{
	char request[REQUEST_BYTES], reply[REQUEST_BYTES];

	memset(request, (char)serial, sizeof(request));
	for (int i = 0; i < count; i++)
		require(write(ends[i], request, sizeof(request)) == sizeof(request), "write");
	for (int i = 0; i < count; i++)
		require(recv(ends[i], reply, sizeof(reply), MSG_WAITALL) == sizeof(reply) &&
				memcmp(request, reply, sizeof(reply)) == 0,
			"the answer");
}

static void ask(void)
{
	int ends[MOST_CONNECTIONS], count = number(4);
	unsigned requests = (unsigned)number(5);
	struct sockaddr_in6 server = {.sin6_family = AF_INET6, .sin6_port = htons(number(3))};
	struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = server.sin6_port};
	bool is_v4 = inet_pton(AF_INET, words[2], &v4.sin_addr);

	require(count <= MOST_CONNECTIONS &&
			(is_v4 || inet_pton(AF_INET6, words[2], &server.sin6_addr)),
		"the arguments");
	for (bool is_first = true;; is_first = false) {
		for (int i = 0; i < count; i++) {
			ends[i] = socket(is_v4 ? AF_INET : AF_INET6, SOCK_STREAM, 0);
			require(!connect(ends[i], is_v4 ? (void *)&v4 : (void *)&server,
					 is_v4 ? sizeof(v4) : sizeof(server)),
				"connect");
		}
		for (unsigned serial = 0; !requests || serial < requests; serial++) {
			ask_all(ends, count, serial);
			if (is_first && !serial)
				fputs("asking\n", stderr);
			if (number(6))
				usleep((useconds_t)number(6));
		}
		for (int i = 0; i < count; i++)
			close(ends[i]);
	}
}

int main(int argc, char **argv)
{
	words = argv;
	alarm(LIFE_SECONDS);
	if (argc >= 3 && strcmp(argv[1], "serve") == 0)
		serve();
	else if (argc == 7)
		ask();
	return EXIT_FAILURE;
}
