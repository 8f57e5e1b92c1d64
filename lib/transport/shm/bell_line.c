#include "transport/shm/bell_line.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "base/heap.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "transport/shm/meeting.h"
#include "wait/service.h"

/* Lines take at most one in this many of the descriptors that the process may have. */
#define DESCRIPTOR_SHARE 8

/* Enough for both doorbells, and for lines to several peers that pair at once. */
#define STOCK_LIMIT 6

static struct list shared_lines;
static size_t line_count;

/* Unused sockets, each plus one, or 0. Only ever exchanged. */
static _Atomic int stock[STOCK_LIMIT];

static int new_socket(void)
{
	return own_fd(sys_socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
}

static void close_stock(struct job *job)
{
	(void)job;
	for (size_t i = 0; i < STOCK_LIMIT; i++)
		own_fd_close(atomic_exchange(&stock[i], 0) - 1);
}

void bell_sockets_make(size_t count)
{
	static struct job cleanup = {.run = close_stock};

	for (size_t i = 0; i < count && i < STOCK_LIMIT; i++) {
		int fd = stock[i] ? -1 : new_socket();

		if (fd >= 0)
			own_fd_close(atomic_exchange(&stock[i], fd + 1) - 1);
	}
	service_on_stop(&cleanup);
}

int bell_socket_take(void)
{
	for (size_t i = 0; i < STOCK_LIMIT; i++) {
		int fd = atomic_exchange(&stock[i], 0) - 1;

		if (fd >= 0)
			return fd;
	}
	return new_socket();
}

static int send_probe(void *handle)
{
	struct meeting_place place = meeting_file(*(int *)handle, NULL);
	int probe = new_socket();
	int error = probe < 0 ? probe : meeting_call(probe, &place);

	if (!error)
		sys_send(probe, NULL, 0, MSG_DONTWAIT);
	own_fd_close(probe);
	return error;
}

/* Another process of our user can swap the file while it has a name, and then relay our probe. */
static int check_leads_to(int handle, int fd)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(struct ucred))];
	} control = {.bytes = {0}};
	struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof(control)};
	struct ucred sender;

	sys_set_int_option(fd, SOL_SOCKET, SO_PASSCRED, true);
	int error = in_private_table(send_probe, &handle);
	sys_call(SYS_recvmsg, fd, &message, MSG_DONTWAIT | MSG_PEEK);
	sys_set_int_option(fd, SOL_SOCKET, SO_PASSCRED, false);
	memcpy(&sender, CMSG_DATA(&control.header), sizeof(sender));
	return error ? error : sender.pid == sys_call(SYS_getpid) ? 0 : -EADDRINUSE;
}

struct new_file {
	int directory;
	char name[sizeof("bell-") + 2 * sizeof(uint64_t)];
};

static int open_and_unlink(void *argument)
{
	const struct new_file *file = argument;
	int handle = meeting_open_to_all(file->directory, file->name);

	sys_call(SYS_unlinkat, file->directory, file->name, 0);
	return handle;
}

int bell_line_make_handle(int fd, int directory)
{
	struct new_file file = {.directory = directory};
	uint64_t number = 0;

	sys_call(SYS_getrandom, &number, sizeof(number), 0);
	(void)snprintf(file.name, sizeof(file.name), "bell-%016" PRIx64, number);
	int error = meeting_bind(fd, directory, file.name);
	int handle = error ? error : in_private_table(open_and_unlink, &file);

	error = handle < 0 ? 0 : check_leads_to(handle, fd);
	if (error)
		meeting_close_private(handle);
	return error ? error : handle;
}

static int connect_through(void *handle)
{
	struct meeting_place place = meeting_file(*(int *)handle, NULL);
	int fd = bell_socket_take();
	int error = fd < 0 ? fd : meeting_call(fd, &place);

	if (error)
		own_fd_close(fd);
	return error ? error : fd;
}

static int close_line(void *line)
{
	own_fd_close(((struct bell_line *)line)->fd);
	heap_give(line);
	return 0;
}

static bool leads_to_same_file(const struct bell_line *a, const struct bell_line *b)
{
	return a->device == b->device && a->inode == b->inode;
}

static bool has_room_for(const struct bell_line *wanted)
{
	struct rlimit limit = {0};

	list_each(line, &shared_lines, struct bell_line, link)
		if (leads_to_same_file(line, wanted))
			return true;
	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	return line_count < limit.rlim_cur / DESCRIPTOR_SHARE;
}

int bell_line_open(int handle, struct bell_line **line)
{
	struct socket_file file;

	/* A socket that has a name may be some service's, at which a peer must not aim us. */
	if (!meeting_describe(handle, &file) || file.has_name)
		return -EPROTO;
	struct bell_line wanted = {.users = 1, .device = file.device, .inode = file.inode};
	if (!has_room_for(&wanted))
		return -EMFILE;
	*line = heap_take(sizeof(wanted));
	wanted.fd = *line ? in_programs_table(connect_through, &handle) : -ENOMEM;
	if (wanted.fd < 0) {
		heap_give(*line);
		*line = NULL;
		return wanted.fd;
	}
	**line = wanted;
	line_count++;
	return 0;
}

struct bell_line *bell_line_share(struct bell_line *line, uint64_t name)
{
	INVARIANT(line->users == 1 && !line->link.list);
	list_each(known, &shared_lines, struct bell_line, link)
		if (known->name == name && leads_to_same_file(known, line)) {
			bell_line_put(line);
			known->users++;
			return known;
		}
	line->name = name;
	list_append(&shared_lines, &line->link);
	return line;
}

void bell_line_put(struct bell_line *line)
{
	if (!line || --line->users)
		return;
	list_remove(&line->link);
	in_programs_table(close_line, line);
	line_count--;
}

void bell_lines_forget_in_child(void)
{
	shared_lines = (struct list){0};
	line_count = 0;
	for (size_t i = 0; i < STOCK_LIMIT; i++)
		stock[i] = 0;
}
