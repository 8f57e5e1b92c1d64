#include "command/survey_watch.h"

#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <poll.h>
#include <search.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "command/command.h"
#include "command/table_view.h"
#include "core/policy.h"

#define REPLY_BYTES 32768
#define CLOSINGS_BUFFER (16 << 20)
/* So that a flood in one namespace starves neither the others nor the clock. */
#define CLOSINGS_IN_A_ROW 4096
#define LONGEST_SLEEP (100 * MILLISECOND)
#define SHORTEST_SAMPLE_GAP (20 * MILLISECOND)
/* Samples are this many times their own cost apart. */
#define SAMPLE_THRIFT 20

/* The kernel's numbers for TCP's states; libc's header for them clashes with linux/tcp.h. */
enum {
	STATE_ESTABLISHED = 1,
	STATE_FIN_WAIT1 = 4,
	STATE_FIN_WAIT2,
	STATE_CLOSE_WAIT = 8,
	STATE_LAST_ACK,
	STATE_LISTEN,
	STATE_CLOSING,
};

#define CONNECTED_STATES                                                                           \
	(1 << STATE_ESTABLISHED | 1 << STATE_FIN_WAIT1 | 1 << STATE_FIN_WAIT2 |                    \
	 1 << STATE_CLOSE_WAIT | 1 << STATE_LAST_ACK | 1 << STATE_CLOSING)

struct baseline {
	uint64_t cookie;
	uint64_t bytes;
	uint32_t segments_in, segments_out;
};

/* One message of the kernel's. */
struct tcp_socket {
	struct connection connection;
	struct baseline counts;
	uint32_t segment_bytes;
};

typedef void socket_fn(struct watch *watch, struct tcp_socket *socket);

void load_add(struct load *sum, struct load more)
{
	sum->bytes += more.bytes;
	sum->requests += more.requests;
	sum->calls += more.calls;
}

int compare_addresses(const struct address *a, const struct address *b)
{
	return memcmp(&a->host, &b->host, sizeof(a->host)) ?: ORDER(a->port, b->port);
}

static struct address read_address(int family, const uint32_t *words, uint16_t port)
{
	struct address address = {.port = ntohs(port)};

	if (family == AF_INET6) {
		memcpy(&address.host, words, sizeof(address.host));
	} else {
		address.host.s6_addr32[2] = htonl(0xffff);
		address.host.s6_addr32[3] = words[0];
	}
	return address;
}

static struct tcp_socket read_socket(const struct netns *netns, struct nlmsghdr *header)
{
	struct inet_diag_msg *message = NLMSG_DATA(header);
	const struct inet_diag_sockid *id = &message->id;
	int left = (int)NLMSG_PAYLOAD(header, sizeof(*message));
	struct tcp_info info = {0};

	for (struct rtattr *part = (void *)(message + 1); RTA_OK(part, left);
	     part = RTA_NEXT(part, left))
		if (part->rta_type == INET_DIAG_INFO)
			memcpy(&info, RTA_DATA(part), MIN(RTA_PAYLOAD(part), sizeof(info)));
	return (struct tcp_socket){
		{.netns = netns,
		 .local = read_address(message->idiag_family, id->idiag_src, id->idiag_sport),
		 .peer = read_address(message->idiag_family, id->idiag_dst, id->idiag_dport),
		 .inode = message->idiag_inode,
		 .user = message->idiag_uid,
		 .pause = MIN(info.tcpi_last_data_sent, info.tcpi_last_data_recv) * MILLISECOND},
		{(uint64_t)id->idiag_cookie[1] << 32 | id->idiag_cookie[0],
		 info.tcpi_bytes_received + info.tcpi_bytes_acked, info.tcpi_data_segs_in,
		 info.tcpi_data_segs_out},
		MAX(info.tcpi_snd_mss, 1)};
}

/* Reads one datagram. Returns 1 if more may follow, 0 at a dump's end, or a negative error. */
static int receive(struct watch *watch, const struct netns *netns, int fd, int flags,
		   socket_fn *take)
{
	static union {
		struct nlmsghdr first;
		char bytes[REPLY_BYTES];
	} reply;
	ssize_t size = recv(fd, &reply, sizeof(reply), flags);

	if (size < 0)
		return errno == EINTR || errno == ENOBUFS ? 1 : -errno;
	for (struct nlmsghdr *header = &reply.first; NLMSG_OK(header, size);
	     header = NLMSG_NEXT(header, size)) {
		if (header->nlmsg_type == NLMSG_DONE || header->nlmsg_type == NLMSG_ERROR)
			return *(const int *)NLMSG_DATA(header);
		struct tcp_socket socket = read_socket(netns, header);
		take(watch, &socket);
	}
	return 1;
}

static void dump(struct watch *watch, struct netns *netns, uint32_t states, bool with_counts,
		 socket_fn *take)
{
	static const uint8_t families[] = {AF_INET, AF_INET6};
	struct inside *inside = &netns->inside;

	for (size_t i = 0; i < ARRAY_SIZE(families) && inside->requests >= 0 && !inside->error;
	     i++) {
		struct {
			struct nlmsghdr header;
			struct inet_diag_req_v2 body;
		} request = {{.nlmsg_len = sizeof(request),
			      .nlmsg_type = SOCK_DIAG_BY_FAMILY,
			      .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
			     {.sdiag_family = families[i],
			      .sdiag_protocol = IPPROTO_TCP,
			      .idiag_ext = with_counts << (INET_DIAG_INFO - 1),
			      .idiag_states = states}};
		int result = send(inside->requests, &request, sizeof(request), 0) < 0 ? -errno : 1;

		while (result > 0)
			result = receive(watch, netns, inside->requests, 0, take);
		/* A kernel may lack IPv6. */
		if (families[i] == AF_INET)
			inside->error = -result;
	}
}

static int compare_listeners(const void *first, const void *second)
{
	const struct listener *a = first, *b = second;

	return ORDER(a->netns, b->netns) ?: compare_addresses(&a->address, &b->address);
}

static struct listener *find_listener(struct watch *watch, const struct listener *key)
{
	struct listener **found = tfind(key, &watch->listeners, compare_listeners);

	return found ? *found : NULL;
}

/* Listeners are never forgotten, since their connections may outlive them. */
static void take_listener(struct watch *watch, struct tcp_socket *socket)
{
	const struct connection *seen = &socket->connection;
	const struct listener key = {seen->netns, seen->local, seen->inode, seen->user};
	struct listener *listener = find_listener(watch, &key);

	if (listener) {
		*listener = key;
		return;
	}
	listener = allocated(malloc(sizeof(key)));
	*listener = key;
	allocated(tsearch(listener, &watch->listeners, compare_listeners));
	if (watch->see_listener)
		watch->see_listener(watch, listener);
}

static const struct listener *listener_of(struct watch *watch, struct tcp_socket *socket)
{
	const struct connection *seen = &socket->connection;
	const struct listener exact = {.netns = seen->netns, .address = seen->local};
	const struct listener *found = find_listener(watch, &exact);
	uint16_t ephemeral = seen->netns->inside.first_ephemeral_port;
	struct listener wildcard = exact;

	wildcard.address.host.s6_addr32[3] = INADDR_ANY;
	if (!found && address_is_v4(&seen->local))
		found = find_listener(watch, &wildcard);
	wildcard.address.host = in6addr_any;
	if (!found)
		found = find_listener(watch, &wildcard);
	if (found || seen->local.port >= ephemeral || seen->peer.port < ephemeral)
		return found;
	/* By its ports, it was accepted by a server that has stopped listening. */
	wildcard.address = seen->peer;
	wildcard.address.host = in6addr_any;
	if (find_listener(watch, &wildcard) ||
	    find_listener(watch, &(struct listener){.netns = seen->netns, .address = seen->peer}))
		return NULL;
	take_listener(watch, socket);
	return find_listener(watch, &exact);
}

static int compare_cookies(const void *a, const void *b)
{
	return ORDER(((const struct baseline *)a)->cookie, ((const struct baseline *)b)->cookie);
}

/*
 * A request and its answer take at least a segment each way. Beyond those, a segment that is not
 * full stands for a call, and bulk is taken to move in large calls.
 */
static struct load load_since(const struct tcp_socket *socket, const struct baseline *before)
{
	uint64_t in = (uint32_t)(socket->counts.segments_in - before->segments_in);
	uint64_t out = (uint32_t)(socket->counts.segments_out - before->segments_out);
	uint64_t bytes = socket->counts.bytes - MIN(before->bytes, socket->counts.bytes);
	uint64_t partial = in + out - MIN(in + out, bytes / socket->segment_bytes);
	/* By the totals, a request that spans the watch's start counts, and one at its end does
	 * not. */
	uint32_t answered = MIN(socket->counts.segments_in, socket->counts.segments_out) -
			    MIN(before->segments_in, before->segments_out);
	uint64_t requests = MIN(answered, MIN(in, out) + 1);

	if (!in && !out)
		return (struct load){0};
	return (struct load){bytes, requests, MAX(MAX(2 * requests, partial), bytes / BURST_BYTES)};
}

static void show(struct watch *watch, struct tcp_socket *socket, enum sighting sighting)
{
	struct connection *seen = &socket->connection;

	if (sighting != SEEN_IN_PASSING) {
		const struct baseline *before = SEARCH(&socket->counts, watch->baselines,
						       watch->baseline_count, compare_cookies);

		seen->load = load_since(socket, before ? before : &(struct baseline){0});
		if (sighting == SEEN_CLOSING && !before)
			sighting = SEEN_WHOLE;
	}
	seen->sighting = sighting;
	seen->listener = listener_of(watch, socket);
	watch->see(watch, seen);
}

static void take_baseline(struct watch *watch, struct tcp_socket *socket)
{
	APPEND(watch->baselines, watch->baseline_count, socket->counts);
}

/* A socket without an inode has been closed, or is not yet accepted. */
static void take_sample(struct watch *watch, struct tcp_socket *socket)
{
	if (socket->connection.inode)
		show(watch, socket, SEEN_IN_PASSING);
}

static void take_last(struct watch *watch, struct tcp_socket *socket)
{
	take_sample(watch, socket);
	/* What is left of a closed socket has no counts, and its notice has come. */
	if (socket->connection.inode)
		show(watch, socket, SEEN_OPEN);
}

/* Listeners and refused connections are destroyed too. */
static void take_closing(struct watch *watch, struct tcp_socket *socket)
{
	if (socket->connection.peer.port && socket->counts.bytes)
		show(watch, socket, SEEN_CLOSING);
}

static void subscribe(struct watch *watch, const struct netns *netns)
{
	const struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
					   .nl_groups = 1 << (SKNLGRP_INET_TCP_DESTROY - 1) |
							1 << (SKNLGRP_INET6_TCP_DESTROY - 1)};
	int fd = netns->inside.closings, room = CLOSINGS_BUFFER;

	if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room)))
		setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room));
	if (bind(fd, (const struct sockaddr *)&groups, sizeof(groups)) && !netns->inside.error)
		watch->misses_all_closings = true;
}

static void take_closings(struct watch *watch, const struct netns *netns)
{
	for (int i = 0; i < CLOSINGS_IN_A_ROW; i++)
		if (receive(watch, netns, netns->inside.closings, MSG_DONTWAIT, take_closing) <= 0)
			return;
}

/* While anybody listens for them, the kernel does extra work for each socket that it destroys. */
static void unsubscribe(struct watch *watch, struct netns *netns)
{
	uint32_t memory[SK_MEMINFO_VARS] = {0};

	if (netns->inside.closings < 0)
		return;
	take_closings(watch, netns);
	getsockopt(netns->inside.closings, SOL_SOCKET, SO_MEMINFO, memory,
		   &(socklen_t){sizeof(memory)});
	watch->missed_closings += memory[SK_MEMINFO_DROPS];
	close(netns->inside.closings);
	netns->inside.closings = -1;
}

static void await_closings(struct watch *watch, uint64_t deadline)
{
	const struct networks *networks = watch->networks;
	FREED struct pollfd *polls = allocated(calloc(networks->count + 1, sizeof(*polls)));

	for (size_t i = 0; i < networks->count; i++)
		polls[i] = (struct pollfd){networks->list[i].inside.closings, POLLIN, 0};
	while (clock_until(deadline) &&
	       poll(polls, networks->count, clock_to_milliseconds(clock_until(deadline))) > 0) {
		for (size_t i = 0; i < networks->count; i++)
			if (polls[i].revents)
				take_closings(watch, &networks->list[i]);
		/* Lets them gather, or each would cost a wake-up. */
		clock_sleep(MILLISECOND);
	}
}

static void sample(struct watch *watch, bool is_last)
{
	for (size_t i = 0; i < watch->networks->count; i++) {
		struct netns *netns = &watch->networks->list[i];

		dump(watch, netns, 1 << STATE_LISTEN, false, take_listener);
		if (is_last)
			unsubscribe(watch, netns);
		dump(watch, netns, CONNECTED_STATES, is_last, is_last ? take_last : take_sample);
	}
	watch->samples++;
}

void watch_traffic(struct watch *watch, uint64_t duration)
{
	uint64_t start = clock_now();

	for (size_t i = 0; i < watch->networks->count; i++) {
		struct netns *netns = &watch->networks->list[i];

		dump(watch, netns, 1 << STATE_LISTEN, false, take_listener);
		dump(watch, netns, CONNECTED_STATES, true, take_baseline);
		subscribe(watch, netns);
	}
	SORT(watch->baselines, watch->baseline_count, compare_cookies);

	uint64_t end = start + duration, next = clock_after((clock_now() - start) * SAMPLE_THRIFT);
	while (clock_until(end) && (!watch->goes_on || watch->goes_on(watch, clock_until(end)))) {
		await_closings(watch, MIN(MIN(next, end), clock_after(LONGEST_SLEEP)));
		if (clock_until(next) || !clock_until(end))
			continue;
		uint64_t before = clock_of_thread();
		sample(watch, false);
		next = clock_after(
			MAX((clock_of_thread() - before) * SAMPLE_THRIFT, SHORTEST_SAMPLE_GAP));
	}
	/* From the start of one dump to that of the other, which is the same for every socket. */
	watch->elapsed = clock_now() - start;
	sample(watch, true);
}

void watch_release(struct watch *watch)
{
	tdestroy(watch->listeners, free);
	free(watch->baselines);
}
