#include "transport/shm/meeting.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "base/sys.h"
#include "transport/shm/foreign.h"
#include "transport/shm/socket_owner.h"
#include "wait/service.h"

#define THREAD_NAME_BYTES 32

union descriptor_message {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

struct meeting_place meeting_abstract(const char *format, ...)
{
	struct meeting_place place = {.address.sun_family = AF_UNIX};
	char *name = place.address.sun_path + 1;
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(name, sizeof(place.address.sun_path) - 1, format, arguments);
	va_end(arguments);
	place.length = (socklen_t)(name + strlen(name) - (char *)&place.address);
	return place;
}

/* "PID/task/TID", as the mounted /proc numbers them. */
static int name_this_thread(void *name)
{
	return (int)sys_call(SYS_readlinkat, AT_FDCWD, "/proc/thread-self", name,
			     THREAD_NAME_BYTES - 1);
}

struct meeting_place meeting_file(int fd, const char *name)
{
	struct meeting_place place = {.address.sun_family = AF_UNIX,
				      .length = sizeof(place.address)};
	char thread[THREAD_NAME_BYTES] = "";

	in_private_table(name_this_thread, thread);
	(void)snprintf(place.address.sun_path, sizeof(place.address.sun_path), "/proc/%s/fd/%d%s%s",
		       thread, fd, name ? "/" : "", name ? name : "");
	return place;
}

int meeting_open(const struct meeting_place *place)
{
	int fd = own_fd(sys_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));

	if (fd < 0 || !place)
		return fd;
	int error = (int)sys_call(SYS_bind, fd, &place->address, place->length);
	if (!error)
		return fd;
	own_fd_close(fd);
	return error;
}

bool meeting_describe(int fd, struct socket_file *file)
{
	struct statx facts = {0};

	sys_call(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_BASIC_STATS, &facts);
	*file = (struct socket_file){
		.device = (uint64_t)facts.stx_dev_major << 32 | facts.stx_dev_minor,
		.inode = facts.stx_ino,
		.changed_at = (uint64_t)facts.stx_ctime.tv_sec * SECOND + facts.stx_ctime.tv_nsec,
		.user = facts.stx_uid,
		.has_name = facts.stx_nlink,
	};
	return S_ISSOCK(facts.stx_mode);
}

int meeting_find_file(int directory, const char *name, struct socket_file *file)
{
	int handle =
		own_fd((int)sys_call(SYS_openat, directory, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));

	if (handle < 0 || meeting_describe(handle, file))
		return handle;
	own_fd_close(handle);
	return -ENOTSOCK;
}

int meeting_bind(int fd, int directory, const char *name)
{
	struct meeting_place place = meeting_file(directory, name);

	return (int)sys_call(SYS_bind, fd, &place.address, place.length);
}

/* By name, chmod() would follow a link that somebody had put in the file's place. */
int meeting_open_to_all(int directory, const char *name)
{
	struct socket_file file;
	int handle = meeting_find_file(directory, name, &file);

	if (handle < 0)
		return handle;
	struct meeting_place place = meeting_file(handle, NULL);
	int error = (int)sys_call(SYS_fchmodat, AT_FDCWD, place.address.sun_path, DEFFILEMODE);
	if (error)
		own_fd_close(handle);
	return error ? error : handle;
}

static int close_number(void *fd)
{
	own_fd_close(*(int *)fd);
	return 0;
}

void meeting_close_private(int fd)
{
	in_private_table(close_number, &fd);
}

int meeting_call(int fd, const struct meeting_place *place)
{
	return (int)sys_call(SYS_connect, fd, &place->address, place->length);
}

int meeting_accept(int listener)
{
	int fd = (int)sys_call(SYS_accept4, listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

	return fd == -ECONNABORTED ? -EAGAIN : own_fd(fd);
}

void meeting_close(int *fd)
{
	if (*fd < 0)
		return;
	service_unwatch(*fd);
	foreign_close_socket(*fd);
	*fd = -1;
}

int meeting_is_with_owner(int fd, const struct address *local, const struct address *remote)
{
	struct socket_owner owner;
	uid_t user;
	int error = tcp_socket_owner(local, remote, &owner);

	return error ? error : unix_peer_user(fd, &user) == 0 && user == owner.user;
}

int meeting_send(int fd, const void *message, size_t size, int attached)
{
	struct iovec part = {(void *)message, size};
	struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1};
	union descriptor_message control = {.bytes = {0}};

	if (attached >= 0) {
		control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
						  .cmsg_level = SOL_SOCKET,
						  .cmsg_type = SCM_RIGHTS};
		memcpy(CMSG_DATA(&control.header), &attached, sizeof(int));
		header.msg_control = &control;
		header.msg_controllen = sizeof(control);
	}
	long result = sys_call(SYS_sendmsg, fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
	if (result == -EAGAIN)
		return -ENOBUFS;
	return result == -EPIPE ? -ECONNRESET : result < 0 ? (int)result : 0;
}

/*
 * Taking a message drops its descriptors, and the last close of one can take any time. So it is
 * first only looked at, and stays queued for meeting_close() unless we then hold all that it has.
 */
int meeting_receive(int fd, void *message, size_t size, int *attached)
{
	union descriptor_message control = {.bytes = {0}};
	struct iovec part = {message, size};
	struct msghdr header = {.msg_iov = &part,
				.msg_iovlen = 1,
				.msg_control = &control,
				.msg_controllen = attached ? CMSG_LEN(sizeof(int)) : 0};
	long length =
		sys_call(SYS_recvmsg, fd, &header, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (attached)
		*attached = -1;
	if (attached && control.header.cmsg_type == SCM_RIGHTS)
		memcpy(attached, CMSG_DATA(&control.header), sizeof(int));
	if (length <= 0)
		return length ? (int)length : -ECONNRESET;
	if (header.msg_flags & MSG_CTRUNC)
		return attached && *attached < 0 ? -EMFILE : -EPROTO;
	sys_recv(fd, NULL, 0, MSG_DONTWAIT);
	return (size_t)length == size && !(header.msg_flags & MSG_TRUNC) ? 0 : -EPROTO;
}
