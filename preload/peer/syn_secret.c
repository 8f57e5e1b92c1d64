#include "peer/syn_secret.h"

#include <linux/net_tstamp.h>
#include <linux/tcp.h>

#include "base/clock.h"
#include "base/io.h"
#include "core/directory.h"
#include "core/sandbox/sandbox.h"
#include "wait/own_errors.h"

#define TRIES_AT_FIRST 4
#define TRIES_WHEN_BUSY 256
#define STAMPED_PARTS 32
/* Each device on a packet's path may add a stamp while we look. */
#define LOOKS 8

/* A stamp costs microseconds, and most connections never need one. */
#define WATCH_INTERVAL MILLISECOND
#define WATCH_BURST 256

/* The kernel's tick and ours may each round the other way. */
#define CLOCK_SLACK 2

static _Atomic bool program_saves_syns;

void syn_secret_leave_syns(void)
{
	program_saves_syns = true;
}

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
void syn_secret_listen(int listener)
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

void syn_secret_connect(struct syn_secret *syn_secret, int fd)
{
	struct tcp_info info;

	/* Programs call connect() again to learn how the first call went. */
	if (!is_needed() ||
	    (syn_secret->connected_at && read_info(fd, &info) && info.tcpi_state != STATE_CLOSE))
		return;
	bool watches = take_turn(clock_now());

	own_errors_are_possible = true;
	lock_acquire(&syn_secret->lock);
	syn_secret->has_syn = syn_secret->has_clock = syn_secret->awaits_stamp = false;
	syn_secret->stamp_tries = watches && !syn_secret->is_stopped ? TRIES_AT_FIRST : 0;
	syn_secret->connected_at = clock_now();
	lock_release(&syn_secret->lock);
}

/* With the lock. A packet is stamped again by each device, and at each retransmission. */
static void collect_stamps(struct syn_secret *syn_secret, int fd)
{
	uint8_t headers[PACKET_HEADER_BYTES] = {0};
	struct iovec part = {headers, sizeof(headers)};
	struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
	struct packet packet;
	long size;

	while (syn_secret->owns_error_queue &&
	       (size = sys_call(SYS_recvmsg, fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT)) >= 0) {
		if (!syn_secret->awaits_stamp || !packet_parse(&packet, headers, (size_t)size))
			continue;
		/* IPv4 numbers a socket's packets in turn, and IPv6 gives them all one label. */
		if (packet.is_v4)
			packet.label = (uint16_t)(packet.label - syn_secret->segments_before);
		packet.sequence -= syn_secret->bytes_before;
		syn_secret->syn = packet;
		syn_secret->has_syn = true;
		syn_secret->awaits_stamp = false;
	}
}

/* With nothing in flight, one segment leaves at once, and we know what went before it. */
static bool would_send_at_once(const struct tcp_info *info)
{
	return info->tcpi_state == STATE_ESTABLISHED && !info->tcpi_unacked &&
	       !info->tcpi_notsent_bytes && info->tcpi_snd_mss;
}

/* With the lock. A longer message is cut at a full segment, which holds nothing after it back. */
static ssize_t send_stamped(struct syn_secret *syn_secret, int fd, struct io *io, int flags)
{
	const uint32_t request = SOF_TIMESTAMPING_TX_SCHED;
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(request))];
	} control = {.bytes = {0}};
	struct iovec parts[STAMPED_PARTS];
	struct tcp_info info;

	collect_stamps(syn_secret, fd);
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
	control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(request)),
					  .cmsg_level = SOL_SOCKET,
					  .cmsg_type = SO_TIMESTAMPING};
	memcpy(CMSG_DATA(&control.header), &request, sizeof(request));
	syn_secret->owns_error_queue = true;
	ssize_t size = sys_call(SYS_sendmsg, fd, &message, flags | MSG_DONTWAIT | MSG_NOSIGNAL);
	if (size <= 0)
		return size == -ECONNRESET || size == -ETIMEDOUT ? size : 0;

	/* The SYN counts as one byte. */
	syn_secret->bytes_before = (uint32_t)info.tcpi_bytes_acked;
	syn_secret->segments_before = info.tcpi_segs_out;
	syn_secret->awaits_stamp = true;
	/* An acknowledgement that went first spoils the count, so then another send is stamped. */
	if (read_info(fd, &info) && info.tcpi_segs_out == syn_secret->segments_before + 1)
		syn_secret->stamp_tries = 0;
	collect_stamps(syn_secret, fd);
	io_skip(io, (size_t)size);
	return size;
}

ssize_t syn_secret_send(struct syn_secret *syn_secret, int fd, struct io *io, int flags)
{
	ssize_t size = 0;

	if (!io->left || flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE))
		return 0;
	lock_acquire(&syn_secret->lock);
	if (syn_secret->stamp_tries) {
		syn_secret->stamp_tries--;
		size = send_stamped(syn_secret, fd, io, flags);
	}
	lock_release(&syn_secret->lock);
	return size;
}

bool syn_secret_clear_errors(struct syn_secret *syn_secret, int fd)
{
	if (!syn_secret->owns_error_queue)
		return false;
	lock_acquire(&syn_secret->lock);
	collect_stamps(syn_secret, fd);
	lock_release(&syn_secret->lock);
	return true;
}

bool syn_secret_had_only_stamps(struct syn_secret *syn_secret, int fd)
{
	for (int look = 0; look < LOOKS && syn_secret_clear_errors(syn_secret, fd); look++)
		if (!(sys_poll_now(fd, 0) & POLLERR))
			return true;
	return false;
}

void syn_secret_stop(struct syn_secret *syn_secret, int fd)
{
	lock_acquire(&syn_secret->lock);
	collect_stamps(syn_secret, fd);
	syn_secret->is_stopped = true;
	syn_secret->owns_error_queue = false;
	syn_secret->stamp_tries = 0;
	lock_release(&syn_secret->lock);
}

void syn_secret_ask(struct syn_secret *syn_secret, bool doubt)
{
	lock_acquire(&syn_secret->lock);
	if (syn_secret->connected_at && !syn_secret->is_stopped && (doubt || !syn_secret->has_syn))
		syn_secret->stamp_tries = TRIES_WHEN_BUSY;
	lock_release(&syn_secret->lock);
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

static enum reason learn_as_client(struct syn_secret *syn_secret, int fd)
{
	if (!syn_secret->connected_at)
		return REASON_UNPROVED;
	if (syn_secret->awaits_stamp)
		collect_stamps(syn_secret, fd);
	return syn_secret->has_syn ? REASON_NONE : REASON_PEER_SILENT;
}

static enum reason learn_as_server(struct syn_secret *syn_secret, int fd)
{
	uint8_t bytes[PACKET_HEADER_BYTES] = {0};
	socklen_t size = sizeof(bytes);

	if (!syn_secret->has_syn && !program_saves_syns &&
	    sys_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_SAVED_SYN, bytes, &size) == 0)
		syn_secret->has_syn =
			packet_parse(&syn_secret->syn, bytes, size) && syn_secret->syn.is_syn;
	return syn_secret->has_syn ? REASON_NONE : REASON_UNPROVED;
}

static enum reason learn_clock(struct syn_secret *syn_secret, int fd, bool is_client)
{
	struct tcp_info info;

	if (!read_info(fd, &info))
		return REASON_UNPROVED;
	if (!is_client && !info.tcpi_bytes_received)
		return REASON_PEER_SILENT;
	syn_secret->has_clock = true;
	syn_secret->clock = 0;
	if (info.tcpi_options & TCPI_OPT_TIMESTAMPS)
		syn_secret->clock = is_client ? clock_at(fd, syn_secret->connected_at)
					      : syn_secret->syn.timestamp;
	return REASON_NONE;
}

static enum reason weigh(struct local_secret *secret, const struct route *route)
{
	if (!route->names_key)
		return local_secret_bits(secret, (uint32_t)(clock_now() / MILLISECOND)) <
				       LOCAL_FEWEST_BITS
			       ? REASON_WEAK_PROOF
			       : REASON_NONE;
	memcpy(secret->key, route->key, sizeof(secret->key));
	return route->key_kind == KEY_SECRET ? REASON_NONE : REASON_NO_KEY;
}

enum reason syn_secret_tell(struct syn_secret *syn_secret, int fd, bool is_client,
			    const struct route *route, struct local_secret *secret)
{
	const struct packet *syn = &syn_secret->syn;

	lock_acquire(&syn_secret->lock);
	enum reason reason = (is_client ? learn_as_client : learn_as_server)(syn_secret, fd);
	if (!reason && !syn_secret->has_clock)
		reason = learn_clock(syn_secret, fd, is_client);
	*secret = (struct local_secret){.is_v4 = syn->is_v4,
					.sequence = syn->sequence,
					.label = syn->label,
					.clock = syn_secret->clock};
	lock_release(&syn_secret->lock);
	return reason ? reason : weigh(secret, route);
}

struct address syn_secret_destination(struct syn_secret *syn_secret, const struct address *peer)
{
	struct address destination = *peer;

	if (!syn_secret)
		return destination;
	lock_acquire(&syn_secret->lock);
	if (syn_secret->connected_at && syn_secret->has_syn)
		destination.host = syn_secret->syn.destination;
	lock_release(&syn_secret->lock);
	return destination;
}
