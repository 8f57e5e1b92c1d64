/*
 * An ordinary program, to be built in many ways. It prints what must not change with the preload.
 * With an argument it first moves that many MiB to itself over TCP, and exits with 3 if it has the
 * main library.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK 4096
#define HAS_MAIN_LIBRARY 3

#ifdef OWN_ASAN_OPTIONS
const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
	return "detect_leaks=0";
}
#endif

static void expect(int holds)
{
	if (!holds)
		abort();
}

static void exchange(long blocks)
{
	struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
	socklen_t size = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	char sent[BLOCK], got[BLOCK];

	expect(!bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 1) &&
	       !getsockname(listener, (struct sockaddr *)&address, &size));
	if (!fork()) {
		int served = accept(listener, NULL, NULL);

		while (recv(served, got, BLOCK, MSG_WAITALL) == BLOCK)
			expect(write(served, got, BLOCK) == BLOCK);
		_exit(0);
	}
	int client = socket(AF_INET, SOCK_STREAM, 0);
	expect(!connect(client, (struct sockaddr *)&address, size));
	for (long i = 0; i < blocks; i++) {
		memset(sent, (int)i, BLOCK);
		expect(write(client, sent, BLOCK) == BLOCK &&
		       poll(&(struct pollfd){client, POLLIN, 0}, 1, -1) == 1 &&
		       recv(client, got, BLOCK, MSG_WAITALL) == BLOCK && !memcmp(sent, got, BLOCK));
	}
	close(client);
	wait(NULL);
}

static int has_main_library(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[BLOCK];
	int has = 0;

	while (fgets(line, sizeof(line), maps))
		has |= strstr(line, "librspreload-main.so") != NULL;
	fclose(maps);
	return has;
}

static void greet(int number)
{
	expect(write(STDOUT_FILENO, "signal\n", strlen("signal\n")) > 0 && number == SIGUSR1);
}

int main(int argc, char **argv)
{
	/* A first call must keep every register that holds an argument. */
	dprintf(STDOUT_FILENO, "errno %d: %d %d %d %d %.1f %.1f\n", errno, 1, 2, 3, 4, 0.5, 1.5);
	signal(SIGUSR1, greet);
	raise(SIGUSR1);
	int result = close(-1);
	dprintf(STDOUT_FILENO, "close %d %d, first descriptor %d\n", result, errno, dup(0));
	if (argc < 2)
		return 0;
	exchange(strtol(argv[1], NULL, 10) * (1 << 20) / BLOCK);
	return has_main_library() ? HAS_MAIN_LIBRARY : 0;
}
