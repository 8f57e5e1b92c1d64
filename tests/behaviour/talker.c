/*
 * One end of a conversation in seeded bytes, with or without the preload.
 *
 *   talker LISTENER                accepts on that descriptor, and answers until the end of file
 *   talker HOST PORT lane|tcp      connects, and talks until the kernel's counters prove the path
 */
#include <err.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "support/seeded.h"

#define TURN_LIMIT ((size_t)200 * 1000)
#define PROOF_BYTES ((uint64_t)250 * 1000)
#define PATIENCE_SECONDS 20

static struct seeded questions = {.seed = 11}, answers = {.seed = 12};

static void check(const char *fault)
{
	if (fault)
		errx(EXIT_FAILURE, "at %ju and %ju: %s", (uintmax_t)questions.offset,
		     (uintmax_t)answers.offset, fault);
}

/* A turn is several writes. */
static size_t turn_size(struct seeded stream)
{
	return seeded_size((struct seeded){stream.seed + 2, stream.offset}, TURN_LIMIT);
}

static int without_delay(int fd)
{
	if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0)
		err(EXIT_FAILURE, "no connection");
	return fd;
}

static int answer(int fd)
{
	ssize_t size;

	while ((size = recv(fd, &(char){0}, 1, MSG_PEEK)) > 0) {
		check(seeded_read(fd, &questions, turn_size(questions)));
		check(seeded_write(fd, &answers, turn_size(answers)));
	}
	return size != 0;
}

static uint64_t carried_by_kernel(int fd)
{
	struct tcp_info info = {0};

	getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)});
	return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_bytes_received;
}

static int ask(int fd, bool expects_lane)
{
	uint64_t carried = 0, moved = 0, moved_when_last_on_tcp = 0;
	time_t started = time(NULL);

	while (moved - (expects_lane ? moved_when_last_on_tcp : 0) < PROOF_BYTES) {
		check(seeded_write(fd, &questions, turn_size(questions)));
		check(seeded_read(fd, &answers, turn_size(answers)));
		moved = questions.offset + answers.offset;
		if (carried_by_kernel(fd) != carried)
			moved_when_last_on_tcp = moved;
		carried = carried_by_kernel(fd);
		if (!expects_lane && carried != moved)
			check("the kernel did not carry just the program's bytes");
		if (time(NULL) - started > PATIENCE_SECONDS)
			check("it is still on TCP");
	}
	return shutdown(fd, SHUT_WR) != 0 || read(fd, &(char){0}, 1) != 0;
}

static int connect_to(const char *host, const char *port)
{
	struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST}, *found;

	if (getaddrinfo(host, port, &wanted, &found) != 0)
		errx(EXIT_FAILURE, "bad address");
	int fd = socket(found->ai_family, SOCK_STREAM, 0);
	if (connect(fd, found->ai_addr, found->ai_addrlen) != 0)
		err(EXIT_FAILURE, "connect");
	freeaddrinfo(found);
	return fd;
}

int main(int count, char **arguments)
{
	if (count == 2)
		return answer(
			without_delay(accept((int)strtol(arguments[1], NULL, 10), NULL, NULL)));
	return count != 4 || ask(without_delay(connect_to(arguments[1], arguments[2])),
				 strcmp(arguments[3], "lane") == 0);
}
