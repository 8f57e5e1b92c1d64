/* Echoes on a port, or checks such an echo. It needs nothing but libc, so any image can hold it. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <gnu/libc-version.h>
#endif

#define MESSAGE_BYTES 8192

static char sent[MESSAGE_BYTES], received[MESSAGE_BYTES];

static int echo(int listener, const struct sockaddr_in *address)
{
	ssize_t size;

	if (bind(listener, (const struct sockaddr *)address, sizeof(*address)) ||
	    listen(listener, 1))
		return EXIT_FAILURE;
	int fd = accept(listener, NULL, NULL);
	while ((size = read(fd, received, sizeof(received))) > 0)
		if (write(fd, received, (size_t)size) != size)
			return EXIT_FAILURE;
	return size ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int check(int fd, const struct sockaddr_in *address, long rounds)
{
	if (connect(fd, (const struct sockaddr *)address, sizeof(*address)))
		return EXIT_FAILURE;
	while (rounds--) {
		memset(sent, (int)rounds, sizeof(sent));
		if (write(fd, sent, sizeof(sent)) != sizeof(sent) ||
		    recv(fd, received, sizeof(received), MSG_WAITALL) != sizeof(received) ||
		    memcmp(sent, received, sizeof(sent)) != 0)
			return EXIT_FAILURE;
	}
#ifdef __GLIBC__
	printf("glibc %s\n", gnu_get_libc_version());
#endif
	return EXIT_SUCCESS;
}

/* ADDRESS PORT [ROUNDS] */
int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (argc < 3 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
		return EXIT_FAILURE;
	address.sin_port = htons((uint16_t)strtoul(argv[2], NULL, 10));
	return argc > 3 ? check(fd, &address, strtol(argv[3], NULL, 10)) : echo(fd, &address);
}
