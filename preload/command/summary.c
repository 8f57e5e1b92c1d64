#include "command/summary.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "command/command.h"
#include "command/table_view.h"

#define SWEEP_STEP 64
/* So that a flood of messages cannot keep signals from being passed on. */
#define MESSAGES_AT_ONCE 1024

struct announced {
	pid_t pid;
	uint64_t birth;
	int fd; /* read-only, by which `status` knows that the status table is not ours */
};

bool summary_open(struct summary *summary)
{
	uint8_t random[SUMMARY_TICKET_BYTES / 2];
	struct sockaddr_un address;

	*summary = (struct summary){.socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
	if (summary->socket < 0 || getentropy(random, sizeof(random)))
		return false;
	for (size_t i = 0; i < sizeof(random); i++)
		sprintf(summary->ticket + 2 * i, "%02x", random[i]);
	socklen_t length = announce_address(&address, summary->ticket);
	return !setsockopt(summary->socket, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) &&
	       !bind(summary->socket, (struct sockaddr *)&address, length) &&
	       !setenv(SUMMARY_VARIABLE, summary->ticket, 1);
}

/* Adds up and drops the status tables of processes that have ended, or all of them. */
static void sweep(struct summary *summary, bool all)
{
	for (size_t i = summary->count; i--;) {
		struct announced *table = &summary->tables[i];
		struct table_view view;

		if (!all && (kill(table->pid, 0) == 0 || errno != ESRCH))
			continue;
		if (table_view_read(&view, table->fd) == 0)
			totals_add(&summary->ended, &view.totals);
		free(view.slots);
		close(table->fd);
		*table = summary->tables[--summary->count];
	}
}

static void make_room(struct summary *summary)
{
	struct rlimit limit;

	sweep(summary, false);
	summary->sweep_at = summary->count + SWEEP_STEP;
	summary->tables = allocated(
		reallocarray(summary->tables, summary->sweep_at, sizeof(*summary->tables)));
	/* The program has started by now, so it keeps the limit that it was given. */
	if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static void add(struct summary *summary, pid_t pid, int received)
{
	struct table_view view;
	int fd =
		table_view_read(&view, received) == 0 ? reopen_if(received, S_IFREG, O_RDONLY) : -1;

	free(view.slots);
	if (fd < 0) {
		summary->missed++;
		return;
	}
	/* A process that lost its descriptor publishes the same status table anew. */
	for (size_t i = 0; i < summary->count; i++) {
		if (summary->tables[i].pid == pid && summary->tables[i].birth == view.birth) {
			close(summary->tables[i].fd);
			summary->tables[i].fd = fd;
			return;
		}
	}
	if (summary->count == summary->sweep_at)
		make_room(summary);
	summary->tables[summary->count++] = (struct announced){pid, view.birth, fd};
}

static bool receive(struct summary *summary)
{
	char ticket[SUMMARY_TICKET_BYTES];
	/* With room for exactly one descriptor, the kernel drops any more. */
	_Alignas(struct cmsghdr) char
		control[CMSG_SPACE(sizeof(struct ucred)) + CMSG_LEN(sizeof(int))];
	struct msghdr message = {.msg_iov = &(struct iovec){ticket, sizeof(ticket)},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof(control)};
	struct ucred sender = {0};
	int fd = -1;
	ssize_t size = recvmsg(summary->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (size < 0)
		return false;
	for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part;
	     part = CMSG_NXTHDR(&message, part)) {
		if (part->cmsg_type == SCM_CREDENTIALS)
			memcpy(&sender, CMSG_DATA(part), sizeof(sender));
		else if (part->cmsg_type == SCM_RIGHTS)
			memcpy(&fd, CMSG_DATA(part), sizeof(fd));
	}
	if (size == sizeof(ticket) && memcmp(ticket, summary->ticket, sizeof(ticket)) == 0)
		add(summary, sender.pid, fd);
	if (fd >= 0)
		close(fd);
	return true;
}

void summary_collect(struct summary *summary)
{
	for (int count = 0; count < MESSAGES_AT_ONCE && receive(summary); count++)
		;
}

static void print_totals(const struct table_totals *totals, FILE *to)
{
	char sent[SIZE_TEXT_BYTES], received[SIZE_TEXT_BYTES];

	fprintf(to, "rspreload: %-9s %11s %9s %9s\n", "transport", "connections", "sent",
		"received");
	for (unsigned path = PATH_COUNT; path--;)
		fprintf(to, "rspreload: %-9s %11" PRIu64 " %9s %9s\n", path_name(path),
			totals->connections[path], format_size(totals->bytes[path].sent, sent),
			format_size(totals->bytes[path].received, received));
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (totals->reasons[reason])
			fprintf(to, "rspreload: %" PRIu64 " on tcp: %s (%s)\n",
				totals->reasons[reason], reason_text(reason), reason_name(reason));
}

void summary_finish(struct summary *summary, FILE *to)
{
	const uint64_t *connections = summary->ended.connections;

	summary_collect(summary);
	sweep(summary, true);
	free(summary->tables);
	close(summary->socket);
	if (connections[PATH_TCP] || connections[PATH_SHM] || connections[PATH_VERBS])
		print_totals(&summary->ended, to);
	else
		fputs("rspreload: the preload saw no TCP connection\n", to);
	if (summary->missed)
		fprintf(to, "rspreload: the counts of %zu processes could not be read\n",
			summary->missed);
}
