/* The rsocket behind a direct socket, and the calls that only pass through to it. */
#include "direct/direct.h"

#include <rdma/rsocket.h>
#include <sys/ioctl.h>

#include "base/heap.h"
#include "core/control.h"
#include "core/process.h"
#include "direct/internal.h"
#include "rsocket/calls/calls.h"
#include "rsocket/datagram/datagram.h"
#include "stream/lookup.h"

#define USUAL_TIMEOUT (2 * SECOND)

/* Set before the first direct endpoint enters the table. Spares other programs a lookup. */
static _Atomic bool is_in_use;

static struct rsocket_settings preload_settings(void)
{
	struct rsocket_settings settings = *rsocket_default_settings();

	rsocket_sizes_from_environment(&settings.sizes);
	return settings;
}

static struct rsocket_settings settings_for(const struct route *route)
{
	struct rsocket_settings settings = preload_settings();

	if (route->via != VIA_ANY)
		settings.via = route->via == VIA_VERBS ? RSOCKET_VIA_VERBS : RSOCKET_VIA_SHM;
	if (route->buffer != RULE_UNSET)
		settings.sizes.send_buffer = settings.sizes.recv_buffer =
			size_min(route->buffer, BUFFER_SIZE_LIMIT);
	settings.avoids_tcp_ports = route->handshake != HANDSHAKE_MPA;
	settings.sizes.traffic_class = route->traffic_class;
	if (route->spin != RULE_UNSET)
		settings.spin = route->spin;
	settings.timeout = route->timeout == RULE_UNSET ? USUAL_TIMEOUT : route->timeout;
	return settings;
}

bool direct_adopt(struct rsocket *rsocket, const struct route *route,
		  const struct endpoint_ops *ops)
{
	struct direct *direct = heap_take(sizeof(*direct));

	if (!direct)
		return false;
	is_in_use = true;
	direct->route = route;
	rsocket->context = direct;
	rsocket->endpoint.ops = ops;
	return true;
}

struct rsocket *direct_create(int fd, const struct route *route, const struct endpoint_ops *ops)
{
	struct rsocket_settings settings = settings_for(route);
	struct rsocket *rsocket =
		rsocket_create(fd, sys_get_int_option(fd, SOL_SOCKET, SO_DOMAIN), &settings);

	if (!rsocket)
		return NULL;
	if (!direct_adopt(rsocket, route, ops)) {
		rsocket_discard(rsocket);
		return NULL;
	}
	rsocket_load_options(rsocket, fd);
	return rsocket;
}

int direct_bind_alike(struct rsocket *rsocket, int fd)
{
	struct address local;

	if (!address_of_local_end(&local, fd) || (!local.port && address_is_wildcard(&local)))
		return 0;
	return rsocket_bind(rsocket, (struct name){.ip = local});
}

void direct_open_record(struct rsocket *rsocket, const struct lane *lane)
{
	struct direct *direct = rsocket->context;

	direct->record = status_open(rsocket->fd, &rsocket->local.ip, &rsocket->peer.ip);
	if (lane->ops->fabric)
		direct->record->fabric = lane->ops->fabric(lane);
	direct->record->path = direct->record->lane_path = path_of_lane(lane);
	direct->tap = (struct tap){.id = clock_now(),
				   .local = rsocket->local.ip,
				   .peer = rsocket->peer.ip,
				   .connected_here = !direct->was_accepted,
				   .record = direct->record};
}

void direct_watch_notices(void)
{
	control_heed_notice();
	if (service_hold())
		return;
	control_watch();
	service_release();
}

void direct_free(struct endpoint *endpoint)
{
	struct direct *direct = direct_of(endpoint);

	if (direct->record)
		status_close(direct->record);
	heap_give(direct);
	rsocket_ops.free(endpoint);
}

void direct_note_socket(int fd, int domain, int type, int protocol)
{
	if ((type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != SOCK_DGRAM ||
	    (domain != AF_INET && domain != AF_INET6) || (protocol && protocol != IPPROTO_UDP) ||
	    !process_routes_datagrams(domain, protocol) || fork_memory_was_borrowed())
		return;
	guard_enter();
	struct rsocket_settings settings = preload_settings();
	is_in_use = true;
	datagram_install(fd, domain, &settings);
	guard_leave();
}

/* A direct connection or a datagram rsocket. */
static bool is_rsocket(struct endpoint *endpoint)
{
	return endpoint &&
	       (is_datagram(endpoint) || (endpoint->ops == &direct_connection_ops &&
					  endpoint->managed && !direct_is_in_handshake(endpoint)));
}

bool direct_is_rsocket(int fd)
{
	LOOKED_UP struct endpoint *endpoint = is_in_use ? lookup_begin(fd) : NULL;

	return is_rsocket(endpoint);
}

bool direct_shutdown(int fd, int how, int *result)
{
	LOOKED_UP struct endpoint *endpoint = is_in_use ? lookup_begin(fd) : NULL;

	if (endpoint && endpoint->ops == &direct_listener_ops && how != SHUT_WR) {
		direct_of(endpoint)->next_start = FOREVER;
		rsocket_shutdown(rsocket_of(endpoint), how);
	}
	if (endpoint && endpoint->ops == &direct_connection_ops && direct_is_in_handshake(endpoint))
		direct_finish_handshake(endpoint);
	if (!is_rsocket(endpoint))
		return false;
	*result = rshutdown(fd, how);
	return true;
}

void direct_correct_count(struct endpoint *endpoint, unsigned request, unaligned_int *count)
{
	if (request == FIONREAD && is_rsocket(endpoint))
		*count = is_datagram(endpoint) ? datagram_next_size(endpoint)
					       : rsocket_unread(rsocket_of(endpoint));
}
