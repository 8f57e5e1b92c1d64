/*
 * The lab's remote shell, small enough to start at once under emulation.
 *
 *   on-peer COMMAND...          runs it on the second host, in the same folder
 *   on-peer --serve READY_FILE  is the second host's end
 *
 * Input, output, errors and status pass as with ssh. The call returns when the command's shell
 * does, and what that left in the background lives on. If the caller dies first, the command's
 * process group gets SIGTERM. Only the lab's private control link reaches the server.
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SERVER_ADDRESS "198.51.100.2"
#define SERVER_PORT 514
#define FAILURE 255

enum frame_kind {
	FRAME_OUTPUT = STDOUT_FILENO,
	FRAME_ERRORS = STDERR_FILENO,
	FRAME_STATUS,
	FRAME_FOLDER,
	FRAME_COMMAND,
};

struct header {
	int kind;
	unsigned int length;
};

static char buffer[128 * 1024];

static int must(long result, const char *what)
{
	if (result < 0)
		err(FAILURE, "%s", what);
	return (int)result;
}

static bool write_all(int fd, const void *data, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t count = write(fd, (const char *)data + done, length - done);

		if (count < 0)
			return false;
		done += count;
	}
	return true;
}

static void send_frame(int link, int kind, const void *data, size_t length)
{
	struct header header = {kind, length};

	/* Each end learns of a lost link from its next wait. */
	if (send(link, &header, sizeof(header), MSG_MORE | MSG_NOSIGNAL) == sizeof(header))
		send(link, data, length, MSG_NOSIGNAL);
}

/* Leaves the payload in buffer, terminated. */
static struct header receive_frame(int link)
{
	struct header header;

	if (recv(link, &header, sizeof(header), MSG_WAITALL) != sizeof(header) ||
	    header.length >= sizeof(buffer) ||
	    (header.length && recv(link, buffer, header.length, MSG_WAITALL) != header.length))
		errx(FAILURE, "lost the other host");
	buffer[header.length] = '\0';
	return header;
}

/* A process of its own copies the input, so that a command that reads none blocks nothing. */
static pid_t copy_input(int from, int to)
{
	pid_t child = must(fork(), "fork");
	ssize_t count;

	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	while ((count = read(from, buffer, sizeof(buffer))) > 0 && write_all(to, buffer, count))
		;
	shutdown(to, SHUT_WR);
	_exit(0);
}

static int open_socket(struct sockaddr_in *server)
{
	int fd = must(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");

	*server = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(SERVER_PORT)};
	inet_pton(AF_INET, SERVER_ADDRESS, &server->sin_addr);
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	return fd;
}

static int call(char **words)
{
	struct sockaddr_in server;
	int link = open_socket(&server);
	size_t length = 0;

	/* The input ends with a FIN, so our death must show as a reset. */
	setsockopt(link, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
	must(connect(link, (struct sockaddr *)&server, sizeof(server)), "connect");
	if (!getcwd(buffer, sizeof(buffer)))
		err(FAILURE, "getcwd");
	send_frame(link, FRAME_FOLDER, buffer, strlen(buffer));
	for (; *words; words++) {
		length += snprintf(buffer + length, sizeof(buffer) - length, "%s ", *words);
		if (length >= sizeof(buffer))
			errx(FAILURE, "the command is too long");
	}
	send_frame(link, FRAME_COMMAND, buffer, length - 1);
	copy_input(STDIN_FILENO, link);
	for (;;) {
		struct header header = receive_frame(link);

		if (header.kind == FRAME_STATUS)
			return (unsigned char)buffer[0];
		if (!write_all(header.kind, buffer, header.length))
			err(FAILURE, "write");
	}
}

/* Runs the command in buffer. Gives our ends of its standard streams. */
static pid_t start_shell(int streams[3])
{
	int pipes[3][2];

	for (int fd = 0; fd < 3; fd++)
		must(pipe2(pipes[fd], O_CLOEXEC), "pipe");
	pid_t shell = must(fork(), "fork");

	if (!shell) {
		setsid();
		for (int fd = 0; fd < 3; fd++)
			dup2(pipes[fd][fd != STDIN_FILENO], fd);
		execl("/bin/bash", "bash", "-c", buffer, NULL);
		err(FAILURE, "bash");
	}
	for (int fd = 0; fd < 3; fd++) {
		close(pipes[fd][fd != STDIN_FILENO]);
		streams[fd] = pipes[fd][fd == STDIN_FILENO];
	}
	return shell;
}

/* Passes on what the pipe holds now, and forgets a pipe that has ended. */
static void forward(struct pollfd *stream, int link, int kind)
{
	if (!stream->revents)
		return;
	ssize_t count = read(stream->fd, buffer, sizeof(buffer) - 1);

	if (count <= 0)
		stream->fd = -1;
	else if (link >= 0)
		send_frame(link, kind, buffer, count);
}

static void report_status(int link, pid_t shell)
{
	int status = 0;

	must(waitpid(shell, &status, 0), "waitpid");
	unsigned char code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);

	send_frame(link, FRAME_STATUS, &code, 1);
}

static void serve_call(int link)
{
	enum {
		SHELL,
		OUTPUT,
		ERRORS,
		LINK,
		WATCHED
	};
	int streams[3];

	receive_frame(link);
	if (chdir(buffer))
		warn("staying in the lab's folder: %s", buffer);
	receive_frame(link);
	pid_t shell = start_shell(streams);

	copy_input(link, streams[STDIN_FILENO]);
	close(streams[STDIN_FILENO]);
	struct pollfd watched[WATCHED] = {
		[SHELL] = {.fd = must(syscall(SYS_pidfd_open, shell, 0), "pidfd"),
			   .events = POLLIN},
		[OUTPUT] = {.fd = streams[STDOUT_FILENO], .events = POLLIN},
		[ERRORS] = {.fd = streams[STDERR_FILENO], .events = POLLIN},
		[LINK] = {.fd = link},
	};

	/* Background processes may write long after the call: their output is dropped. */
	while (watched[SHELL].fd >= 0 || watched[OUTPUT].fd >= 0 || watched[ERRORS].fd >= 0 ||
	       watched[LINK].fd >= 0) {
		must(poll(watched, WATCHED, -1), "poll");
		/* Once the shell has ended, a second look finds all that it wrote. */
		if (watched[SHELL].revents)
			must(poll(watched + OUTPUT, 2, 0), "poll");
		forward(&watched[OUTPUT], link, FRAME_OUTPUT);
		forward(&watched[ERRORS], link, FRAME_ERRORS);
		if (watched[SHELL].revents) {
			report_status(link, shell);
			watched[SHELL].fd = link = -1;
		}
		if (watched[LINK].revents) {
			if (watched[SHELL].fd >= 0)
				kill(-shell, SIGTERM);
			watched[LINK].fd = -1;
		}
	}
}

static void serve(const char *ready_file)
{
	struct sockaddr_in server;
	int listener = open_socket(&server);

	must(bind(listener, (struct sockaddr *)&server, sizeof(server)), "bind");
	must(listen(listener, SOMAXCONN), "listen");
	close(must(creat(ready_file, 0644), ready_file));
	sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
	for (;;) {
		int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

		if (link >= 0 && must(fork(), "fork") == 0) {
			sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
			close(listener);
			serve_call(link);
			_exit(0);
		}
		close(link);
	}
}

int main(int argc, char **argv)
{
	if (argc < 2)
		errx(FAILURE, "which command?");
	if (argc == 3 && !strcmp(argv[1], "--serve"))
		serve(argv[2]);
	return call(argv + 1);
}
