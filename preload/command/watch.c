#include "command/watch.h"

#include "core/policy.h"

#define LONGEST_SLEEP (100 * MILLISECOND)
#define SHORTEST_SAMPLE_GAP (20 * MILLISECOND)
/* Samples are this many times their own cost apart. */
#define SAMPLE_THRIFT 20

void load_add(struct load *sum, const struct load *more)
{
	if (more->gain > sum->gain || !sum->connections) {
		sum->local = more->local;
		sum->peer = more->peer;
	}
	sum->bytes += more->bytes;
	sum->requests += more->requests;
	sum->calls += more->calls;
	sum->connections += more->connections;
	sum->closed += more->closed;
	sum->sightings += more->sightings;
	sum->gain += more->gain;
}

static int compare_services(const void *first, const void *second)
{
	const struct service *a = first, *b = second;

	return ORDER(a->netns, b->netns)
		       ?: ORDER(a->role, b->role) ?: compare_addresses(&a->address, &b->address);
}

/* None is ever forgotten, since connections may outlive their listener. */
static struct service *add_service(struct watch *watch, const struct netns *netns,
				   enum rule_role role, const struct tcp_socket *socket)
{
	const struct service key = {netns, role, role == ROLE_LISTEN ? socket->local : socket->peer,
				    .number = watch->services.count};
	struct service *service = index_add(&watch->index, &key);

	if (!service->link.list)
		list_append(&watch->services, &service->link);
	if (role == ROLE_LISTEN) {
		service->listener_inode = socket->inode;
		service->user = socket->user;
		service->knows_user = true;
	}
	return service;
}

/* The listener that a connection to this address would reach, or NULL. */
static struct service *listener_at(struct watch *watch, const struct netns *netns,
				   struct address address)
{
	struct service key = {netns, ROLE_LISTEN, .address = address};
	struct service *found = index_find(&watch->index, &key);

	key.address.host.s6_addr32[3] = INADDR_ANY;
	if (!found && address_is_v4(&address))
		found = index_find(&watch->index, &key);
	key.address.host = in6addr_any;
	return found ?: index_find(&watch->index, &key);
}

static struct service *service_of(struct watch *watch, const struct netns *netns,
				  const struct tcp_socket *socket)
{
	struct service *listener = listener_at(watch, netns, socket->local);

	if (listener)
		return listener;
	/* By its ports, it may have been accepted by a server that has stopped listening. */
	bool was_accepted = socket->local.port < netns->first_ephemeral_port &&
			    socket->peer.port >= netns->first_ephemeral_port &&
			    !listener_at(watch, netns, socket->peer);
	return add_service(watch, netns, was_accepted ? ROLE_LISTEN : ROLE_CONNECT, socket);
}

/*
 * A request and its answer take at least a segment each way. Beyond those, a segment that is not
 * full stands for a call, and bulk is taken to move in large calls.
 */
static struct load load_between(const struct tcp_socket *before, const struct tcp_socket *now)
{
	struct load load = {.connections = 1, .local = now->local, .peer = now->peer};
	uint64_t in = (uint32_t)(now->segments_in - before->segments_in);
	uint64_t out = (uint32_t)(now->segments_out - before->segments_out);
	/* By the totals, so that a request counts in the watch in which it is answered. */
	uint32_t answered = MIN(now->segments_in, now->segments_out) -
			    MIN(before->segments_in, before->segments_out);

	if (!in && !out)
		return load;
	load.bytes = now->bytes - MIN(before->bytes, now->bytes);
	load.requests = MIN(answered, MIN(in, out) + 1);
	uint64_t partial = in + out - MIN(in + out, load.bytes / now->segment_bytes);
	load.calls = MAX(MAX(2 * load.requests, partial), load.bytes / BURST_BYTES);
	return load;
}

/* `spans` is how many of the policy's periods the load was spread over. */
static uint64_t gain_of(const struct load *load, double spans, uint64_t pause)
{
	if ((double)load->calls < BUSY_CALLS * spans && (double)load->bytes < BUSY_BYTES * spans)
		return 0;
	/* Large calls with long pauses stay on TCP, whose buffers are warmer. */
	if (pause > BURST_PAUSE && load->bytes > CALLS_OF_BURST * load->requests * BURST_BYTES)
		return 0;
	return policy_gain(load->calls, load->bytes);
}

static void add_load(struct watch *watch, struct service *service, const struct tcp_socket *socket,
		     const struct load *load)
{
	load_add(&service->loads[networks_place(&watch->networks, service->netns, socket)], load);
	load_add(&service->all, load);
}

/* Returns whether there were any. */
static bool take_closings(struct watch *watch, const struct netns *netns)
{
	RELEASED size_t mark = memory_mark();
	tcp_sockets closed = diag_notices(netns->closings);

	entries_each(socket, closed) {
		/* Listeners and refused connections are destroyed too. */
		if (!socket->peer.port || !socket->bytes)
			continue;
		const struct tcp_socket *before = SEARCH(socket, netns->baseline, compare_uint64);
		struct load load = load_between(before ?: &(struct tcp_socket){0}, socket);

		load.closed = 1;
		load.gain = gain_of(&load, 1, socket->pause);
		load.gain -= before ? 0 : MIN(load.gain, COST_OF_LEASE);
		add_load(watch, service_of(watch, netns, socket), socket, &load);
	}
	return closed.count;
}

/* A connection that outlives the watch is taken to go on as it did. */
static void take_open(struct watch *watch, struct service *service, const struct tcp_socket *socket)
{
	const struct tcp_socket *before = SEARCH(socket, service->netns->baseline, compare_uint64);
	const struct address *client =
		service->role == ROLE_LISTEN ? &socket->peer : &socket->local;
	struct load load = load_between(before ?: &(struct tcp_socket){0}, socket);

	load.gain = gain_of(&load, (double)watch->elapsed / (double)BUSY_SPAN, socket->pause);
	add_load(watch, service, socket, &load);
	if (load.bytes)
		APPEND(watch->ends,
		       ((struct open_end){*client,
					  address_is_loopback(client) ? service->netns : NULL,
					  service, socket->inode, load.gain}));
	if (load.bytes < service->busiest_bytes)
		return;
	service->busiest_bytes = load.bytes;
	service->busiest_inode = socket->inode;
	if (service->role == ROLE_CONNECT) {
		service->user = socket->user;
		service->knows_user = true;
	}
}

static tcp_sockets dump(struct netns *netns, uint32_t states, bool with_counts)
{
	tcp_sockets found = {0};

	netns->error = netns->error ?: diag_dump(netns->requests, states, with_counts, &found);
	return found;
}

static void take_listeners(struct watch *watch, struct netns *netns)
{
	tcp_sockets listeners = dump(netns, STATES_LISTENING, false);

	entries_each(each, listeners)
		add_service(watch, netns, ROLE_LISTEN, each);
}

static void take_connections(struct watch *watch, struct netns *netns, bool is_last)
{
	tcp_sockets connections = dump(netns, STATES_CONNECTED, is_last);

	entries_each(socket, connections) {
		/* What is left of a closed socket has no counts, and has a notice instead. */
		if (!socket->inode)
			continue;
		struct service *service = service_of(watch, netns, socket);

		add_load(watch, service, socket, &(struct load){.sightings = 1});
		if (is_last)
			take_open(watch, service, socket);
	}
}

/* Returns when the next is due. */
static uint64_t sample(struct watch *watch)
{
	RELEASED size_t mark = memory_mark();
	uint64_t before = clock_of_thread();

	entries_each(netns, watch->networks) {
		take_listeners(watch, netns);
		take_connections(watch, netns, false);
	}
	watch->samples++;
	return clock_after(MAX((clock_of_thread() - before) * SAMPLE_THRIFT, SHORTEST_SAMPLE_GAP));
}

static void await_closings(struct watch *watch, struct pollfd *polls, uint64_t deadline)
{
	while (clock_until(deadline) && poll(polls, watch->networks.count,
					     clock_to_milliseconds(clock_until(deadline))) > 0) {
		for (size_t i = 0; i < watch->networks.count; i++)
			if (polls[i].revents)
				take_closings(watch, &watch->networks.items[i]);
		/* Lets them gather, or each would cost a wake-up. */
		clock_sleep(MILLISECOND);
	}
}

void watch_traffic(struct watch *watch, uint64_t duration)
{
	struct pollfd *polls = zeroed(watch->networks.count, sizeof(*polls));
	uint64_t start = clock_now(), end = start + duration;

	watch->index = (struct index){compare_services, sizeof(struct service), NULL};
	entries_each(netns, watch->networks) {
		take_listeners(watch, netns);
		netns->baseline = dump(netns, STATES_CONNECTED, true);
		watch->misses_all_closings |= !diag_subscribe(netns->closings) && !netns->error;
		SORT(netns->baseline, compare_uint64);
		polls[netns - watch->networks.items] = (struct pollfd){netns->closings, POLLIN, 0};
	}
	uint64_t next = clock_after((clock_now() - start) * SAMPLE_THRIFT);
	while (clock_until(end) && !interruption) {
		if (watch->shows_progress)
			show_progress("watching %zu ports: %" PRIu64 " s left",
				      watch->services.count, howmany(clock_until(end), SECOND));
		await_closings(watch, polls, MIN(MIN(next, end), clock_after(LONGEST_SLEEP)));
		if (!clock_until(next) && clock_until(end))
			next = sample(watch);
	}
	/* From the start of one dump to that of the other, which is the same for every socket. */
	watch->elapsed = clock_now() - start;
	watch->samples++;
	entries_each(netns, watch->networks) {
		take_listeners(watch, netns);
		watch->missed_closings += diag_unsubscribe(netns->closings);
		while (take_closings(watch, netns))
			;
		close_variable(&netns->closings);
		take_connections(watch, netns, true);
		close_variable(&netns->requests);
	}
}
