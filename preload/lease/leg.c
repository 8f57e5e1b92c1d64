#include "lease/leg.h"

#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include "base/text.h"

#define KEEPALIVE_IDLE_SECONDS 60
/* From the kernel's tcp_states.h, which is not among its public headers. */
#define STATE_ESTABLISHED 1
#define STATE_CLOSE_WAIT 8

static ssize_t transfer(long call, int fd, struct io *io, size_t limit, int flags)
{
	/* All of them at once: a short read would tell the program that nothing is left. */
	struct iovec parts[size_min(io->parts, IOV_MAX) + 1];
	struct msghdr message = {.msg_iov = parts,
				 .msg_iovlen =
					 io_describe(io, limit, parts, ARRAY_SIZE(parts) - 1)};
	ssize_t size = sys_call(call, fd, &message, flags | MSG_DONTWAIT);

	if (size > 0)
		io_skip(io, (size_t)size);
	return size;
}

ssize_t leg_send(int fd, struct io *io, int flags)
{
	return transfer(SYS_sendmsg, fd, io, SIZE_MAX,
			(flags & (MSG_MORE | MSG_EOR)) | MSG_NOSIGNAL);
}

ssize_t leg_recv(int fd, struct io *io, size_t limit, int flags)
{
	return transfer(SYS_recvmsg, fd, io, limit, flags & (MSG_PEEK | MSG_TRUNC));
}

static size_t queue_length(int fd, unsigned long request)
{
	int bytes = 0;

	sys_call(SYS_ioctl, fd, request, &bytes);
	return bytes > 0 ? (size_t)bytes : 0;
}

size_t leg_unread(int fd)
{
	return queue_length(fd, SIOCINQ);
}

size_t leg_unacknowledged(int fd)
{
	return queue_length(fd, SIOCOUTQ);
}

size_t leg_send_buffer(int fd)
{
	int bytes = sys_get_int_option(fd, SOL_SOCKET, SO_SNDBUF);

	return bytes > 0 ? (size_t)bytes : 0;
}

size_t leg_sure_capacity(int fd)
{
	int bytes = sys_get_int_option(fd, SOL_SOCKET, SO_RCVBUF);

	return bytes > 0 ? (size_t)bytes / 4 : 0;
}

static struct tcp_info info_of(int fd)
{
	struct tcp_info info = {0};

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return info;
}

bool leg_is_established(int fd)
{
	return info_of(fd).tcpi_state == STATE_ESTABLISHED;
}

/* Each total is two readings, which only fit together if no segment came between them. */
bool leg_has_sent(int fd, uint64_t bytes, bool connected_here)
{
	uint64_t acknowledged = info_of(fd).tcpi_bytes_acked, before;
	size_t queued;

	do {
		before = acknowledged;
		queued = leg_unacknowledged(fd);
		acknowledged = info_of(fd).tcpi_bytes_acked;
	} while (acknowledged != before);
	/* The kernel counts the SYN of the end that connected. */
	return acknowledged + queued == bytes + connected_here;
}

bool leg_has_received(int fd, uint64_t bytes)
{
	struct tcp_info info = info_of(fd);
	uint64_t before;
	size_t unread;

	do {
		before = info.tcpi_bytes_received;
		unread = leg_unread(fd);
		info = info_of(fd);
	} while (info.tcpi_bytes_received != before);
	return before - unread == bytes + (info.tcpi_state == STATE_CLOSE_WAIT);
}

void leg_push(int fd)
{
	if (!queue_length(fd, SIOCOUTQNSD))
		return;
	int no_delay = sys_get_int_option(fd, IPPROTO_TCP, TCP_NODELAY);
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NODELAY, no_delay > 0);
}

void leg_make_room(int fd, size_t bytes)
{
	/* The kernel doubles what it is given, which covers its own overhead. */
	size_t wanted = size_min(leg_unacknowledged(fd) + bytes, INT_MAX / 2);
	size_t before = leg_send_buffer(fd);

	/* Unsent bytes past this mark would be refused whatever the buffer's size. */
	if (sys_get_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT) > 0)
		sys_set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0);
	if (2 * wanted <= before ||
	    !sys_set_int_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, (int)wanted))
		return;
	/* Asking for more than the limit would shrink a buffer that has grown past it. */
	if (2 * (size_t)text_file_number("/proc/sys/net/core/wmem_max", INT_MAX) > before)
		sys_set_int_option(fd, SOL_SOCKET, SO_SNDBUF, (int)wanted);
}

void leg_take_in(int fd, size_t bytes)
{
	int wanted = (int)size_min(2 * bytes, INT_MAX / 2);
	int low_water = sys_get_int_option(fd, SOL_SOCKET, SO_RCVLOWAT);

	/* The kernel makes room for a low-water mark, and past the limit on SO_RCVBUF too. */
	sys_set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, wanted);
	sys_set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, low_water);
	if (sys_get_int_option(fd, SOL_SOCKET, SO_RCVBUF) < wanted)
		sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUF, wanted);
}

void leg_reset(int fd)
{
	struct sockaddr nowhere = {.sa_family = AF_UNSPEC};

	sys_call(SYS_connect, fd, &nowhere, sizeof(nowhere));
	/* This fails, yet makes later calls give end of file and EPIPE instead of ENOTCONN. */
	sys_call(SYS_shutdown, fd, SHUT_RDWR);
}

void leg_prevent_reset(int fd)
{
	sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){0}, sizeof(struct linger));
	sys_recv(fd, NULL, INT_MAX, MSG_DONTWAIT | MSG_TRUNC);
}

void leg_set_aborting(int fd, struct leg_options *options, bool on)
{
	static const struct linger at_once = {.l_onoff = true};

	if (on == options->aborts)
		return;
	options->aborts = on;
	if (on)
		sys_getsockopt(fd, SOL_SOCKET, SO_LINGER, &options->linger,
			       sizeof(options->linger));
	sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, on ? &at_once : &options->linger,
		       sizeof(at_once));
}

void leg_set_keepalive(int fd, struct leg_options *options, bool on)
{
	if (on == options->keeps_alive || (on && sys_get_int_option(fd, SOL_SOCKET, SO_KEEPALIVE)))
		return;
	options->keeps_alive = on;
	if (on)
		options->keepalive_idle = sys_get_int_option(fd, IPPROTO_TCP, TCP_KEEPIDLE);
	sys_set_int_option(fd, IPPROTO_TCP, TCP_KEEPIDLE,
			   on ? KEEPALIVE_IDLE_SECONDS : options->keepalive_idle);
	sys_set_int_option(fd, SOL_SOCKET, SO_KEEPALIVE, on);
}

void leg_reveal_options(int fd, struct leg_options *options)
{
	options->aborted = options->aborts;
	leg_set_aborting(fd, options, false);
	leg_set_keepalive(fd, options, false);
}

void leg_cover_options(int fd, struct leg_options *options, bool keeps_alive)
{
	leg_set_aborting(fd, options, options->aborted);
	leg_set_keepalive(fd, options, keeps_alive);
}
