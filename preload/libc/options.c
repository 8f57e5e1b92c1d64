/*
 * Socket options and ioctl(). The kernel keeps them all. A connection keeps its lane only for those
 * that are listed here, and any other moves it to TCP first.
 */
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>

#include "direct/direct.h"
#include "lease/leg.h"
#include "libc/carry.h"
#include "libc/internal.h"
#include "libc/stamps.h"
#include "transport/shm/shm_lane.h"

/* Newer than some of the headers that we build with. */
#define SO_PREFER_BUSY_POLL_ 69
#define SO_BUSY_POLL_BUDGET_ 70
#define IP_LOCAL_PORT_RANGE_ 51
#define IPV6_USE_MIN_MTU_ 63

#define OPTION(level, name) ((uint64_t)(level) << 32 | (uint32_t)(name))
#define OF_SOCKET(name) OPTION(SOL_SOCKET, SO_##name)
#define OF_TCP(name) OPTION(IPPROTO_TCP, TCP_##name)
#define OF_IP(name) OPTION(IPPROTO_IP, IP_##name)
#define OF_IPV6(name) OPTION(IPPROTO_IPV6, IPV6_##name)

enum treatment {
	NEEDS_TCP,
	KERNELS_ALONE, /* it concerns addresses, the handshake or packets, and no call shows it */
	HIDDEN,	       /* we change it on the leg for a while, under the stream's locks */
	SEND_BUFFER,
	TIMEOUT,
	TRAFFIC_CLASS,
	UNREAD_COUNT,
};

static enum treatment treatment_of(uint64_t option)
{
	/* clang-format off */
	switch (option) {
	case OF_SOCKET(REUSEADDR): case OF_SOCKET(REUSEPORT): case OF_SOCKET(INCOMING_CPU):
	case OF_SOCKET(ATTACH_REUSEPORT_CBPF): case OF_SOCKET(ATTACH_REUSEPORT_EBPF):
	case OF_SOCKET(BINDTODEVICE): case OF_SOCKET(BINDTOIFINDEX): case OF_SOCKET(DONTROUTE):
	case OF_SOCKET(MARK): case OF_SOCKET(PRIORITY): case OF_SOCKET(BROADCAST):
	case OF_SOCKET(RCVBUF): case OF_SOCKET(RCVBUFFORCE): case OF_SOCKET(SNDLOWAT):
	case OF_SOCKET(OOBINLINE): case OF_SOCKET(ZEROCOPY): case OF_SOCKET(DEBUG):
	case OF_SOCKET(BUSY_POLL): case OF_SOCKET(PREFER_BUSY_POLL_): case OF_SOCKET(BUSY_POLL_BUDGET_):
	case OF_TCP(NODELAY): case OF_TCP(CORK): case OF_TCP(QUICKACK): case OF_TCP(MAXSEG):
	case OF_TCP(CONGESTION): case OF_TCP(WINDOW_CLAMP): case OF_TCP(THIN_LINEAR_TIMEOUTS):
	case OF_TCP(SYNCNT): case OF_TCP(LINGER2): case OF_TCP(DEFER_ACCEPT): case OF_TCP(SAVE_SYN):
	case OF_TCP(FASTOPEN): case OF_TCP(FASTOPEN_CONNECT): case OF_TCP(FASTOPEN_KEY):
	case OF_IP(FREEBIND): case OF_IP(TRANSPARENT): case OF_IP(BIND_ADDRESS_NO_PORT):
	case OF_IP(LOCAL_PORT_RANGE_): case OF_IP(TTL): case OF_IP(MINTTL): case OF_IP(OPTIONS):
	case OF_IP(MTU_DISCOVER): case OF_IP(PKTINFO): case OF_IP(RECVTOS): case OF_IP(RECVTTL):
	case OF_IPV6(V6ONLY): case OF_IPV6(FREEBIND): case OF_IPV6(TRANSPARENT):
	case OF_IPV6(UNICAST_HOPS): case OF_IPV6(MINHOPCOUNT): case OF_IPV6(MTU_DISCOVER):
	case OF_IPV6(MTU): case OF_IPV6(USE_MIN_MTU_): case OF_IPV6(ADDR_PREFERENCES):
	case OF_IPV6(RECVPKTINFO): case OF_IPV6(RECVTCLASS): case OF_IPV6(AUTOFLOWLABEL):
	case OF_IPV6(RECVHOPLIMIT):
		return KERNELS_ALONE;
	case OF_SOCKET(KEEPALIVE): case OF_SOCKET(LINGER): case OF_TCP(USER_TIMEOUT):
	case OF_TCP(KEEPIDLE): case OF_TCP(KEEPINTVL): case OF_TCP(KEEPCNT):
		return HIDDEN;
	case OF_SOCKET(SNDBUF): case OF_SOCKET(SNDBUFFORCE):
		return SEND_BUFFER;
	case OF_SOCKET(RCVTIMEO): case OF_SOCKET(RCVTIMEO_NEW):
	case OF_SOCKET(SNDTIMEO): case OF_SOCKET(SNDTIMEO_NEW):
		return TIMEOUT;
	case OF_IP(TOS): case OF_IPV6(TCLASS):
		return TRAFFIC_CLASS;
	case OF_TCP(INQ):
		return UNREAD_COUNT;
	default:
		return NEEDS_TCP;
	}
	/* clang-format on */
}

/* The others that `status` names. They change nothing while the int is from `least` to `most`. */
static const struct {
	uint64_t option;
	int least, most;
	enum tcp_only_option shown_as;
} named[] = {
	{OF_SOCKET(RCVLOWAT), 0, 1, OPTION_SO_RCVLOWAT},
	{OF_SOCKET(TIMESTAMP), 0, 0, OPTION_SO_TIMESTAMP},
	{OF_SOCKET(TIMESTAMP_NEW), 0, 0, OPTION_SO_TIMESTAMP},
	{OF_SOCKET(TIMESTAMPNS), 0, 0, OPTION_SO_TIMESTAMPNS},
	{OF_SOCKET(TIMESTAMPNS_NEW), 0, 0, OPTION_SO_TIMESTAMPNS},
	{OF_SOCKET(TIMESTAMPING), 0, 0, OPTION_SO_TIMESTAMPING},
	{OF_SOCKET(TIMESTAMPING_NEW), 0, 0, OPTION_SO_TIMESTAMPING},
	{OF_SOCKET(PEEK_OFF), -1, -1, OPTION_SO_PEEK_OFF},
	{OF_SOCKET(ATTACH_FILTER), -1, -1, OPTION_SO_ATTACH_FILTER},
	{OF_SOCKET(ATTACH_BPF), -1, -1, OPTION_SO_ATTACH_BPF},
	{OF_SOCKET(MAX_PACING_RATE), -1, -1, OPTION_SO_MAX_PACING_RATE},
	{OF_TCP(NOTSENT_LOWAT), -1, 0, OPTION_TCP_NOTSENT_LOWAT},
	{OF_TCP(ULP), 0, 0, OPTION_TCP_ULP},
	{OF_TCP(REPAIR), 0, 0, OPTION_TCP_REPAIR},
	{OF_TCP(MD5SIG), 0, 0, OPTION_TCP_MD5SIG},
	{OF_TCP(MD5SIG_EXT), 0, 0, OPTION_TCP_MD5SIG},
};

/* OPTION_NONE if a lane can carry the option with this value, or the kernel will refuse it. */
static enum tcp_only_option why_it_needs_tcp(uint64_t option, const void *value, socklen_t length)
{
	enum treatment treatment = treatment_of(option);
	union {
		int number;
		int64_t wide;
		char name[sizeof("tls")];
	} start = {.wide = 0};

	if (treatment != NEEDS_TCP && treatment != TIMEOUT)
		return OPTION_NONE;
	if (!can_access(value, size_min(length, sizeof(start)), false))
		return OPTION_NONE;
	if (length)
		memcpy(&start, value, size_min(length, sizeof(start)));
	/* It means "never wait", yet reads back as no timeout. */
	if (treatment == TIMEOUT)
		return start.wide < 0 ? OPTION_NEGATIVE_TIMEOUT : OPTION_NONE;
	/* OpenSSL attaches it to every socket, in case. It does nothing until it is given keys. */
	if (option == OF_TCP(ULP) && memcmp(start.name, "tls", sizeof(start.name)) == 0)
		return OPTION_NONE;
	for (size_t i = 0; i < ARRAY_SIZE(named); i++) {
		bool is_int =
			length == sizeof(int) || (length == sizeof(start) && start.wide == -1);

		if (named[i].option == option)
			return is_int && start.number >= named[i].least &&
					       start.number <= named[i].most
				       ? OPTION_NONE
				       : named[i].shown_as;
	}
	return option >> 32 == SOL_TLS ? OPTION_TCP_ULP : OPTION_UNKNOWN;
}

/* A lease keeps a mark in TCP_SYNCNT (stream/passing.c), which the program must not see. */
static void clear_mark(int fd, uint64_t option)
{
	if (option == OF_TCP(SYNCNT) && descriptor_seems_managed(fd))
		pin_for_call(fd, OPTION_UNKNOWN);
}

void options_changed(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	if (!endpoint->managed && !(stream && stream_has_lane(stream)))
		return;
	if (stream)
		stream_load_settings(stream, fd);
	else
		endpoint_load_settings(endpoint, fd);
	endpoint_notify(endpoint);
}

APART static int setsockopt_ours(int fd, int level, int name, const void *value, socklen_t length)
{
	enum treatment treatment = treatment_of(OPTION(level, name));

	if (direct_is_rsocket(fd))
		return rsetsockopt(fd, level, name, value, length);
	stamps_note_option(fd, level, name);
	clear_mark(fd, OPTION(level, name));
	enum tcp_only_option option = why_it_needs_tcp(OPTION(level, name), value, length);
	/* These decide when the very next read returns. */
	if (option == OPTION_NEGATIVE_TIMEOUT || option == OPTION_SO_RCVLOWAT)
		pin_for_call(fd, option);
	else if (option)
		pin_for_option(fd, option);

	LOOKED_UP struct endpoint *endpoint = treatment > KERNELS_ALONE ? lookup_begin(fd) : NULL;
	struct stream *stream = stream_of(endpoint);
	struct option_call call = {.resizes = treatment == SEND_BUFFER};
	bool hides = stream && (call.resizes || treatment == HIDDEN);

	if (hides)
		stream_begin_option_call(stream, &call);
	int result = NEXT(setsockopt)(fd, level, name, value, length);
	if (hides)
		stream_end_option_call(stream, &call);
	if (!result && stream && treatment == UNREAD_COUNT)
		stream_load_hint_wish(stream, fd);
	if (!result && stream && treatment == TRAFFIC_CLASS)
		stream_note_class(stream);
	if (!result && endpoint && treatment == TIMEOUT)
		options_changed(endpoint, fd);
	/* Such a program wants to be held back after a few KiB, and any lane would take more. */
	if (!result && call.resizes && leg_send_buffer(fd) < SHM_RING_MIN)
		pin_for_option(fd, OPTION_SO_SNDBUF);
	return result;
}

WRAPPER int setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	return descriptor_peek(fd) ? setsockopt_ours(fd, level, name, value, length)
				   : NEXT(setsockopt)(fd, level, name, value, length);
}

APART static int getsockopt_ours(int fd, int level, int name, void *value, socklen_t *length)
{
	if (direct_is_rsocket(fd))
		return rgetsockopt(fd, level, name, value, length);
	clear_mark(fd, OPTION(level, name));
	/* This one reads from the socket. */
	if (level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE)
		pin_for_call(fd, OPTION_SO_ZEROCOPY);

	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);
	struct stream *stream = stream_of(endpoint);
	bool hides = stream && treatment_of(OPTION(level, name)) == HIDDEN;
	struct option_call call = {0};

	if (hides)
		stream_begin_option_call(stream, &call);
	int result = NEXT(getsockopt)(fd, level, name, value, length);
	if (hides)
		stream_end_option_call(stream, &call);
	if (!result && stream && OPTION(level, name) == OF_TCP(INFO))
		stream_correct_info(stream, value, *length);
	if (!result && stream && endpoint->managed && level == SOL_SOCKET && name == SO_ERROR) {
		int error = stream_take_error(stream);

		if (error)
			memcpy(value, &error, size_min(*length, sizeof(error)));
	}
	return result;
}

WRAPPER int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	return descriptor_peek(fd) ? getsockopt_ours(fd, level, name, value, length)
				   : NEXT(getsockopt)(fd, level, name, value, length);
}

/* Some programs ask after every read, so on a lane the kernel is left out of it. */
static bool count_unread(int fd, unaligned_int *count)
{
	LOOKED_UP struct endpoint *endpoint =
		descriptor_seems_managed(fd) && can_access(count, sizeof(*count), true)
			? lookup_begin(fd)
			: NULL;
	struct stream *stream = stream_of(endpoint);

	if (stream)
		*count = (int)stream_unread(stream, fd);
	return stream;
}

static enum tcp_only_option why_request_needs_tcp(unsigned request, const unaligned_int *argument)
{
	/* clang-format off */
	switch (request) {
	case FIONREAD: case FIONBIO: case FIOCLEX: case FIONCLEX: case SIOCOUTQ: case SIOCATMARK:
	case FIOSETOWN: case FIOGETOWN: case SIOCSPGRP: case SIOCGPGRP:
	case TCGETS: case TIOCGWINSZ: /* is it a terminal? */
	case SIOCGIFNAME ... SIOCDEVPRIVATE: /* about interfaces, but for SIOCOUTQNSD */
		return OPTION_NONE;
	/* clang-format on */
	case FIOASYNC:
		return can_access(argument, sizeof(int), false) && *argument ? OPTION_O_ASYNC
									     : OPTION_NONE;
	default:
		return OPTION_UNKNOWN;
	}
}

APART static int ioctl_ours(int fd, unsigned long request, void *argument)
{
	enum tcp_only_option option = why_request_needs_tcp((unsigned)request, argument);

	if (option)
		pin_for_option(fd, option);
	if ((unsigned)request == FIONREAD && count_unread(fd, argument))
		return 0;

	int result = NEXT(ioctl)(fd, request, argument);
	LOOKED_UP struct endpoint *endpoint = result ? NULL : lookup_begin(fd);
	if (!endpoint)
		return result;
	if ((unsigned)request == FIONBIO)
		options_changed(endpoint, fd);
	else if (!stream_of(endpoint))
		direct_correct_count(endpoint, (unsigned)request, argument);
	else if (endpoint->managed &&
		 ((unsigned)request == SIOCOUTQ || (unsigned)request == SIOCOUTQNSD))
		*(unaligned_int *)argument += (int)stream_unsent(stream_of(endpoint));
	return result;
}

/* The optional argument comes in a register like any other, and va_arg() would cost far more. */
__attribute__((used)) static int any_ioctl(int fd, unsigned long request, void *argument)
{
	return descriptor_peek(fd) ? ioctl_ours(fd, request, argument)
				   : NEXT(ioctl)(fd, request, argument);
}
ALIAS(ioctl, any_ioctl);
