/*
 * A plain sockets program, simple enough for upstream's preload.
 *
 *	echo serve STYLE ADDRESS PORT CLIENTS	returns what each client sends
 *	echo call STYLE ADDRESS PORT BYTES	checks that its bytes come back
 *
 * STYLE is blocking, poll, epoll (edge-triggered), prefork, forking, setuid, datagram, counting,
 * faulting or misaddressing. For each connection it prints whether the kernel's socket was
 * connected, "tcp", or not, "rsocket".
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK_BYTES 1500
#define NOBODY 65534
#define SOL_RDMA 0x10000

#define must(call) checked(call, #call)

static const char *style;
static struct addrinfo *service;
static int epoll_fd = -1;

static long checked(long result, const char *what)
{
	if (result < 0)
		err(EXIT_FAILURE, "%s", what);
	return result;
}

static bool is(const char *name)
{
	return strcmp(style, name) == 0;
}

static int prepare(int fd)
{
	if (is("poll") || is("epoll"))
		must(fcntl(fd, F_SETFL, O_NONBLOCK));
	if (!is("epoll"))
		return fd;
	if (epoll_fd < 0)
		epoll_fd = (int)must(epoll_create1(0));
	must(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd,
		       &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}));
	return fd;
}

/* True if the call that gave `result` should be made again, after this wait. */
static bool waited(long result, int fd, short events)
{
	struct epoll_event event;

	if (result >= 0 || (errno != EAGAIN && errno != EINPROGRESS && errno != EALREADY))
		return false;
	if (is("epoll"))
		must(epoll_wait(epoll_fd, &event, 1, -1));
	else
		must(poll(&(struct pollfd){.fd = fd, .events = events}, 1, -1));
	return true;
}

#define patiently(call, fd, events)                                                                \
	({                                                                                         \
		long result_;                                                                      \
		while (waited(result_ = (call), fd, events))                                       \
			;                                                                          \
		checked(result_, #call);                                                           \
	})

static void send_all(int fd, const char *bytes, long size)
{
	for (long done = 0; done < size;)
		done += patiently(write(fd, bytes + done, size - done), fd, POLLOUT);
}

static bool is_in_tcp_table(const char *path, unsigned long inode)
{
	FILE *table = fopen(path, "r");
	char line[512], word[32];
	bool found = false;

	(void)snprintf(word, sizeof(word), " %lu ", inode);
	while (table && !found && fgets(line, sizeof(line), table))
		found = strstr(line, word);
	if (table)
		(void)fclose(table);
	return found;
}

static void describe(int fd)
{
	struct sockaddr_in6 own = {0}, peer = {0};
	socklen_t length = sizeof(own);
	struct stat file;
	int sizes[3] = {0};

	must(fstat(fd, &file));
	must(getsockname(fd, (struct sockaddr *)&own, &length));
	must(getpeername(fd, (struct sockaddr *)&peer, &length));
	for (int i = 0; i < 3; i++)
		getsockopt(fd, SOL_RDMA, i, &sizes[i], &(socklen_t){sizeof(int)});
	bool tcp = S_ISSOCK(file.st_mode) && (is_in_tcp_table("/proc/net/tcp", file.st_ino) ||
					      is_in_tcp_table("/proc/net/tcp6", file.st_ino));
	printf("%s own=%u peer=%u sizes=%d,%d,%d\n", tcp ? "tcp" : "rsocket", ntohs(own.sin6_port),
	       ntohs(peer.sin6_port), sizes[0], sizes[1], sizes[2]);
}

static void await_count(int fd, unsigned long request, int wanted)
{
	int count = -1;

	for (int tries = 0; must(ioctl(fd, request, &count)), count != wanted; tries++) {
		if (tries == 20000)
			errx(EXIT_FAILURE, "%d bytes are queued, not %d", count, wanted);
		usleep(1000);
	}
}

/* The server reads nothing, and closes only when its client has seen an empty queue. */
static void count_queues(int fd, bool is_server)
{
	if (is_server) {
		await_count(fd, FIONREAD, 5);
		must(poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, -1));
	} else {
		send_all(fd, "bytes", 5);
		await_count(fd, SIOCOUTQ, 0);
	}
	exit(EXIT_SUCCESS);
}

static void serve_datagrams(int fd)
{
	char bytes[BLOCK_BYTES];

	for (;;) {
		struct sockaddr_storage from;
		socklen_t length = sizeof(from);
		long size = must(
			recvfrom(fd, bytes, sizeof(bytes), 0, (struct sockaddr *)&from, &length));

		must(sendto(fd, bytes, size, 0, (struct sockaddr *)&from, length));
	}
}

static void expect_fault(int result, const char *what)
{
	if (result != -1 || errno != EFAULT)
		errx(EXIT_FAILURE, "%s did not fault", what);
}

/* Each fault costs a client. */
static void accept_with_bad_addresses(int listener)
{
	void *barred = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct sockaddr name;

	expect_fault(accept(listener, barred, &(socklen_t){sizeof(name)}), "accept to nowhere");
	/* A sanitizer's accept() would read the length itself. */
	expect_fault((int)syscall(SYS_accept4, listener, &name, barred, 0), "accept of no length");
}

static void serve(int listener, long clients)
{
	char bytes[BLOCK_BYTES];
	int status;

	must(bind(listener, service->ai_addr, service->ai_addrlen));
	if (!is("datagram"))
		must(listen(listener, 8));
	if (is("prefork") && must(fork())) {
		must(wait(&status));
		exit(status != 0);
	}
	if (is("setuid"))
		must(setuid(NOBODY));
	if (is("prefork") || is("setuid"))
		must(poll(&(struct pollfd){.fd = listener}, 1, 0));
	puts("listening");
	if (is("datagram"))
		serve_datagrams(listener);
	if (is("misaddressing"))
		accept_with_bad_addresses(listener);
	while (clients--) {
		int fd = prepare((int)patiently(accept(listener, NULL, NULL), listener, POLLIN));

		if (is("forking") && must(fork())) {
			must(close(fd));
			continue;
		}
		describe(fd);
		if (is("counting"))
			count_queues(fd, true);
		for (long size; (size = patiently(read(fd, bytes, sizeof(bytes)), fd, POLLIN));)
			send_all(fd, bytes, size);
		must(close(fd));
		if (is("forking"))
			exit(EXIT_SUCCESS);
	}
	while (wait(&status) > 0)
		if (status)
			errx(EXIT_FAILURE, "a child failed");
}

static void connect_to_service(int fd)
{
	long result = connect(fd, service->ai_addr, service->ai_addrlen);
	int error = 0;

	if (result == 0)
		return;
	if (errno != EINPROGRESS)
		err(EXIT_FAILURE, "connect");
	do
		waited((errno = EINPROGRESS, -1), fd, POLLOUT);
	while (is("epoll") && !must(poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0)));
	must(getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)}));
	errno = error;
	if (error)
		err(EXIT_FAILURE, "connect");
}

/* The server is one of datagrams. UDP loses a datagram that it could not deliver. */
static void meet_faults(int fd)
{
	char *barred = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), got = 0;

	if (write(fd, barred, 1) != -1 || errno != EFAULT)
		errx(EXIT_FAILURE, "a write did not fault");
	send_all(fd, "a", 1);
	if (read(fd, barred, 1) != -1 || errno != EFAULT)
		errx(EXIT_FAILURE, "a read did not fault");
	send_all(fd, "b", 1);
	exit(must(read(fd, &got, 1)) != 1 || got != 'b');
}

static void connect_and_be_dropped(void)
{
	int fd = (int)must(socket(service->ai_family, SOCK_STREAM, 0));
	char byte;

	connect_to_service(fd);
	if (must(read(fd, &byte, 1)))
		errx(EXIT_FAILURE, "a dropped client got a byte");
	must(close(fd));
}

static void connect_amid_bad_addresses(int fd)
{
	void *barred = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	socklen_t length = sizeof(int);

	connect_and_be_dropped();
	connect_and_be_dropped();
	expect_fault(connect(fd, barred, service->ai_addrlen), "connect");
	connect_to_service(fd);
	expect_fault(getsockname(fd, barred, &length), "getsockname");
	expect_fault(getsockopt(fd, SOL_SOCKET, SO_ERROR, &length, barred), "getsockopt");
	expect_fault(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, barred, sizeof(int)), "setsockopt");
}

static void call(int fd, long total)
{
	char sent[BLOCK_BYTES], got[BLOCK_BYTES];
	unsigned seed = 1;

	if (is("misaddressing"))
		connect_amid_bad_addresses(fd);
	else
		connect_to_service(fd);
	describe(fd);
	if (is("counting"))
		count_queues(fd, false);
	if (is("faulting"))
		meet_faults(fd);
	for (long size; total > 0; total -= size) {
		size = 1 + rand_r(&seed) % BLOCK_BYTES;
		for (long i = 0; i < size; i++)
			sent[i] = (char)rand_r(&seed);
		send_all(fd, sent, size);
		for (long done = 0, part; done < size; done += part)
			if (!(part = patiently(read(fd, got + done, size - done), fd, POLLIN)))
				errx(EXIT_FAILURE, "the stream was cut");
		if (memcmp(sent, got, size) != 0)
			errx(EXIT_FAILURE, "other bytes came back");
	}
	if (is("datagram"))
		return;
	must(shutdown(fd, SHUT_WR));
	if (patiently(read(fd, got, 1), fd, POLLIN))
		errx(EXIT_FAILURE, "more came back than was sent");
}

int main(int count, char **words)
{
	if (count != 6)
		errx(EXIT_FAILURE, "usage: echo serve|call STYLE ADDRESS PORT COUNT");
	style = words[2];

	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST,
				 .ai_socktype = is("datagram") || is("faulting") ? SOCK_DGRAM
										 : SOCK_STREAM};
	if (getaddrinfo(words[3], words[4], &hints, &service))
		errx(EXIT_FAILURE, "bad address");
	(void)setvbuf(stdout, NULL, _IOLBF, 0);

	int fd = prepare((int)must(socket(service->ai_family, service->ai_socktype, 0)));
	(strcmp(words[1], "serve") == 0 ? serve : call)(fd, strtol(words[5], NULL, 10));
	must(close(fd));
	freeaddrinfo(service);
	return EXIT_SUCCESS;
}
