#include "transport/shm/bell_line.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/own_fd.h"
#include "transport/shm/meeting.h"

/* Lines take at most one in this many of the descriptors that the process may have. */
#define DESCRIPTOR_SHARE 8

static struct list shared_lines;
static size_t line_count;

static int connect_through(int handle)
{
	struct meeting_place place = meeting_file(handle, NULL);
	int fd = own_fd(sys_socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
	int error = fd < 0 ? fd : meeting_call(fd, &place);

	if (!error)
		return fd;
	own_fd_close(fd);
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
	int probe = connect_through(handle);

	if (probe < 0)
		return probe;
	sys_set_int_option(fd, SOL_SOCKET, SO_PASSCRED, true);
	sys_send(probe, NULL, 0, MSG_DONTWAIT);
	own_fd_close(probe);
	sys_call(SYS_recvmsg, fd, &message, MSG_DONTWAIT | MSG_PEEK);
	sys_set_int_option(fd, SOL_SOCKET, SO_PASSCRED, false);
	memcpy(&sender, CMSG_DATA(&control.header), sizeof(sender));
	return sender.pid == sys_call(SYS_getpid) ? 0 : -EADDRINUSE;
}

int bell_line_make_handle(int fd, int directory, int *handle)
{
	char name[sizeof("bell-") + 2 * sizeof(uint64_t)];
	uint64_t number = 0;

	sys_call(SYS_getrandom, &number, sizeof(number), 0);
	(void)snprintf(name, sizeof(name), "bell-%016" PRIx64, number);
	*handle = meeting_bind_file(fd, directory, name);
	if (*handle < 0)
		return *handle;
	sys_call(SYS_unlinkat, directory, name, 0);
	int error = check_leads_to(*handle, fd);
	if (error)
		own_fd_close(*handle);
	return error;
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
	getrlimit(RLIMIT_NOFILE, &limit);
	return line_count < limit.rlim_cur / DESCRIPTOR_SHARE;
}

int bell_line_open(int handle, struct bell_line **line)
{
	struct socket_file file;

	/* A socket that has a name may be some service's, at which a peer must not aim us. */
	if (!meeting_describe(handle, &file) || file.has_name)
		return -EPROTO;
	struct bell_line wanted = {.users = 1, .device = file.device, .inode = file.inode};
	wanted.fd = has_room_for(&wanted) ? connect_through(handle) : -EMFILE;
	if (wanted.fd < 0)
		return wanted.fd;
	*line = malloc(sizeof(wanted));
	if (!*line) {
		own_fd_close(wanted.fd);
		return -ENOMEM;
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
	own_fd_close(line->fd);
	free(line);
	line_count--;
}

void bell_lines_forget_in_child(void)
{
	shared_lines = (struct list){0};
	line_count = 0;
}
