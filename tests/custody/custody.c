#include "custody.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/sys.h"
#include "support/firewall.h"

#define EXCHANGE_BYTES 64
/* An emulated host can be too slow to pair, and is then shunned for 30 s. */
#define LANE_PATIENCE_MS (verbs_expected() ? 70000 : 20000)

struct peer peer;
struct end end;

void open_connection(void)
{
	end = peer_open(&peer);
	expect(fcntl(end.fd, F_SETFD, FD_CLOEXEC), 0);
}

void enter_own_network(void)
{
	expect_true(verbs_expected() ? network_is_the_labs() : network_enter_own());
}

static void lift_firewall(void)
{
	expect_true(firewall_lift());
}

/* A namespace takes its rules with it, and the lab keeps them. */
void lift_firewall_after(TCase *tcase)
{
	if (verbs_expected() && network_is_the_labs())
		tcase_add_unchecked_fixture(tcase, NULL, lift_firewall);
}

void await_on_tcp(size_t size)
{
	int64_t deadline = now_ms() + PATIENCE_MS;

	for (int unread = 0; (size_t)unread < size; usleep(1000)) {
		expect(sys_call(SYS_ioctl, end.fd, FIONREAD, &unread), 0);
		if (now_ms() > deadline)
			ck_abort_msg("the kernel has got %d of %zu unread bytes", unread, size);
	}
}

bool exchange(struct end *own)
{
	uint64_t before = leg_bytes(own->fd);
	char sent[EXCHANGE_BYTES], echo[EXCHANGE_BYTES];

	seeded_fill(own->out, sent, sizeof(sent));
	own->out.offset += sizeof(sent);
	expect(send(own->fd, sent, sizeof(sent), MSG_NOSIGNAL), sizeof(sent));
	expect(recv(own->fd, echo, sizeof(echo), MSG_WAITALL), sizeof(echo));
	expect(memcmp(sent, echo, sizeof(sent)), 0);
	return leg_bytes(own->fd) == before;
}

void echo_to_the_end(struct end *own, size_t unused)
{
	char bytes[4 * KIB];
	ssize_t size;

	(void)unused;
	while ((size = read(own->fd, bytes, sizeof(bytes))) > 0)
		expect(write(own->fd, bytes, size), size);
}

void exchange_until_on_lane(struct end *own)
{
	for (int64_t deadline = now_ms() + LANE_PATIENCE_MS; exchange(own) != lanes_expected();
	     usleep(500))
		if (now_ms() > deadline)
			ck_abort_msg("the connection did not get a lane");
}

void end_by(struct end *own, size_t ending)
{
	if (ending == BY_CLOSE)
		end_close(own, 0);
	else if (ending == BY_EXIT)
		exit(EXIT_SUCCESS);
	else if (ending == BY_QUICK_EXIT)
		_exit(EXIT_SUCCESS);
	else if (signal(SIGTERM, SIG_DFL) != SIG_ERR) /* Check has a handler */
		kill(getpid(), ending == BY_SIGTERM ? SIGTERM : SIGKILL);
}

void await_ending(enum ending ending)
{
	int status;

	if (ending == BY_CLOSE) {
		peer_await(&peer);
		return;
	}
	expect(waitpid(peer.pid, &status, 0), peer.pid);
	expect(status, ending == BY_SIGTERM ? SIGTERM : ending == BY_SIGKILL ? SIGKILL : 0);
}

void expect_whole_stream(int error, size_t size, enum ending ending)
{
	if (verbs_expected() && ending >= BY_SIGTERM && error == ECONNRESET) {
		expect_true(end.in.offset <= size);
		return;
	}
	expect(error, 0);
	expect(end.in.offset, size);
}

static int copy_out(int fd, int file, size_t size)
{
	char bytes[16 * KIB];

	while (size) {
		ssize_t got = read(fd, bytes, size < sizeof(bytes) ? size : sizeof(bytes));

		if (got <= 0)
			return got ? errno : 0;
		expect(write(file, bytes, got), got);
		size -= got;
	}
	return 0;
}

/* head reads no more than it is asked to. */
static pid_t start_reader(enum way way, int file, size_t size)
{
	char count[32], *words[] = {"/usr/bin/head", "-c", count, NULL}, *nothing[] = {NULL};
	posix_spawn_file_actions_t actions;
	pid_t child;

	snprintf(count, sizeof(count), "%zu", size);
	if (way == TO_FORKED || way == TO_FORKED_AND_EXECED) {
		if ((child = fork()))
			return child;
		if (way == TO_FORKED)
			_exit(copy_out(end.fd, file, size));
		dup2(end.fd, STDIN_FILENO);
		dup2(file, STDOUT_FILENO);
		_exit(execve(words[0], words, nothing));
	}
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, end.fd, STDIN_FILENO);
	posix_spawn_file_actions_adddup2(&actions, file, STDOUT_FILENO);
	expect(posix_spawn(&child, words[0], &actions, NULL, words,
			   way == TO_SPAWNED ? environ : nothing),
	       0);
	posix_spawn_file_actions_destroy(&actions);
	return child;
}

int read_elsewhere(enum way way, size_t size)
{
	struct end copy = {.fd = memfd_create("read", MFD_CLOEXEC), .in = end.in};
	int error;

	if (way == TO_PASSED) {
		int fd = pass_to_self(end.fd);

		error = copy_out(fd, copy.fd, size);
		close(fd);
	} else {
		pid_t child = start_reader(way, copy.fd, size);

		expect(waitpid(child, &error, 0), child);
		expect_true(WIFEXITED(error));
		/* head says only that a read has failed. */
		error = way != TO_FORKED && WEXITSTATUS(error) == 1 ? ECONNRESET
								    : WEXITSTATUS(error);
	}
	expect(lseek(copy.fd, 0, SEEK_SET), 0);
	expect(drain(&copy), 0);
	close(copy.fd);
	end.in = copy.in;
	return error;
}

struct parcel {
	struct msghdr message;
	struct iovec part;
	char byte;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct cmsghdr *wrap(struct parcel *parcel)
{
	*parcel = (struct parcel){.part = {&parcel->byte, 1}};
	parcel->message = (struct msghdr){.msg_iov = &parcel->part,
					  .msg_iovlen = 1,
					  .msg_control = parcel->control,
					  .msg_controllen = sizeof(parcel->control)};
	return (struct cmsghdr *)parcel->control;
}

void send_descriptor(int channel, int fd)
{
	struct parcel parcel;
	struct cmsghdr *header = wrap(&parcel);

	*header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
				   .cmsg_level = SOL_SOCKET,
				   .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	expect(sendmsg(channel, &parcel.message, 0), 1);
}

int receive_descriptor(int channel)
{
	struct parcel parcel;
	struct cmsghdr *header = wrap(&parcel);
	int fd;

	expect(recvmsg(channel, &parcel.message, MSG_CMSG_CLOEXEC), 1);
	expect(header->cmsg_type, SCM_RIGHTS);
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

int pass_to_self(int fd)
{
	int channel[2];

	expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel), 0);
	send_descriptor(channel[0], fd);
	fd = receive_descriptor(channel[1]);
	close(channel[0]);
	close(channel[1]);
	return fd;
}

struct gate gate_make(void)
{
	struct gate gate;

	expect(pipe2(gate.ends, O_CLOEXEC), 0);
	return gate;
}

void gate_open(struct gate gate)
{
	put(gate.ends[1], "x");
}

void gate_pass(struct gate gate)
{
	expect(read(gate.ends[0], &(char){0}, 1), 1);
}
