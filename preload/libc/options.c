/* Socket options and ioctl(). The kernel keeps them all; we follow those that a lane obeys. */
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/next.h"
#include "direct/direct.h"
#include "lease/leg.h"
#include "libc/options.h"
#include "libc/witnessing.h"
#include "stream/lookup.h"
#include "transport/shm/shm_lane.h"

/* What these ask for happens inside the kernel's TCP, unless the value is the int `off`. */
static const struct {
	int level, name, off;
	enum tcp_only_option shown_as;
} tcp_only[] = {
	{SOL_SOCKET, SO_TIMESTAMP, 0, OPTION_SO_TIMESTAMP},
	{SOL_SOCKET, SO_TIMESTAMP_NEW, 0, OPTION_SO_TIMESTAMP},
	{SOL_SOCKET, SO_TIMESTAMPNS, 0, OPTION_SO_TIMESTAMPNS},
	{SOL_SOCKET, SO_TIMESTAMPNS_NEW, 0, OPTION_SO_TIMESTAMPNS},
	{SOL_SOCKET, SO_TIMESTAMPING, 0, OPTION_SO_TIMESTAMPING},
	{SOL_SOCKET, SO_TIMESTAMPING_NEW, 0, OPTION_SO_TIMESTAMPING},
	{SOL_SOCKET, SO_PEEK_OFF, -1, OPTION_SO_PEEK_OFF},
	{SOL_SOCKET, SO_ATTACH_FILTER, -1, OPTION_SO_ATTACH_FILTER},
	{SOL_SOCKET, SO_ATTACH_BPF, -1, OPTION_SO_ATTACH_BPF},
	{SOL_SOCKET, SO_MAX_PACING_RATE, -1, OPTION_SO_MAX_PACING_RATE},
	{IPPROTO_TCP, TCP_ULP, 0, OPTION_TCP_ULP},
	{IPPROTO_TCP, TCP_REPAIR, 0, OPTION_TCP_REPAIR},
	{IPPROTO_TCP, TCP_MD5SIG, 0, OPTION_TCP_MD5SIG},
	{IPPROTO_TCP, TCP_MD5SIG_EXT, 0, OPTION_TCP_MD5SIG},
};

/* OpenSSL attaches it to every socket, in case. It does nothing until it is given keys. */
static bool attaches_tls(int level, int name, const void *value, socklen_t length)
{
	return level == IPPROTO_TCP && name == TCP_ULP && strnlen(value, length) == 3 &&
	       memcmp(value, "tls", 3) == 0;
}

static bool lifts_pacing(int level, int name, const void *value, socklen_t length)
{
	return level == SOL_SOCKET && name == SO_MAX_PACING_RATE && length == sizeof(uint64_t) &&
	       memcmp(value, &(uint64_t){UINT64_MAX}, length) == 0;
}

static enum tcp_only_option tcp_only_option_of(int level, int name, const void *value,
					       socklen_t length)
{
	if (!value || attaches_tls(level, name, value, length) ||
	    lifts_pacing(level, name, value, length))
		return OPTION_NONE;
	if (level == SOL_SOCKET && length >= sizeof(struct timeval) &&
	    (name == SO_RCVTIMEO || name == SO_SNDTIMEO || name == SO_RCVTIMEO_NEW ||
	     name == SO_SNDTIMEO_NEW) &&
	    ((const struct timeval *)value)->tv_sec < 0)
		return OPTION_NEGATIVE_TIMEOUT;
	if (level == SOL_TLS)
		return OPTION_TCP_ULP;
	for (size_t i = 0; i < ARRAY_SIZE(tcp_only); i++)
		if (tcp_only[i].level == level && tcp_only[i].name == name &&
		    (length != sizeof(int) || memcmp(value, &tcp_only[i].off, length) != 0))
			return tcp_only[i].shown_as;
	return OPTION_NONE;
}

static bool sizes_send_buffer(int level, int name)
{
	return level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE);
}

/* Such a program wants to be held back after a few KiB, and any lane would take more. */
static bool has_shrunk_send_buffer(int fd, int level, int name)
{
	return sizes_send_buffer(level, name) && leg_send_buffer(fd) < SHM_RING_MIN;
}

static bool is_obeyed_by_lanes(int level, int name)
{
	return level == SOL_SOCKET &&
	       (name == SO_RCVTIMEO || name == SO_SNDTIMEO || name == SO_RCVLOWAT ||
		name == SO_RCVTIMEO_NEW || name == SO_SNDTIMEO_NEW);
}

static bool sets_class(int level, int name)
{
	return (level == IPPROTO_IP && name == IP_TOS) ||
	       (level == IPPROTO_IPV6 && name == IPV6_TCLASS);
}

/* We change these on the leg for a while, under the stream's locks. */
static bool is_hidden(int level, int name)
{
	if (level == IPPROTO_TCP)
		return name == TCP_KEEPIDLE || name == TCP_KEEPINTVL || name == TCP_KEEPCNT;
	return level == SOL_SOCKET &&
	       (name == SO_KEEPALIVE || name == SO_LINGER || name == SO_RCVLOWAT);
}

void options_changed(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	/* A relative that has the lane would not learn of the change. */
	if (stream)
		stream_use(stream);
	if (stream ? !stream_has_lane(stream) && !endpoint->managed : !endpoint->managed)
		return;
	if (stream)
		stream_load_settings(stream, fd);
	else
		endpoint_load_settings(endpoint, fd);
	endpoint_notify(endpoint);
}

/* Its notices come from the kernel's error queue, and only for what TCP has sent. */
void options_before_zero_copy(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	if (stream && !stream_tcp_only_option(stream) &&
	    sys_get_int_option(fd, SOL_SOCKET, SO_ZEROCOPY) > 0)
		pin_for_option(fd, OPTION_SO_ZEROCOPY);
}

APART static int setsockopt_ours(int fd, int level, int name, const void *value, socklen_t length)
{
	int result;

	if (direct_set_option(fd, level, name, value, length, &result))
		return result;
	witness_note_option(fd, level, name);
	enum tcp_only_option option = tcp_only_option_of(level, name, value, length);
	if (option)
		pin_for_option(fd, option);

	struct option_call call = {.resizes = sizes_send_buffer(level, name)};
	bool is_bracketed = call.resizes || is_hidden(level, name);
	bool asks_for_hints = level == IPPROTO_TCP && name == TCP_INQ;
	bool concerns_lanes = is_bracketed || asks_for_hints || is_obeyed_by_lanes(level, name) ||
			      sets_class(level, name);
	struct endpoint *endpoint = concerns_lanes ? lookup_begin(fd) : NULL;
	struct stream *hiding = is_bracketed ? stream_of(endpoint) : NULL;
	if (hiding)
		stream_begin_option_call(hiding, &call);
	result = NEXT(setsockopt)(fd, level, name, value, length);
	if (hiding)
		stream_end_option_call(hiding, &call);
	if (!result && level == SOL_SOCKET && name == SO_RCVLOWAT && stream_of(endpoint))
		stream_note_low_water(stream_of(endpoint));
	if (!result && asks_for_hints && stream_of(endpoint))
		stream_load_hint_wish(stream_of(endpoint), fd);
	if (!result && sets_class(level, name) && stream_of(endpoint))
		stream_note_class(stream_of(endpoint));
	if (!result && endpoint && is_obeyed_by_lanes(level, name))
		options_changed(endpoint, fd);
	if (endpoint)
		lookup_end(endpoint);
	if (!result && has_shrunk_send_buffer(fd, level, name))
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
	int result;

	if (direct_get_option(fd, level, name, value, length, &result))
		return result;
	if (witness_get_option(fd, level, name, value, length, &result))
		return (int)with_errno(result);

	/* This one reads from the socket. */
	if (level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE)
		pin_for_option(fd, OPTION_SO_ZEROCOPY);

	struct endpoint *endpoint = lookup_begin(fd);
	struct stream *stream = stream_of(endpoint);
	bool hides = stream && is_hidden(level, name);
	struct option_call call = {0};

	if (hides)
		stream_begin_option_call(stream, &call);
	result = NEXT(getsockopt)(fd, level, name, value, length);
	if (hides)
		stream_end_option_call(stream, &call);
	if (!result && stream && endpoint->managed && level == SOL_SOCKET && name == SO_ERROR) {
		int error = stream_take_error(stream);

		if (error)
			memcpy(value, &error, size_min(*length, sizeof(error)));
	}
	if (endpoint)
		lookup_end(endpoint);
	return result;
}

WRAPPER int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	return descriptor_peek(fd) ? getsockopt_ours(fd, level, name, value, length)
				   : NEXT(getsockopt)(fd, level, name, value, length);
}

/* Some programs ask after every read, so on a lane the kernel is left out of it. */
static bool count_unread(int fd, int *count)
{
	struct endpoint *endpoint = count && descriptor_seems_managed(fd) ? lookup_begin(fd) : NULL;
	struct stream *stream = stream_of(endpoint);

	if (stream) {
		stream_use(stream);
		*count = (int)stream_unread(stream, fd);
	}
	if (endpoint)
		lookup_end(endpoint);
	return stream;
}

static void correct_count(struct stream *stream, int fd, unsigned request, int *count)
{
	if (request == FIONREAD)
		count_unread(fd, count);
	else if (request == SIOCOUTQ || request == SIOCOUTQNSD)
		*count += (int)stream_unsent(stream);
}

APART static int ioctl_ours(int fd, unsigned long request, void *argument)
{
	if ((unsigned)request == FIOASYNC && argument && *(int *)argument)
		pin_for_option(fd, OPTION_O_ASYNC);
	if ((unsigned)request == FIONREAD && count_unread(fd, argument))
		return 0;

	int result = NEXT(ioctl)(fd, request, argument);
	struct endpoint *endpoint = result ? NULL : lookup_begin(fd);
	if (!endpoint)
		return result;
	if ((unsigned)request == FIONBIO)
		options_changed(endpoint, fd);
	else if (stream_of(endpoint) && endpoint->managed)
		correct_count(stream_of(endpoint), fd, (unsigned)request, argument);
	else
		direct_correct_count(fd, (unsigned)request, argument);
	lookup_end(endpoint);
	return result;
}

/* The optional argument comes in a register like any other, and va_arg() would cost far more. */
__attribute__((used)) static int any_ioctl(int fd, unsigned long request, void *argument)
{
	return descriptor_peek(fd) ? ioctl_ours(fd, request, argument)
				   : NEXT(ioctl)(fd, request, argument);
}
ALIAS(ioctl, any_ioctl);
