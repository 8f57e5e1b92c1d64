/*
 * For test_filters.py.
 *
 *   filtered install FILTER PROGRAM...   installs the filter in that file, and runs the program
 *   filtered talk HOST PORT SECONDS      talks to an echo server until it has left TCP, or for so
 * long
 *
 * Talking makes few kinds of system call, so that the filter can forbid all the rest.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define BLOCK 2048
#define ROUNDS 20

static void require(bool condition, const char *what)
{
	if (!condition)
		_exit(write(STDERR_FILENO, what, strlen(what)) < 0 ? 2 : 1);
}

static int install(const char *path, char **command)
{
	static struct sock_filter steps[BPF_MAXINSNS];
	ssize_t size = read(open(path, O_RDONLY | O_CLOEXEC), steps, sizeof(steps));
	struct sock_fprog filter = {(unsigned short)(size / (ssize_t)sizeof(*steps)), steps};

	require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
	require(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), "seccomp");
	execv(command[0], command);
	return EXIT_FAILURE;
}

static void exchange(int fd, int round)
{
	char out[BLOCK], in[BLOCK];

	memset(out, round, sizeof(out));
	require(write(fd, out, sizeof(out)) == sizeof(out), "write");
	for (ssize_t have = 0, more; have < BLOCK; have += more) {
		more = read(fd, in + have, (size_t)(BLOCK - have));
		require(more > 0, "read");
	}
	require(memcmp(in, out, sizeof(in)) == 0, "wrong bytes");
}

static unsigned long long received_by_tcp(int fd)
{
	struct tcp_info info;

	require(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}), "info");
	return info.tcpi_bytes_received;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void complain(int signal)
{
	require(false, signal == SIGSYS ? "SIGSYS" : "SIGCHLD");
}

static int talk(const char *host, const char *port, const char *seconds)
{
	struct sockaddr_in server = {.sin_family = AF_INET,
				     .sin_port = htons((uint16_t)strtol(port, NULL, 10)),
				     .sin_addr.s_addr = inet_addr(host)};
	bool watches = getenv("WATCH_FOR_TRACES"), on_lane = false;

	if (watches) {
		signal(SIGCHLD, complain);
		signal(SIGSYS, complain);
		setrlimit(RLIMIT_CORE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
	}
	/* We would serve these by other calls than libc does. */
	int set = epoll_create(1);
	require(!epoll_wait(set, &(struct epoll_event){0}, 1, 0), "epoll_wait");
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	require(!connect(fd, (struct sockaddr *)&server, sizeof(server)), "connect");
	for (double end = now() + strtod(seconds, NULL); !on_lane && now() < end;) {
		unsigned long long before = received_by_tcp(fd);

		for (int round = 0; round < ROUNDS; round++)
			exchange(fd, round);
		on_lane = received_by_tcp(fd) == before;
	}
	require(!close(fd), "close");
	require(!watches || waitpid(-1, NULL, __WALL | WNOHANG) < 0, "a stray child");
	return write(STDOUT_FILENO, on_lane ? "lane" : "tcp", on_lane ? 4 : 3) < 0;
}

int main(int argc, char **argv)
{
	if (argc > 3 && strcmp(argv[1], "install") == 0)
		return install(argv[2], argv + 3);
	return argc == 5 ? talk(argv[2], argv[3], argv[4]) : EXIT_FAILURE;
}
