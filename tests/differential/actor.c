#include "actor.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/sys.h"
#include "sides.h"
#include "warm_up.h"

#define MOST_PARTS 100
#define UNTOUCHED 0xa5
#define UNKNOWN (-2)
/* Above all that an actor opens. */
#define FIRST_HIGH_FD 128

static char *program;
static int sock = -1, spare = -1, epoll = -1, pattern_file = -1;
/* As last set, so that settings also have to last through a switch. */
static int nonblocking = UNKNOWN, timeouts[2] = {UNKNOWN, UNKNOWN};
static int limited = -1; /* the resource */
static struct rlimit usual_limit;
static volatile sig_atomic_t sigpipes;
static uint32_t first_ports;
static sigjmp_buf way_out;
static volatile sig_atomic_t may_jump;
static ssize_t (*bound_send)(int fd, const void *bytes, size_t size, int flags);
static ssize_t (*bound_recv)(int fd, void *bytes, size_t size, int flags);
static struct {
	pthread_t thread;
	struct request request;
	int result;
} background;
static unsigned char pattern[PATTERN_PERIOD + LARGEST_CALL], received[LARGEST_CALL + 1];

static int outcome(long result)
{
	return result < 0 ? -errno : (int)result;
}

static void forget_settings(void)
{
	nonblocking = timeouts[0] = timeouts[1] = UNKNOWN;
}

/* Returns 0 unless it is an IPv4 socket with a peer. */
static uint32_t ports_of(int fd)
{
	struct sockaddr_in own = {0}, peer = {0};

	if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof(own)}) ||
	    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}) ||
	    own.sin_family != AF_INET)
		return 0;
	return (uint32_t)own.sin_port << 16 | peer.sin_port;
}

static int adopt(int fd)
{
	if (fd < 0)
		return -errno;
	sock = fd;
	first_ports = ports_of(fd);
	forget_settings();
	return outcome(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

int actor_connect(int listener, int receive_buffer)
{
	struct sockaddr_in address;
	socklen_t length = sizeof(address);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	getsockname(FIRST_LISTENER_FD + listener, (struct sockaddr *)&address, &length);
	if (receive_buffer && sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, receive_buffer))
		sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUF, receive_buffer);
	return connect(fd, (struct sockaddr *)&address, length) ? -1 : fd;
}

static int call_connect(const struct request *request)
{
	return adopt(actor_connect(request->value, request->size));
}

static int call_accept(const struct request *request)
{
	return adopt(accept(FIRST_LISTENER_FD + request->value, NULL, NULL));
}

/* Returns the flags for the call. */
static int set_blocking(const struct request *request)
{
	bool sends = request->call == CALL_SEND;
	int timeout = request->timeout > 0 ? request->timeout : 0;
	int wanted = !request->timeout;
	struct timeval time = {timeout / 1000, timeout % 1000 * 1000};

	if (wanted && request->form >= FORM_PLAIN && request->variant & 1)
		return (int)request->flags | MSG_DONTWAIT;
	if (wanted != nonblocking && request->variant & 2)
		ioctl(sock, FIONBIO, &wanted);
	else if (wanted != nonblocking)
		fcntl(sock, F_SETFL, wanted ? O_NONBLOCK : 0);
	if (wanted != nonblocking)
		nonblocking = wanted;
	if (!wanted && timeouts[sends] != timeout) {
		setsockopt(sock, SOL_SOCKET, sends ? SO_SNDTIMEO : SO_RCVTIMEO, &time,
			   sizeof(time));
		timeouts[sends] = timeout;
	}
	return (int)request->flags;
}

/* Cuts the buffer into parts, some of them empty. */
static struct msghdr scatter(unsigned char *bytes, const struct request *request)
{
	static _Thread_local struct iovec parts[MOST_PARTS];
	unsigned seed = request->variant;
	size_t count = 1 + rand_r(&seed) % (rand_r(&seed) % 8 ? 4 : MOST_PARTS);
	size_t left = request->size;

	for (size_t i = 0; i < count; i++) {
		size_t size = rand_r(&seed) % 4 ? rand_r(&seed) % (left / (count - i) + 1) : 0;

		parts[i] = (struct iovec){bytes, i + 1 == count ? left : size};
		bytes += size;
		left -= size;
	}
	return (struct msghdr){.msg_iov = parts, .msg_iovlen = count};
}

static int send_once(const struct request *request)
{
	off_t offset = (off_t)(request->position % PATTERN_PERIOD);
	unsigned char *bytes = pattern + offset;
	struct mmsghdr many = {.msg_hdr = scatter(bytes, request)};
	int flags = set_blocking(request);

	switch (request->form) {
	case FORM_FILE:
		return outcome(write(sock, bytes, request->size));
	case FORM_VECTOR:
		return outcome(writev(sock, many.msg_hdr.msg_iov, (int)many.msg_hdr.msg_iovlen));
	case FORM_SENDFILE:
		return outcome(sendfile(sock, pattern_file, &offset, request->size));
	case FORM_PLAIN:
		return outcome(send(sock, bytes, request->size, flags));
	case FORM_ADDRESSED:
		return outcome(sendto(sock, bytes, request->size, flags, NULL, 0));
	case FORM_MESSAGE:
		return outcome(sendmsg(sock, &many.msg_hdr, flags));
	case FORM_SYSCALL:
		return outcome(
			syscall(SYS_sendto, sock, bytes, (size_t)request->size, flags, NULL, 0));
	case FORM_BOUND:
		return outcome(bound_send(sock, bytes, request->size, flags));
	case FORM_RAW:
		return (int)sys_send(sock, bytes, request->size, flags);
	default:
		return sendmmsg(sock, &many, 1, flags) < 0 ? -errno : (int)many.msg_len;
	}
}

static int call_send(const struct request *request)
{
	struct request rest = *request;

	if (!request->value)
		return send_once(request);
	while (rest.size) {
		int size = send_once(&rest);

		if (size == -EINTR)
			continue;
		if (size <= 0)
			return size;
		rest.size -= size;
		rest.position += size;
	}
	return request->size;
}

static int receive(const struct request *request)
{
	struct mmsghdr many = {.msg_hdr = scatter(received, request)};
	struct sockaddr_in from;
	socklen_t length = sizeof(from);
	int flags = set_blocking(request);

	switch (request->form) {
	case FORM_FILE:
	case FORM_SENDFILE:
		return outcome(read(sock, received, request->size));
	case FORM_VECTOR:
		return outcome(readv(sock, many.msg_hdr.msg_iov, (int)many.msg_hdr.msg_iovlen));
	case FORM_PLAIN:
		return outcome(recv(sock, received, request->size, flags));
	case FORM_ADDRESSED:
		return outcome(recvfrom(sock, received, request->size, flags,
					(struct sockaddr *)&from, &length));
	case FORM_MESSAGE:
		return outcome(recvmsg(sock, &many.msg_hdr, flags));
	case FORM_SYSCALL:
		return outcome(syscall(SYS_recvfrom, sock, received, (size_t)request->size, flags,
				       NULL, NULL));
	case FORM_BOUND:
		return outcome(bound_recv(sock, received, request->size, flags));
	case FORM_RAW:
		return (int)sys_recv(sock, received, request->size, flags);
	default:
		return recvmmsg(sock, &many, 1, flags, NULL) < 0 ? -errno : (int)many.msg_len;
	}
}

static int call_recv(const struct request *request)
{
	memset(received, UNTOUCHED, request->size + 1);
	int result = receive(request);
	size_t filled = result > 0 && !(request->flags & MSG_TRUNC) ? result : 0;

	if (memcmp(received, pattern + request->position % PATTERN_PERIOD, filled) != 0 ||
	    received[filled] != UNTOUCHED)
		return request->value ? -EILSEQ : WRONG_BYTES;
	return result;
}

static int call_poll(const struct request *request)
{
	struct pollfd entry = {.fd = sock, .events = (short)request->flags};
	struct timespec time = {request->timeout / 1000, request->timeout % 1000 * 1000000L};
	int result = request->form == FORM_RAW ? (int)sys_call(SYS_ppoll, &entry, 1, &time)
					       : outcome(poll(&entry, 1, request->timeout));

	return result < 0 ? result : entry.revents;
}

static int call_select(const struct request *request)
{
	static const uint32_t bits[] = {POLLIN, POLLOUT, POLLPRI};
	struct timeval time = {request->timeout / 1000, request->timeout % 1000 * 1000};
	fd_set sets[3];
	int events = 0;

	for (int i = 0; i < 3; i++) {
		FD_ZERO(&sets[i]);
		if (request->flags & bits[i])
			FD_SET(sock, &sets[i]);
	}
	if (select(sock + 1, &sets[0], &sets[1], &sets[2], request->timeout < 0 ? NULL : &time) < 0)
		return -errno;
	for (int i = 0; i < 3; i++)
		events |= FD_ISSET(sock, &sets[i]) ? (int)bits[i] : 0;
	return events;
}

static int call_epoll_wait(const struct request *request)
{
	struct epoll_event events[2] = {0};
	int count = epoll_wait(epoll, events, 2, request->timeout);

	if (count > 1 || (count == 1 && events[0].data.fd != sock))
		return WRONG_BYTES;
	return count <= 0 ? outcome(count) : (int)events[0].events;
}

static int call_epoll_ctl(const struct request *request)
{
	struct epoll_event event = {.events = request->flags, .data.fd = sock};

	return outcome(epoll_ctl(epoll, request->value, sock, &event));
}

static int call_fionread(const struct request *request)
{
	int count = 0;
	int error = request->form == FORM_RAW ? (int)sys_call(SYS_ioctl, sock, FIONREAD, &count)
					      : outcome(ioctl(sock, FIONREAD, &count));

	return error ? error : count;
}

/* A connection that has ended has no peer's address any more, but is still a TCP socket. */
static int call_identity(const struct request *request)
{
	uint32_t ports = ports_of(sock);
	int protocol = 0;

	(void)request;
	getsockopt(sock, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof(protocol)});
	return protocol == IPPROTO_TCP && (!ports || ports == first_ports);
}

static int call_get_option(const struct request *request)
{
	int value[2] = {0};
	socklen_t length = sizeof(value);

	if (getsockopt(sock, SOL_SOCKET, (int)request->flags, value, &length))
		return -errno;
	return value[0] ? value[0] + value[1] : 0;
}

static int call_low_water(const struct request *request)
{
	return outcome(setsockopt(sock, SOL_SOCKET, SO_RCVLOWAT, &request->value, sizeof(int)));
}

static int call_linger(const struct request *request)
{
	struct linger linger = {request->value >= 0, request->value > 0 ? request->value : 0};

	return outcome(setsockopt(sock, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
}

static int call_shutdown(const struct request *request)
{
	return outcome(shutdown(sock, request->value));
}

static int call_close(const struct request *request)
{
	int fd = sock;

	if (spare >= 0)
		close(spare);
	sock = spare = -1;
	if (request->form == FORM_RAW)
		return sys_close(fd);
	switch (request->variant % 4) {
	case 0:
		return outcome(close_range(fd, fd, 0));
	case 1:
		return outcome(syscall(SYS_close, fd));
	case 2:
		/* The number is a file's from then on. */
		if (limited == RLIMIT_NOFILE)
			break;
		if (dup2(pattern_file, fd) != fd || lseek(fd, 0, SEEK_SET) ||
		    read(fd, received, HANDLER_BYTES) != HANDLER_BYTES ||
		    memcmp(received, pattern, HANDLER_BYTES) != 0)
			return WRONG_BYTES;
		break;
	}
	return outcome(close(fd));
}

static int call_exit(const struct request *request)
{
	if (request->variant & 1)
		_exit(EXIT_SUCCESS);
	exit(EXIT_SUCCESS);
}

static int call_dup(const struct request *request)
{
	int copy = spare >= 0		  ? dup2(sock, spare)
		   : request->variant & 1 ? dup(sock)
					  : fcntl(sock, F_DUPFD, 100);

	if (copy < 0)
		return -errno;
	spare = request->variant & 2 ? sock : -1;
	if (spare < 0)
		close(sock);
	sock = copy;
	return 0;
}

static int highest_descriptor(void)
{
	DIR *folder = opendir("/proc/self/fd");
	int highest = FIRST_HIGH_FD;

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (strtol(entry->d_name, NULL, 10) > highest)
			highest = (int)strtol(entry->d_name, NULL, 10);
	if (folder)
		closedir(folder);
	return highest;
}

static int call_dup_over_high(const struct request *request)
{
	int fd = highest_descriptor() - (int)(request->variant % 4);
	struct stat original, copy;

	if (dup3(sock, fd, O_CLOEXEC) != fd || fstat(sock, &original) || fstat(fd, &copy))
		return -errno;
	return original.st_ino == copy.st_ino ? outcome(close(fd)) : WRONG_BYTES;
}

static int pass_to_self(void)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
	struct iovec part = {&(char){0}, 1};
	struct msghdr message = {.msg_iov = &part,
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = sizeof(control)};
	int ends[2], copy;

	memcpy(CMSG_DATA(&control.header), &sock, sizeof(int));
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || sendmsg(ends[0], &message, 0) < 0 ||
	    recvmsg(ends[1], &message, 0) < 0)
		return -errno;
	memcpy(&copy, CMSG_DATA(&control.header), sizeof(int));
	return outcome(close(ends[0]) | close(ends[1]) | close(copy));
}

static int call_pin(const struct request *request)
{
	if (request->value == PIN_BY_PASSING)
		return pass_to_self();
	if (request->value == PIN_BY_OPTION)
		return outcome(setsockopt(sock, SOL_SOCKET, SO_MAX_PACING_RATE, &(int){INT_MAX},
					  sizeof(int)));
	FILE *file = fdopen(dup(sock), "r+");
	return file ? outcome(fclose(file)) : -errno;
}

static int call_exec(const struct request *request)
{
	char number[16], ports[16];

	(void)request;
	if (spare >= 0)
		close(spare);
	snprintf(number, sizeof(number), "%d", sock);
	snprintf(ports, sizeof(ports), "%u", first_ports);
	return outcome(execl(program, program, "--actor", number, ports, NULL));
}

static pid_t fork_tied(void)
{
	pid_t child = fork();

	if (!child)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

static int reap(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) < 0)
		if (errno != EINTR)
			return -errno;
	return status;
}

static int call_fork_holder(const struct request *request)
{
	sigset_t signals;
	pid_t child = fork_tied();

	if (child)
		return outcome(child);
	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	while (sigwaitinfo(&signals, NULL) < 0)
		;
	if (request->variant & 2)
		call_close(request);
	_exit(0);
}

static int call_end_holder(const struct request *request)
{
	kill(request->value, request->variant % 4 ? SIGTERM : SIGKILL);
	return reap(request->value);
}

static int call_fork_successor(const struct request *request)
{
	int gate[2];

	if (pipe(gate))
		return -errno;
	pid_t child = fork_tied();
	if (child > 0 && !request->value && sock >= 0)
		call_close(request);
	close(gate[1]);
	/* The child answers, and only once the parent has let go. */
	while (!child && read(gate[0], &(char){0}, 1) < 0)
		;
	close(gate[0]);
	forget_settings();
	if (child)
		return child < 0 ? -ECHILD : reap(child);
	close(epoll);
	epoll = epoll_create1(EPOLL_CLOEXEC);
	return 0;
}

/* NOLINTBEGIN(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
static int call_spawn(const struct request *request)
{
	char *const words[] = {"/bin/true", NULL};
	pid_t child = -1;

	switch (request->variant % 5) {
	case 0:
		return system("");
	case 1:
		return outcome(execv("/", words));
	case 2:
		return posix_spawn(&child, words[0], NULL, NULL, words, environ) ? -EIO
										 : reap(child);
	case 3:
		child = vfork();
		break;
	default:
		child = fork();
	}
	if (!child)
		_exit(execv(words[0], words));
	return reap(child);
}
/* NOLINTEND(cert-env33-c,clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */

static void lift_limit(void)
{
	if (limited >= 0)
		setrlimit(limited, &usual_limit);
	limited = -1;
}

static rlim_t address_space(void)
{
	char text[64] = "";
	int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
	ssize_t size = read(fd, text, sizeof(text) - 1);

	close(fd);
	return size > 0 ? strtoul(text, NULL, 10) * getpagesize() : 0;
}

/* Nothing is spare under either limit, but for some stack. */
static int call_limit(const struct request *request)
{
	if (request->value < 0)
		return 0;
	limited = request->value;
	getrlimit(limited, &usual_limit);
	rlim_t limit = limited == RLIMIT_AS ? address_space() + LARGEST_CALL : CONTROL_FD;
	return outcome(setrlimit(limited, &(struct rlimit){limit, usual_limit.rlim_max}));
}

static int call_join(const struct request *request)
{
	void *ending;

	if (request->value)
		pthread_cancel(background.thread);
	pthread_join(background.thread, &ending);
	return ending == PTHREAD_CANCELED ? -ECANCELED : background.result;
}

static void block_for_ever(void)
{
	set_blocking(&(struct request){.call = CALL_RECV, .timeout = NO_TIMEOUT});
}

static int call_ping(const struct request *request)
{
	block_for_ever();
	return warm_up_ping(sock, request->timeout);
}

static int call_echo(const struct request *request)
{
	(void)request;
	block_for_ever();
	return warm_up_echo(sock);
}

static int (*const calls[CALL_COUNT])(const struct request *request) = {
	[CALL_CONNECT] = call_connect,
	[CALL_ACCEPT] = call_accept,
	[CALL_SEND] = call_send,
	[CALL_RECV] = call_recv,
	[CALL_POLL] = call_poll,
	[CALL_SELECT] = call_select,
	[CALL_EPOLL_WAIT] = call_epoll_wait,
	[CALL_EPOLL_CTL] = call_epoll_ctl,
	[CALL_FIONREAD] = call_fionread,
	[CALL_IDENTITY] = call_identity,
	[CALL_GET_OPTION] = call_get_option,
	[CALL_LOW_WATER] = call_low_water,
	[CALL_LINGER] = call_linger,
	[CALL_SHUTDOWN] = call_shutdown,
	[CALL_CLOSE] = call_close,
	[CALL_EXIT] = call_exit,
	[CALL_DUP] = call_dup,
	[CALL_DUP_OVER_HIGH] = call_dup_over_high,
	[CALL_PIN] = call_pin,
	[CALL_EXEC] = call_exec,
	[CALL_FORK_HOLDER] = call_fork_holder,
	[CALL_END_HOLDER] = call_end_holder,
	[CALL_FORK_SUCCESSOR] = call_fork_successor,
	[CALL_SPAWN] = call_spawn,
	[CALL_LIMIT] = call_limit,
	[CALL_JOIN] = call_join,
	[CALL_PING] = call_ping,
	[CALL_ECHO] = call_echo,
	[CALL_SIDES_OPEN] = sides_open,
	[CALL_SIDES_SEND] = sides_send,
	[CALL_SIDES_AWAIT] = sides_await,
	[CALL_SIDES_GATHER] = sides_gather,
	[CALL_SIDES_CLOSE] = sides_close,
};

static void on_signal(int number, siginfo_t *info, void *context)
{
	int saved = errno;

	(void)context;
	sigpipes += number == SIGPIPE;
	if (number == JUMPING_SIGNAL && may_jump)
		siglongjmp(way_out, 1);
	if (number == WRITING_SIGNAL &&
	    write(sock, pattern + info->si_value.sival_int, HANDLER_BYTES) != HANDLER_BYTES)
		_exit(EXIT_FAILURE);
	errno = saved;
}

static void prepare(void)
{
	struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
	void *libc = dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD);
	unsigned seed = 1;
	sigset_t blocked;

#ifdef __SANITIZE_ADDRESS__
	/* A sanitized preload cannot wrap dlopen(), and binds libc's names at the first socket. */
	close(socket(AF_INET, SOCK_STREAM, 0));
#endif
	*(void **)&bound_send = dlsym(libc, "send");
	*(void **)&bound_recv = dlsym(libc, "recv");
	sigaction(INTERRUPTING_SIGNAL, &action, NULL);
	sigaction(JUMPING_SIGNAL, &action, NULL);
	action.sa_flags |= SA_RESTART;
	sigaction(RESTARTING_SIGNAL, &action, NULL);
	sigaction(WRITING_SIGNAL, &action, NULL);
	sigaction(SIGPIPE, &action, NULL);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGTERM);
	sigprocmask(SIG_SETMASK, &blocked, NULL);

	for (size_t i = 0; i < PATTERN_PERIOD; i++)
		pattern[i] = (unsigned char)rand_r(&seed);
	for (size_t i = PATTERN_PERIOD; i < sizeof(pattern); i += PATTERN_PERIOD)
		memcpy(pattern + i, pattern,
		       sizeof(pattern) - i < PATTERN_PERIOD ? sizeof(pattern) - i : PATTERN_PERIOD);
	pattern_file = memfd_create("pattern", MFD_CLOEXEC);
	epoll = epoll_create1(EPOLL_CLOEXEC);
	if (write(pattern_file, pattern, sizeof(pattern)) != sizeof(pattern))
		exit(EXIT_FAILURE);
}

static void answer(int result)
{
	struct reply reply = {result, sigpipes, getpid(), tcp_received(sock)};

	sigpipes = 0;
	send(CONTROL_FD, &reply, sizeof(reply), 0);
}

static void *call_in_background(void *unused)
{
	sigset_t signals;

	/* While the first thread blocks it for a spawn, even an ignored one would interrupt a call.
	 */
	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	background.result = calls[background.request.call](&background.request);
	return unused;
}

static int make_call(const struct request *request)
{
	if (request->call <= CALL_ACCEPT || request->call >= CALL_DUP || request->in_background)
		lift_limit();
	if (request->in_background) {
		/* Then neither thread has a setting to change, while both make calls that block. */
		set_blocking(request);
		background.request = *request;
		return -pthread_create(&background.thread, NULL, call_in_background, NULL);
	}
	if (request->call < CALL_RECV || request->call > CALL_EPOLL_WAIT)
		return calls[request->call](request);
	if (sigsetjmp(way_out, true)) {
		may_jump = false;
		forget_settings();
		return -EINTR;
	}
	may_jump = true;
	int result = calls[request->call](request);
	may_jump = false;
	return result;
}

int actor_main(char *own_program, int socket, uint32_t ports)
{
	struct request request;
	ssize_t size;

	program = own_program;
	sock = socket;
	first_ports = ports;
	prepare();
	answer(0);
	while ((size = recv(CONTROL_FD, &request, sizeof(request), 0)))
		if (size == sizeof(request))
			answer(make_call(&request));
		else if (errno != EINTR)
			return EXIT_FAILURE;
	return EXIT_SUCCESS;
}
