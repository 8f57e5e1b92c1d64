#include "peer/witness.h"

#include <linux/net_tstamp.h>
#include <linux/tcp.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/io.h"
#include "base/text.h"
#include "core/directory.h"
#include "core/sandbox/sandbox.h"
#include "wait/own_errors.h"

#define STATE_ESTABLISHED 1
#define STATE_CLOSED 7
#define TRIES_AT_FIRST 4
#define TRIES_WHEN_BUSY 256
#define STAMPED_PARTS 32
/* Each device on a packet's path may add a stamp while we look. */
#define LOOKS 8

/* A marked SYN is back in the usual range after this many routers, as on its way off the host. */
#define USUAL_HOP_LIMIT 64
#define MARKED_HOP_LIMIT 72
#define FEWEST_RANDOM_PORTS 1024

/* A mark and a stamp cost microseconds, and most connections never need them. */
#define WATCH_INTERVAL MILLISECOND
#define WATCH_BURST 256

/* The kernel's tick and ours may each round the other way. */
#define CLOCK_SLACK 2

static bool is_needed(void)
{
	return directory_is_in_use() && sandbox_allows(NEED_SHM | NEED_DIRECTORY);
}

static bool read_info(int fd, struct tcp_info *info)
{
	*info = (struct tcp_info){0};
	return sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, sizeof(*info)) == 0;
}

/* The program may have asked for more than we need. */
void witness_listen(int listener)
{
	if (is_needed() && sys_get_int_option(listener, IPPROTO_TCP, TCP_SAVE_SYN) == 0)
		sys_set_int_option(listener, IPPROTO_TCP, TCP_SAVE_SYN, true);
}

static bool take_turn(uint64_t now)
{
	/* Relaxed: threads that race get a turn too many. */
	static _Atomic uint64_t spent_until;
	uint64_t until = atomic_load_explicit(&spent_until, memory_order_relaxed);

	if (until > now + WATCH_BURST * WATCH_INTERVAL)
		return false;
	atomic_store_explicit(&spent_until, (until > now ? until : now) + WATCH_INTERVAL,
			      memory_order_relaxed);
	return true;
}

struct option_name {
	int level, name;
};

static struct option_name hop_limit_towards(const struct address *peer)
{
	return address_is_v4(peer) ? (struct option_name){IPPROTO_IP, IP_TTL}
				   : (struct option_name){IPPROTO_IPV6, IPV6_UNICAST_HOPS};
}

static bool mark(int fd, const struct address *peer)
{
	struct option_name option = hop_limit_towards(peer);
	struct address bound;

	return address_of_local_end(&bound, fd) && !bound.port &&
	       sys_get_int_option(fd, option.level, option.name) == USUAL_HOP_LIMIT &&
	       sys_set_int_option(fd, option.level, option.name, MARKED_HOP_LIMIT) == 0;
}

void witness_begin_connect(struct witness *witness, int fd, const struct address *peer)
{
	struct tcp_info info;

	/* Programs call connect() again to learn how the first call went. */
	if (!is_needed() ||
	    (witness->connected_at && read_info(fd, &info) && info.tcpi_state != STATE_CLOSED))
		return;
	bool watches = take_turn(clock_now());

	own_errors_are_possible = true;
	lock_acquire(&witness->lock);
	witness->is_marked = witness->must_unmark = watches && mark(fd, peer);
	witness->has_numbers = witness->awaits_stamp = false;
	witness->stamp_tries = watches && !witness->is_stopped ? TRIES_AT_FIRST : 0;
	witness->connected_at = clock_now();
	lock_release(&witness->lock);
}

void witness_end_connect(struct witness *witness, int fd, const struct address *peer)
{
	struct option_name option = hop_limit_towards(peer);

	lock_acquire(&witness->lock);
	if (witness->must_unmark)
		sys_set_int_option(fd, option.level, option.name, -1);
	witness->must_unmark = false;
	lock_release(&witness->lock);
}

/* With the lock. A packet is stamped again by each device, and at each retransmission. */
static void collect_stamps(struct witness *witness, int fd)
{
	uint8_t headers[PACKET_HEADER_BYTES] = {0};
	struct iovec part = {headers, sizeof(headers)};
	struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
	struct packet packet;
	long size;

	while (witness->owns_error_queue &&
	       (size = sys_call(SYS_recvmsg, fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT)) >= 0) {
		if (!witness->awaits_stamp || !packet_parse(&packet, headers, (size_t)size))
			continue;
		/* IPv4 numbers a socket's packets in turn, and IPv6 gives them all one label. */
		witness->label = packet.is_v4 ? (uint16_t)(packet.label - witness->segments_before)
					      : packet.label;
		witness->sequence = packet.sequence - witness->bytes_before;
		witness->has_numbers = true;
		witness->awaits_stamp = false;
	}
}

/* With nothing in flight, one segment leaves at once, and we know what went before it. */
static bool would_send_at_once(const struct tcp_info *info)
{
	return info->tcpi_state == STATE_ESTABLISHED && !info->tcpi_unacked &&
	       !info->tcpi_notsent_bytes && info->tcpi_snd_mss;
}

/* With the lock. A longer message is cut at a full segment, which holds nothing after it back. */
static ssize_t send_stamped(struct witness *witness, int fd, struct io *io, int flags)
{
	const uint32_t request = SOF_TIMESTAMPING_TX_SCHED;
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(request))];
	} control = {.bytes = {0}};
	struct iovec parts[STAMPED_PARTS];
	struct tcp_info info;

	collect_stamps(witness, fd);
	if (!read_info(fd, &info) || !would_send_at_once(&info))
		return 0;
	struct msghdr message = {
		.msg_iov = parts,
		.msg_iovlen = io_describe(io, info.tcpi_snd_mss, parts, ARRAY_SIZE(parts)),
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	if (message.msg_iovlen == ARRAY_SIZE(parts))
		return 0;
	control.header = (struct cmsghdr){CMSG_LEN(sizeof(request)), SOL_SOCKET, SO_TIMESTAMPING};
	memcpy(CMSG_DATA(&control.header), &request, sizeof(request));
	witness->owns_error_queue = true;
	ssize_t size = sys_call(SYS_sendmsg, fd, &message, flags | MSG_DONTWAIT | MSG_NOSIGNAL);
	if (size <= 0)
		return size == -ECONNRESET || size == -ETIMEDOUT ? size : 0;

	/* The SYN counts as one byte. */
	witness->bytes_before = (uint32_t)info.tcpi_bytes_acked;
	witness->segments_before = info.tcpi_segs_out;
	witness->awaits_stamp = true;
	/* An acknowledgement that went first spoils the count, so then another send is stamped. */
	if (read_info(fd, &info) && info.tcpi_segs_out == witness->segments_before + 1)
		witness->stamp_tries = 0;
	collect_stamps(witness, fd);
	io_skip(io, (size_t)size);
	return size;
}

ssize_t witness_send(struct witness *witness, int fd, struct io *io, int flags)
{
	ssize_t size = 0;

	if (!io->left || flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE))
		return 0;
	lock_acquire(&witness->lock);
	if (witness->stamp_tries) {
		witness->stamp_tries--;
		size = send_stamped(witness, fd, io, flags);
	}
	lock_release(&witness->lock);
	return size;
}

bool witness_clear_errors(struct witness *witness, int fd)
{
	if (!witness->owns_error_queue)
		return false;
	lock_acquire(&witness->lock);
	collect_stamps(witness, fd);
	lock_release(&witness->lock);
	return true;
}

bool witness_had_only_stamps(struct witness *witness, int fd)
{
	for (int look = 0; look < LOOKS && witness_clear_errors(witness, fd); look++)
		if (!(sys_poll_now(fd, 0) & POLLERR))
			return true;
	return false;
}

void witness_stop(struct witness *witness, int fd)
{
	lock_acquire(&witness->lock);
	collect_stamps(witness, fd);
	witness->is_stopped = true;
	witness->owns_error_queue = false;
	witness->stamp_tries = 0;
	lock_release(&witness->lock);
}

void witness_ask(struct witness *witness, bool doubt)
{
	lock_acquire(&witness->lock);
	if (witness->connected_at && !witness->is_stopped && (doubt || !witness->has_numbers))
		witness->stamp_tries = TRIES_WHEN_BUSY;
	lock_release(&witness->lock);
}

bool witness_give_syn(struct witness *witness, void *value, socklen_t *length, int *result)
{
	lock_acquire(&witness->lock);
	bool gives = witness->syn_bytes && !witness->syn_was_given && value && length;
	if (gives) {
		witness->syn_was_given = *length >= witness->syn_bytes;
		if (witness->syn_was_given)
			memcpy(value, witness->syn, witness->syn_bytes);
		*length = witness->syn_bytes;
		*result = witness->syn_was_given ? 0 : -EINVAL;
	}
	lock_release(&witness->lock);
	return gives;
}

/* A little before the SYN's timestamp: the socket's clock ticks with ours, from a random start. */
static uint32_t clock_at(int fd, uint64_t time)
{
	uint32_t ticks = 0;
	uint64_t before, after = clock_now();

	do {
		before = after;
		sys_getsockopt(fd, IPPROTO_TCP, TCP_TIMESTAMP, &ticks, sizeof(ticks));
		after = clock_now();
	} while (after - before > MILLISECOND);
	return ticks - (uint32_t)((after - time) / MILLISECOND) - CLOCK_SLACK;
}

/* The start of the clock of a new socket that is connected to itself, or 0. */
static uint32_t sample_clock(uint64_t time)
{
	struct sockaddr_in self = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t length = sizeof(self);
	int fd = sys_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (fd < 0)
		return 0;
	sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){true, 0}, sizeof(struct linger));
	bool connects = sys_call(SYS_bind, fd, &self, length) == 0 &&
			sys_call(SYS_getsockname, fd, &self, &length) == 0 &&
			sys_call(SYS_connect, fd, &self, length) == -EINPROGRESS;
	uint32_t start = connects ? clock_at(fd, time) : 0;
	sys_close(fd);
	return start;
}

/* Many kernels start one clock for all connections between two addresses. Service thread only. */
static bool each_connection_has_own_clock(void)
{
	static enum {
		UNKNOWN,
		SHARED,
		OWN
	} clocks;

	if (clocks == UNKNOWN) {
		uint64_t now = clock_now();
		uint32_t first = sample_clock(now), second = sample_clock(now);

		clocks = first && second && first - second + CLOCK_SLACK > 2 * CLOCK_SLACK ? OWN
											   : SHARED;
	}
	return clocks == OWN;
}

static bool ports_are_random(void)
{
	char text[32], *end;
	long first =
		strtol(text_file_read("/proc/sys/net/ipv4/ip_local_port_range", text, sizeof(text)),
		       &end, 10);

	return strtol(end, NULL, 10) - first >= FEWEST_RANDOM_PORTS;
}

static int tell_as_client(struct witness *witness, int fd, const struct tcp_info *info,
			  struct local_secret *secret)
{
	bool has_sent =
		info->tcpi_bytes_acked > 1 || info->tcpi_unacked || info->tcpi_notsent_bytes;
	bool has_clock = info->tcpi_options & TCPI_OPT_TIMESTAMPS;

	if (!witness->connected_at)
		return -ENODATA;
	collect_stamps(witness, fd);
	secret->clock = has_clock ? clock_at(fd, witness->connected_at) : 0;
	secret->sequence = witness->sequence;
	secret->label = witness->label;
	if (witness->has_numbers)
		secret->kind = SECRET_SEQUENCE;
	else if (!has_sent && has_clock && witness->is_marked && ports_are_random())
		secret->kind = each_connection_has_own_clock() ? SECRET_PORT : SECRET_ADDRESS;
	else
		return -EAGAIN;
	return 0;
}

static int tell_as_server(struct witness *witness, int fd, const struct tcp_info *info,
			  struct local_secret *secret)
{
	socklen_t size = sizeof(witness->syn);
	struct packet syn;

	if (!witness->syn_bytes &&
	    sys_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_SAVED_SYN, witness->syn, &size) == 0)
		witness->syn_bytes = (uint8_t)size;
	if (!packet_parse(&syn, witness->syn, witness->syn_bytes) || !syn.is_syn)
		return -ENODATA;
	secret->clock = info->tcpi_options & TCPI_OPT_TIMESTAMPS ? syn.timestamp : 0;
	secret->sequence = syn.sequence;
	secret->label = syn.label;
	if (info->tcpi_bytes_received)
		secret->kind = SECRET_SEQUENCE;
	else if (secret->clock && syn.hop_limit > USUAL_HOP_LIMIT &&
		 syn.hop_limit <= MARKED_HOP_LIMIT)
		secret->kind = SECRET_PORT;
	else
		return -EAGAIN;
	return 0;
}

int witness_tell(struct witness *witness, int fd, bool is_client, const struct address *client,
		 struct local_secret *secret)
{
	struct tcp_info info;

	if (!read_info(fd, &info))
		return -ENODATA;
	*secret = (struct local_secret){.client = *client};
	lock_acquire(&witness->lock);
	int error = is_client ? tell_as_client(witness, fd, &info, secret)
			      : tell_as_server(witness, fd, &info, secret);
	lock_release(&witness->lock);
	return error;
}
