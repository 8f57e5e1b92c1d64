#include "command/summary.h"

#include <sys/random.h>

#include "base/list.h"
#include "command/table.h"
#include "core/status/announce.h"

#define SWEEP_STEP 64
/* So that a flood of messages cannot keep signals from being passed on. */
#define MESSAGES_AT_ONCE 1024

struct announced {
	pid_t pid;
	uint64_t birth;
	int fd; /* read-only, by which `status` knows that the status table is not ours */
	struct link link;
};

static int compare_tables(const void *first, const void *second)
{
	const struct announced *a = first, *b = second;

	return compare_int(a, b) ?: ORDER(a->birth, b->birth);
}

static int inbox;
static char ticket[SUMMARY_TICKET_BYTES + 1];
/* Both hold the status tables of the processes that may still be running. */
static struct index known = {compare_tables, sizeof(struct announced), NULL};
static struct list running;
static struct table_totals ended;
static size_t missed;

int summary_open(void)
{
	uint8_t random[SUMMARY_TICKET_BYTES / 2];
	struct sockaddr_un address;

	inbox = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (inbox < 0 || getentropy(random, sizeof(random)))
		return -1;
	for (size_t i = 0; i < sizeof(random); i++)
		sprintf(ticket + 2 * i, "%02x", random[i]);
	socklen_t length = announce_address(&address, ticket);
	bool fails = setsockopt(inbox, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) ||
		     bind(inbox, (struct sockaddr *)&address, length) ||
		     setenv(SUMMARY_VARIABLE, ticket, 1);
	return fails ? -1 : inbox;
}

/* Adds up and drops the status tables of processes that have ended, or all of them. */
static void sweep(bool all)
{
	list_each(table, &running, struct announced, link) {
		if (!all && (kill(table->pid, 0) == 0 || errno != ESRCH))
			continue;
		struct table_view view = table_read(table->fd);
		totals_add(&ended, &view.totals);
		close(table->fd);
		list_remove(&table->link);
		index_remove(&known, table);
	}
}

static void add(pid_t pid, int received)
{
	static size_t sweep_at = SWEEP_STEP;
	const char *path = formatted("/proc/self/fd/%d", received);
	int fd = table_check(received) ? -1 : open_if(path, S_IFREG, O_RDONLY);

	if (fd < 0) {
		missed++;
		return;
	}
	struct announced *table =
		index_add(&known, &(struct announced){pid, .birth = table_header(fd).birth});
	/* A process that lost its descriptor publishes the same status table anew. */
	if (table->link.list)
		close(table->fd);
	else
		list_append(&running, &table->link);
	table->fd = fd;
	if (running.count >= sweep_at) {
		sweep(false);
		sweep_at = running.count + running.count / 4 + SWEEP_STEP;
	}
}

static bool receive(void)
{
	char text[SUMMARY_TICKET_BYTES];
	/* With room for exactly one descriptor, the kernel drops any more. */
	_Alignas(struct cmsghdr) char
		control[CMSG_SPACE(sizeof(struct ucred)) + CMSG_LEN(sizeof(int))];
	struct msghdr message = {.msg_iov = &(struct iovec){text, sizeof(text)},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof(control)};
	ssize_t size = recvmsg(inbox, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
	struct ucred sender = {0};
	CLOSED int fd = -1;

	if (size < 0)
		return false;
	for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part;
	     part = CMSG_NXTHDR(&message, part)) {
		if (part->cmsg_type == SCM_CREDENTIALS)
			memcpy(&sender, CMSG_DATA(part), sizeof(sender));
		else if (part->cmsg_type == SCM_RIGHTS)
			memcpy(&fd, CMSG_DATA(part), sizeof(fd));
	}
	if (size == sizeof(text) && memcmp(text, ticket, sizeof(text)) == 0)
		add(sender.pid, fd);
	return true;
}

void summary_collect(void)
{
	RELEASED size_t mark = memory_mark();

	for (int count = 0; count < MESSAGES_AT_ONCE && receive(); count++)
		;
}

void summary_print(void)
{
	const uint64_t *connections = ended.connections;

	summary_collect();
	sweep(true);
	if (connections[PATH_TCP] || connections[PATH_SHM] || connections[PATH_VERBS]) {
		complain("%-9s %11s %9s %9s", "transport", "connections", "sent", "received");
		for (unsigned path = PATH_COUNT; path--;)
			complain("%-9s %11" PRIu64 " %9s %9s", path_name(path), connections[path],
				 size_text(ended.bytes[path].sent),
				 size_text(ended.bytes[path].received));
	} else {
		complain("the preload saw no TCP connection");
	}
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (ended.reasons[reason])
			complain("%" PRIu64 " on tcp: %s (%s)", ended.reasons[reason],
				 reason_text(reason), reason_name(reason));
	if (missed)
		complain("the counts of %zu processes could not be read", missed);
}
