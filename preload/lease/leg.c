#include "lease/leg.h"

#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include "base/clock.h"
#include "peer/syn_secret.h"

/* Any user may enlarge a send buffer to take this much, with the kernel's default limits. */
#define ANY_LEG_TAKES ((size_t)256 * 1024)
/* One probe may be lost by chance. */
#define UNANSWERED_PROBES 2
/* Linux 5.14 and later tell by this option whether the program has set SO_SNDBUF. */
#define OPTION_BUFFER_LOCK 72
#define SEND_BUFFER_IS_LOCKED 1
#define KERNELS_FLAGS (MSG_MORE | MSG_EOR | MSG_OOB | MSG_ZEROCOPY)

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

ssize_t leg_send(struct leg *leg, struct io *io, int flags)
{
	ssize_t size = transfer(SYS_sendmsg, leg->fd, io, SIZE_MAX,
				(flags & KERNELS_FLAGS) | MSG_NOSIGNAL);

	if (size > 0)
		leg->sent += (size_t)size;
	return size;
}

ssize_t leg_recv(struct leg *leg, struct io *io, size_t limit, int flags)
{
	ssize_t size = transfer(SYS_recvmsg, leg->fd, io, limit, flags & (MSG_PEEK | MSG_TRUNC));

	if (size > 0 && !(flags & MSG_PEEK))
		leg->received += (size_t)size;
	return size;
}

ssize_t leg_resend(struct leg *leg, const void *bytes, size_t size)
{
	ssize_t sent = sys_send(leg->fd, bytes, size, MSG_DONTWAIT);

	if (sent > 0)
		leg->sent += (size_t)sent;
	return sent;
}

size_t leg_skip(struct leg *leg, size_t limit)
{
	/* An empty leg is not read, which would use up an error that is the program's. */
	ssize_t size =
		leg_unread(leg->fd) ? sys_recv(leg->fd, NULL, limit, MSG_DONTWAIT | MSG_TRUNC) : 0;

	if (size <= 0)
		return 0;
	leg->received += (size_t)size;
	return (size_t)size;
}

int leg_take_error(struct leg *leg)
{
	int error = leg->error;

	leg->error = 0;
	if (error)
		sys_get_int_option(leg->fd, SOL_SOCKET, SO_ERROR);
	return -error;
}

static size_t queue_length(int fd, unsigned long request)
{
	int bytes = 0;

	sys_call(SYS_ioctl, fd, request, &bytes);
	return bytes > 0 ? (size_t)bytes : 0;
}

uint32_t leg_poll(const struct leg *leg, uint32_t events)
{
	uint32_t found = sys_poll_now(leg->fd, events);

	if (found & POLLERR && leg->syn_secret &&
	    syn_secret_had_only_stamps(leg->syn_secret, leg->fd))
		found &= ~(uint32_t)POLLERR;
	return found;
}

size_t leg_unread(int fd)
{
	return queue_length(fd, SIOCINQ);
}

size_t leg_unacknowledged(int fd)
{
	return queue_length(fd, SIOCOUTQ);
}

bool leg_is_at_mark(int fd)
{
	return queue_length(fd, SIOCATMARK);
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

bool leg_was_ended_early(const struct leg *leg)
{
	struct tcp_info info = info_of(leg->fd);

	/* The kernel counts a FIN as a byte, and the SYN of the end that connected. */
	return info.tcpi_bytes_received == leg->received + leg_unread(leg->fd) + 1 &&
	       info.tcpi_bytes_acked - leg->connected_here < leg->sent;
}

bool leg_is_cut_off(int fd)
{
	struct tcp_info info = info_of(fd);

	return info.tcpi_probes >= UNANSWERED_PROBES || info.tcpi_retransmits > UNANSWERED_PROBES;
}

bool leg_is_in_transit(int fd)
{
	struct tcp_info info = info_of(fd);

	return info.tcpi_unacked && !info.tcpi_retransmits;
}

bool leg_has_answered(int fd, uint64_t period)
{
	return info_of(fd).tcpi_last_ack_recv * MILLISECOND < period;
}

size_t leg_sure_room(int fd)
{
	/* The kernel calls a socket writable only while a third of its buffer is free. */
	size_t room = leg_send_buffer(fd) / 2;
	int locks = sys_get_int_option(fd, SOL_SOCKET, OPTION_BUFFER_LOCK);

	return room > ANY_LEG_TAKES || (locks > 0 && locks & SEND_BUFFER_IS_LOCKED) ? room
										    : ANY_LEG_TAKES;
}

static bool agrees(_Atomic uint64_t *offset, bool *is_stale, uint64_t kernels)
{
	if (*is_stale)
		*offset = kernels;
	*is_stale = false;
	return kernels == *offset;
}

/* Each total is two readings, which only fit together if no segment came between them. */
bool leg_has_sent(struct leg *leg)
{
	struct tcp_info info = info_of(leg->fd);
	uint64_t before = UINT64_MAX;
	size_t queued = 0;

	while ((info.tcpi_unacked || info.tcpi_notsent_bytes || queued) &&
	       info.tcpi_bytes_acked != before) {
		before = info.tcpi_bytes_acked;
		queued = leg_unacknowledged(leg->fd);
		info = info_of(leg->fd);
	}
	/* The kernel counts the SYN of the end that connected. */
	return agrees(&leg->sent, &leg->sent_is_stale,
		      info.tcpi_bytes_acked + queued - leg->connected_here);
}

bool leg_has_received(struct leg *leg, bool has_other_readers)
{
	int fd = leg->fd;
	struct tcp_info info = info_of(fd);
	uint64_t before = leg->received;
	size_t unread = 0;

	while (info.tcpi_bytes_received != before) {
		before = info.tcpi_bytes_received;
		unread = leg_unread(fd);
		info = info_of(fd);
	}

	/* The kernel counts a FIN as a byte, and after a reset does not say whether one came. */
	uint64_t total = before - unread;

	total -=
		info.tcpi_state > STATE_CLOSE || (info.tcpi_state == STATE_CLOSE &&
						  !has_other_readers && total == leg->received + 1);
	return agrees(&leg->received, &leg->received_is_stale, total);
}

void leg_push(int fd)
{
	if (!info_of(fd).tcpi_notsent_bytes)
		return;
	int no_delay = sys_get_int_option(fd, IPPROTO_TCP, TCP_NODELAY);
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NODELAY, no_delay > 0);
}

void leg_acknowledge(int fd)
{
	/* An even value sends what is due, and then goes back to delaying. */
	sys_set_int_option(fd, IPPROTO_TCP, TCP_QUICKACK, 2);
}

/* The kernel doubles what it is given, which covers its own overhead. */
static void set_send_buffer(int fd, size_t bytes)
{
	int half = (int)size_min(bytes / 2, INT_MAX / 2);

	if (sys_set_int_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, half))
		sys_set_int_option(fd, SOL_SOCKET, SO_SNDBUF, half);
}

struct leg_room leg_make_room(int fd, size_t bytes)
{
	const struct leg_room before = {leg_send_buffer(fd),
					sys_get_int_option(fd, SOL_SOCKET, OPTION_BUFFER_LOCK),
					sys_get_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT)};
	size_t wanted = 2 * (leg_unacknowledged(fd) + bytes);

	/* Unsent bytes past this mark, or the host's, are refused whatever the buffer's size. */
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
	/* Asking for more than net.core.wmem_max would shrink a buffer that has grown past it. */
	if (wanted > before.send_buffer && before.send_buffer <= 2 * ANY_LEG_TAKES)
		set_send_buffer(fd, wanted);
	return before;
}

void leg_restore_room(int fd, const struct leg_room *before)
{
	sys_set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, before->notsent_lowat);
	/* An older kernel cannot be told to tune the buffer again, so there it stays large. */
	if (before->locks < 0 || leg_send_buffer(fd) == before->send_buffer)
		return;
	set_send_buffer(fd, before->send_buffer);
	sys_set_int_option(fd, SOL_SOCKET, OPTION_BUFFER_LOCK, before->locks);
}

void leg_tune_receive_buffer(int fd, size_t bytes)
{
	int low_water = sys_get_int_option(fd, SOL_SOCKET, SO_RCVLOWAT);

	/* The kernel makes room for a low-water mark, as far as net.ipv4.tcp_rmem allows. */
	sys_set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, (int)size_min(bytes, INT_MAX / 2));
	sys_set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, low_water);
}

void leg_take_in(int fd, size_t bytes)
{
	int wanted = (int)size_min(2 * bytes, INT_MAX / 2);

	leg_tune_receive_buffer(fd, (size_t)wanted);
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

void leg_set_aborting(struct leg *leg, bool on)
{
	static const struct linger at_once = {.l_onoff = true};
	struct leg_options *options = &leg->options;

	if (on == options->aborts)
		return;
	options->aborts = on;
	if (on)
		sys_getsockopt(leg->fd, SOL_SOCKET, SO_LINGER, &options->linger,
			       sizeof(options->linger));
	sys_setsockopt(leg->fd, SOL_SOCKET, SO_LINGER, on ? &at_once : &options->linger,
		       sizeof(at_once));
}

bool leg_would_abort(const struct leg *leg)
{
	struct linger linger = leg->options.linger;

	if (!leg->options.aborts)
		sys_getsockopt(leg->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	return linger.l_onoff && !linger.l_linger;
}

#define THEIRS (-1)

/* In seconds. Probing fast never gives up by itself: the lease leaves, and TCP goes on trying. */
static const struct {
	int level, name, slow, fast;
} keepalive_options[KEEPALIVE_OPTION_COUNT] = {
	{SOL_SOCKET, SO_KEEPALIVE, true, true},
	{IPPROTO_TCP, TCP_KEEPCNT, THEIRS, 127},
	{IPPROTO_TCP, TCP_KEEPINTVL, THEIRS, 1},
	/* With this set, the kernel would give up at the first probe that is lost. */
	{IPPROTO_TCP, TCP_USER_TIMEOUT, 0, 0},
	{IPPROTO_TCP, TCP_KEEPIDLE, 60, 2},
};

static int keepalive_value(const struct leg_options *options, size_t index)
{
	bool has_their_own = options->keepalive_values[0];
	int value = THEIRS;

	if (options->keepalive == KEEPALIVE_FAST)
		value = keepalive_options[index].fast;
	else if (options->keepalive == KEEPALIVE_SLOW && !has_their_own)
		value = keepalive_options[index].slow;
	return value == THEIRS ? options->keepalive_values[index] : value;
}

void leg_set_keepalive(struct leg *leg, enum keepalive keepalive)
{
	struct leg_options *options = &leg->options;

	if (keepalive == options->keepalive)
		return;
	for (size_t i = 0; options->keepalive == KEEPALIVE_THEIRS && i < KEEPALIVE_OPTION_COUNT;
	     i++)
		options->keepalive_values[i] = sys_get_int_option(
			leg->fd, keepalive_options[i].level, keepalive_options[i].name);

	const struct leg_options before = *options;
	options->keepalive = keepalive;
	for (size_t i = 0; i < KEEPALIVE_OPTION_COUNT; i++)
		if (keepalive_value(options, i) != keepalive_value(&before, i))
			sys_set_int_option(leg->fd, keepalive_options[i].level,
					   keepalive_options[i].name, keepalive_value(options, i));
}

struct leg_options leg_reveal_options(struct leg *leg)
{
	const struct leg_options ours = leg->options;

	leg_set_aborting(leg, false);
	leg_set_keepalive(leg, KEEPALIVE_THEIRS);
	return ours;
}

void leg_cover_options(struct leg *leg, const struct leg_options *ours)
{
	leg_set_aborting(leg, ours->aborts);
	leg_set_keepalive(leg, ours->keepalive);
}
