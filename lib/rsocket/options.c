/* Socket options. The kernel's socket checks and keeps all but those that are answered here. */
#include <netinet/tcp.h>
#include <rdma/rsocket.h>

#include "base/pool.h"
#include "rsocket/internal.h"

#define ROUTE_BYTES_LIMIT 4096

void rsocket_load_options(struct rsocket *rsocket, int fd)
{
	bool probes = sys_get_int_option(fd, SOL_SOCKET, SO_KEEPALIVE) > 0;
	int idle = probes ? sys_get_int_option(fd, IPPROTO_TCP, TCP_KEEPIDLE) : 0;
	struct linger linger = {0};

	endpoint_load_settings(&rsocket->endpoint, fd);
	sys_getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	struct rsocket_options options = {
		.keep_alive = idle > 0 ? (uint64_t)idle * SECOND : 0,
		.traffic_class = socket_traffic_class(fd),
		.resets_on_close = linger.l_onoff && !linger.l_linger,
		.v6_only = rsocket->family == AF_INET6 &&
			   sys_get_int_option(fd, IPPROTO_IPV6, IPV6_V6ONLY) > 0,
		.reuses_address = sys_get_int_option(fd, SOL_SOCKET, SO_REUSEADDR) > 0,
	};
	rsocket_lock(rsocket);
	struct lane *lane = rsocket->flow.lane;
	if (lane && options.keep_alive != rsocket->options.keep_alive)
		lane->ops->keep_alive(lane, options.keep_alive);
	rsocket->options = options;
	rsocket_unlock(rsocket);
	/* A lower SO_RCVLOWAT may have made it readable. */
	endpoint_notify(&rsocket->endpoint);
}

static int set_route(struct rsocket *rsocket, bool fixed, const void *value, socklen_t length)
{
	if (fixed || !length || length > ROUTE_BYTES_LIMIT || length % sizeof(struct ibv_path_data))
		return -EINVAL;
	if (!io_can_access(value, length, false))
		return -EFAULT;

	void *route = pages_take(length);
	if (!route)
		return -ENOMEM;
	pages_give(rsocket->route.iov_base, rsocket->route.iov_len);
	rsocket->route = (struct iovec){memcpy(route, value, length), length};
	return 0;
}

static int set_in_kernel(struct rsocket *rsocket, int fd, int level, int name, const void *value,
			 socklen_t length)
{
	int error = option_is_usual(level, name) ? 0 : single_fd_end(rsocket);
	int placeholder = error ? error : single_fd_borrow_placeholder(rsocket, fd);

	if (placeholder < 0)
		return placeholder;
	error = sys_setsockopt(placeholder, level, name, value, length);
	if (!error)
		rsocket_load_options(rsocket, placeholder);
	single_fd_return_placeholder(rsocket, placeholder);
	return error;
}

int rsocket_set_option(struct rsocket *rsocket, int fd, int level, int name, const void *value,
		       socklen_t length)
{
	int error;

	if (!option_is_size(level, name))
		return set_in_kernel(rsocket, fd, level, name, value, length);
	rsocket_lock(rsocket);
	bool fixed = rsocket->state != RSOCKET_IDLE && rsocket->state != RSOCKET_LISTENING;
	if (level == SOL_RDMA && name == RDMA_ROUTE)
		error = set_route(rsocket, fixed, value, length);
	else
		error = option_set_size(&rsocket->settings.sizes, fixed, level, name, value,
					length);
	rsocket_unlock(rsocket);
	return error;
}

static int get_locked(struct rsocket *rsocket, int level, int name, void *value, socklen_t *length)
{
	if (level == SOL_RDMA && name == RDMA_ROUTE)
		return option_give_bytes(rsocket->route.iov_base, rsocket->route.iov_len, value,
					 length);
	if (option_is_size(level, name))
		return option_get_size(rsocket->settings.sizes, level, name, value, length);
	if (name == SO_ERROR)
		return option_give_number(rsocket_take_error(rsocket), value, length);
	if (name == SO_ACCEPTCONN)
		return option_give_number(rsocket->state == RSOCKET_LISTENING, value, length);
	return option_give_number(rsocket->family, value, length);
}

int rsocket_get_option(struct rsocket *rsocket, int fd, int level, int name, void *value,
		       socklen_t *length)
{
	bool is_state = level == SOL_SOCKET &&
			(name == SO_ERROR || name == SO_ACCEPTCONN || name == SO_DOMAIN);
	int error;

	if (is_state || option_is_size(level, name)) {
		lock_acquire(&rsocket->recv_lock);
		error = get_locked(rsocket, level, name, value, length);
		lock_release(&rsocket->recv_lock);
		return error;
	}

	int placeholder = single_fd_borrow_placeholder(rsocket, fd);
	if (placeholder < 0)
		return placeholder;
	error = (int)sys_call(SYS_getsockopt, placeholder, level, name, value, length);
	single_fd_return_placeholder(rsocket, placeholder);
	if (!error && level == IPPROTO_TCP && name == TCP_INFO && *length &&
	    rsocket->state == RSOCKET_CONNECTED)
		*((uint8_t *)value + offsetof(struct tcp_info, tcpi_state)) = TCP_ESTABLISHED;
	return error;
}
