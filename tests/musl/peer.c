/*
 * A program to be built for each libc.
 *
 *   peer serve LISTENER      accepts on that descriptor, and echoes
 *   peer talk PORT           connects. For each line of input it checks the echo of a MiB, and
 *                            prints how many bytes the kernel has carried meanwhile
 *   peer exec COMMAND...     becomes that command
 *   peer spawn COMMAND...    runs it as a child
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/tcp.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK 4096
#define BLOCKS 256

static char sent[BLOCK], got[BLOCK];

static int serve(int listener)
{
	int fd = accept(listener, NULL, NULL);
	ssize_t size;

	while ((size = recv(fd, got, BLOCK, MSG_WAITALL)) == BLOCK)
		if (write(fd, got, BLOCK) != BLOCK)
			err(EXIT_FAILURE, "write");
	return size != 0;
}

static unsigned long long carried_by_kernel(int fd)
{
	struct tcp_info info = {0};

	if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}))
		err(EXIT_FAILURE, "TCP_INFO");
	return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_bytes_received;
}

static int talk(int port)
{
	struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
	int fd = socket(AF_INET, SOCK_STREAM, 0), count = 0;

	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		err(EXIT_FAILURE, "connect");
	while (getchar() == '\n') {
		unsigned long long before = carried_by_kernel(fd);

		for (int i = 0; i < BLOCKS; i++) {
			memset(sent, ++count % 251, BLOCK);
			if (write(fd, sent, BLOCK) != BLOCK ||
			    recv(fd, got, BLOCK, MSG_WAITALL) != BLOCK ||
			    memcmp(sent, got, BLOCK) != 0)
				errx(EXIT_FAILURE, "wrong echo of block %d", count);
		}
		printf("%llu\n", carried_by_kernel(fd) - before);
		fflush(stdout);
	}
	return EXIT_SUCCESS;
}

static int spawn(char **command)
{
	int status = -1;
	pid_t child;

	return posix_spawn(&child, command[0], NULL, NULL, command, environ) ||
	       waitpid(child, &status, 0) != child || status;
}

int main(int count, char **words)
{
	if (count < 3)
		return EXIT_FAILURE;
	if (strcmp(words[1], "exec") == 0)
		return execv(words[2], words + 2);
	if (strcmp(words[1], "spawn") == 0)
		return spawn(words + 2);
	return (strcmp(words[1], "serve") == 0 ? serve : talk)((int)strtol(words[2], NULL, 10));
}
