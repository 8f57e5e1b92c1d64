#include "stage.h"

#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/sys.h"
#include "support/firewall.h"

#define TRACE_LINES 2048
#define LINE_BYTES 160
/* Above the numbers that an actor is given. */
#define FIRST_OWN_FD 30

static const char *const route_options[ROUTE_COUNT] = {
	"after=0", "after=0 buffer=64k", "after=0 spin=0", "after=300", "after=40000", "",
};

static const char *const call_names[CALL_COUNT] = {
	"connect",     "accept",       "send",		 "recv",       "poll",
	"select",      "epoll_wait",   "epoll_ctl",	 "FIONREAD",   "identity",
	"getsockopt",  "SO_RCVLOWAT",  "SO_LINGER",	 "shutdown",   "close",
	"exit",	       "dup",	       "dup over high",	 "pin",	       "exec",
	"fork holder", "end holder",   "fork successor", "spawn",      "limit",
	"join",	       "ping",	       "echo",		 "open sides", "send aside",
	"await aside", "gather sides", "close sides",
};

static struct actor {
	int control;
	pid_t first_process;
	struct request request;
	struct reply reply;
} actors[2][2];

struct stage_settings stage;
static int listeners[ROUTE_COUNT + 1], ports[ROUTE_COUNT + 1];
static char rules[ROUTE_COUNT * LINE_BYTES];
static bool is_stopped[2], is_cut;
static char trace[TRACE_LINES][LINE_BYTES];
static size_t trace_length;
static uint64_t round_seed, call_count;

/* A wait asks the same over and over, so a line that repeats one of the last two is dropped. */
void stage_note(const char *format, ...)
{
	char *line = trace[trace_length % TRACE_LINES];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, LINE_BYTES, format, arguments);
	va_end(arguments);
	for (size_t back = 1; back <= 2 && back <= trace_length; back++)
		if (!strcmp(line, trace[(trace_length - back) % TRACE_LINES]))
			return;
	trace_length++;
	if (stage.verbose)
		fprintf(stderr, "%s\n", line);
}

void stage_fail(const char *format, ...)
{
	size_t first = trace_length < TRACE_LINES ? 0 : trace_length - TRACE_LINES + 1;
	va_list arguments;

	for (size_t i = first; i < trace_length && !stage.verbose; i++)
		fprintf(stderr, "%s\n", trace[i % TRACE_LINES]);
	fprintf(stderr, "DIFFERENCE: ");
	va_start(arguments, format);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fprintf(stderr, "\nReplay: %s --preload '%s'%s%s --seed %" PRIu64 " --rounds 1 --verbose\n",
		stage.program, stage.preload ? stage.preload : "none",
		stage.verbs_address ? " --verbs" : "", stage.only_defaults ? " --defaults" : "",
		round_seed);
	if (is_cut)
		firewall_lift();
	exit(EXIT_FAILURE);
}

void stage_begin_round(uint64_t seed)
{
	round_seed = seed;
	trace_length = 0;
	stage_note("round %" PRIu64, seed);
}

void stage_start(enum world world, int end, struct request request)
{
	stage_continue(end);
	actors[world][end].request = request;
	call_count += world == LANES;
	if (send(actors[world][end].control, &request, sizeof(request), MSG_NOSIGNAL) < 0)
		stage_fail("an actor has died");
}

bool stage_has_answered(enum world world, int end, int milliseconds)
{
	return poll(&(struct pollfd){actors[world][end].control, POLLIN, 0}, 1, milliseconds) > 0;
}

static const char *end_name(int end)
{
	return end == CLIENT ? "client" : "server";
}

static void note_call(enum world world, int end, const char *result)
{
	const struct request *request = &actors[world][end].request;

	stage_note("  %s %s %s(form %d, size %d, flags %#x, value %d, timeout %d)%s = %s",
		   world == KERNEL ? "kernel" : "lanes ", end_name(end), call_names[request->call],
		   request->form, request->size, request->flags, request->value, request->timeout,
		   request->in_background ? " &" : "", result);
}

struct reply stage_finish(enum world world, int end)
{
	struct actor *actor = &actors[world][end];
	struct reply *reply = &actor->reply;
	enum call call = actor->request.call;
	char result[LINE_BYTES / 2];

	if (!stage_has_answered(world, end, 2 * PATIENCE) ||
	    recv(actor->control, reply, sizeof(*reply), 0) != sizeof(*reply)) {
		note_call(world, end, "no answer");
		stage_fail("an actor hangs, or has died");
	}
	if (reply->result == WRONG_BYTES)
		snprintf(result, sizeof(result), "wrong bytes");
	else if (reply->result < 0)
		snprintf(result, sizeof(result), "%s%s", strerror(-reply->result),
			 reply->sigpipes ? ", SIGPIPE" : "");
	else
		snprintf(result, sizeof(result),
			 (call >= CALL_POLL && call <= CALL_EPOLL_WAIT) || call == CALL_SIDES_GATHER
				 ? "%#x"
				 : "%d",
			 reply->result);
	note_call(world, end, result);
	if (reply->result == WRONG_BYTES)
		stage_fail("the call gave the wrong bytes");
	return *reply;
}

struct reply stage_ask(enum world world, int end, struct request request)
{
	stage_start(world, end, request);
	return stage_finish(world, end);
}

void stage_signal(enum world world, int end, int signal, int value)
{
	sigqueue(actors[world][end].reply.process, signal, (union sigval){.sival_int = value});
}

static bool has_stopped(pid_t process)
{
	char text[512];

	snprintf(text, sizeof(text), "/proc/%d/stat", process);
	int fd = open(text, O_RDONLY | O_CLOEXEC);
	ssize_t size = read(fd, text, sizeof(text));
	close(fd);
	if (size <= 0)
		stage_fail("an actor has died");
	return memmem(text, size, ") T ", 4);
}

void stage_stop(int end)
{
	stage_note("  the %s is stopped", end_name(end));
	for (enum world world = KERNEL; world <= LANES; world++)
		stage_signal(world, end, SIGSTOP, 0);
	while (!has_stopped(actors[LANES][end].reply.process))
		usleep(100);
	is_stopped[end] = true;
}

void stage_continue(int end)
{
	if (!is_stopped[end])
		return;
	stage_note("  the %s is continued", end_name(end));
	for (enum world world = KERNEL; world <= LANES; world++)
		stage_signal(world, end, SIGCONT, 0);
	is_stopped[end] = false;
}

bool stage_is_stopped(int end)
{
	return is_stopped[end];
}

bool stage_cut(int route)
{
	if (stage.verbs_address && !network_is_the_labs())
		return false;
	stage_note("  packets are lost");
	is_cut = true;
	if (!firewall_drop(ports[route], 0))
		errx(EXIT_FAILURE, "nft cannot add a rule");
	return true;
}

void stage_heal(void)
{
	if (!is_cut)
		return;
	stage_note("  packets pass again");
	is_cut = false;
	if (!firewall_lift())
		errx(EXIT_FAILURE, "nft cannot remove its rule");
}

bool stage_is_cut(void)
{
	return is_cut;
}

uint64_t stage_tcp_received(int end)
{
	return actors[LANES][end].reply.tcp_received;
}

uint64_t stage_call_count(void)
{
	return call_count;
}

static int move_up(int fd)
{
	int moved = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_OWN_FD);

	close(fd);
	return moved;
}

/* Returns the port. */
static int open_listener(int index)
{
	const char *host = stage.verbs_address ? stage.verbs_address : "127.0.0.1";
	struct sockaddr_in address = {.sin_family = AF_INET};
	socklen_t length = sizeof(address);
	int fd = listeners[index] = move_up(socket(AF_INET, SOCK_STREAM, 0));

	if (index == KERNEL_LISTENER &&
	    sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, KERNEL_BUFFER))
		sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUF, KERNEL_BUFFER);
	if (inet_pton(AF_INET, host, &address.sin_addr) != 1 ||
	    bind(fd, (struct sockaddr *)&address, length) || listen(fd, 1) ||
	    getsockname(fd, (struct sockaddr *)&address, &length))
		err(EXIT_FAILURE, "listening on %s", host);
	return ports[index] = ntohs(address.sin_port);
}

static void spawn(enum world world, int end)
{
	struct actor *actor = &actors[world][end];
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends))
		err(EXIT_FAILURE, "socketpair");
	actor->control = move_up(ends[0]);
	int far_end = move_up(ends[1]);
	actor->first_process = fork();
	if (!actor->first_process) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(far_end, CONTROL_FD);
		for (int i = 0; i <= ROUTE_COUNT; i++)
			dup2(listeners[i], FIRST_LISTENER_FD + i);
		if (world == LANES && stage.preload) {
			setenv("LD_PRELOAD", stage.preload, true);
			setenv("RSPRELOAD_RULES", rules, true);
		}
		execl(stage.program, stage.program, "--actor", "-1", "0", NULL);
		err(EXIT_FAILURE, "%s", stage.program);
	}
	close(far_end);
	actor->request = (struct request){.call = CALL_EXEC};
	stage_finish(world, end);
}

void stage_replace(int end)
{
	is_stopped[end] = false;
	for (enum world world = KERNEL; world <= LANES; world++) {
		struct actor *actor = &actors[world][end];
		int status;

		if (actor->reply.process == actor->first_process) {
			if (!stage_has_answered(world, end, 2 * PATIENCE) ||
			    waitpid(actor->first_process, &status, 0) < 0)
				stage_fail("an actor does not end");
			close(actor->control);
			spawn(world, end);
		} else {
			pid_t gone = actor->reply.process;

			/* It may have answered a last call before its parent does. */
			while (stage_finish(world, end).process == gone)
				;
			status = actor->reply.result;
		}
		if (status && status != SIGKILL)
			stage_fail("an actor has ended with wait status %#x", status);
	}
}

int stage_open(void)
{
	int length = 0;

	if (!stage.verbs_address && !network_enter_own())
		err(EXIT_FAILURE, "making a network namespace");
	for (int i = 0; i < ROUTE_COUNT; i++)
		length += snprintf(rules + length, LINE_BYTES, "auto any *:%d %s %s;",
				   open_listener(i), route_options[i],
				   stage.verbs_address ? "via=verbs key=none" : "via=shm");
	if (stage.only_defaults)
		snprintf(rules, sizeof(rules), "auto any *:*%s",
			 stage.verbs_address ? " via=verbs key=none" : "");
	open_listener(KERNEL_LISTENER);
	for (int i = 0; i < 4; i++)
		spawn(i / 2, i % 2);
	return sys_get_int_option(listeners[KERNEL_LISTENER], SOL_SOCKET, SO_RCVBUF) / 4;
}

void stage_close(void)
{
	for (int i = 0; i < 4; i++) {
		struct actor *actor = &actors[i / 2][i % 2];
		int status;

		close(actor->control);
		if (waitpid(actor->first_process, &status, 0) < 0 || status)
			stage_fail("an actor did not exit cleanly");
	}
}
