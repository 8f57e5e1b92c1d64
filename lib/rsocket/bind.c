/* A port is held twice: as a local name, and in the connection manager if a device serves it. */
#include "rsocket/internal.h"

/* A port that is free locally may be taken in the connection manager. */
#define EPHEMERAL_ATTEMPTS 16

static struct rsocket_options options_of(struct rsocket *rsocket)
{
	lock_acquire(&rsocket->send_lock);
	struct rsocket_options options = rsocket->options;
	lock_release(&rsocket->send_lock);
	return options;
}

int rsocket_bind_id(struct rsocket *rsocket, const struct name *name, bool reuses_address)
{
	union socket_name address = name_to_socket(name, AF_UNSPEC);
	int one_family = address.any.sa_family == AF_INET || options_of(rsocket).v6_only;
	int reuses = reuses_address;
	int error = verbs_id_open(&rsocket->id, RDMA_PS_TCP, rsocket_on_listener_event);

	if (error)
		return error;

	struct rdma_cm_id *id = rsocket->id.cm;
	if (reuses)
		rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &reuses, sizeof(int));
	if (address.any.sa_family != AF_IB)
		rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family,
				sizeof(int));
	if (rdma_bind_addr(id, &address.any) == 0)
		return 0;
	error = -errno;
	verbs_id_close(&rsocket->id);
	return error;
}

static int bind_ip(struct rsocket *rsocket, struct name *name, struct rsocket_options options)
{
	enum rsocket_via via = rsocket->settings.via;
	struct local_port port = {.address = name->ip};
	bool v4 = address_is_v4(&port.address);

	if (v4 && options.v6_only)
		return -EINVAL;
	port.dual_stack = !v4 && !options.v6_only && address_is_wildcard(&port.address);
	int fd = local_bind(&port), error = 0;
	if (fd < 0)
		return fd;
	rsocket->unix_fd = fd;
	rsocket->port = port;

	struct name bound = {.ip = port.address};
	/* The connection manager takes a loopback address for the wildcard, open to everyone. */
	if (via != RSOCKET_VIA_SHM && !address_is_loopback(&port.address))
		error = rsocket_bind_id(rsocket, &bound, options.reuses_address);
	else if (via == RSOCKET_VIA_VERBS)
		error = -ENODEV;
	if (error == -EADDRINUSE || (error && via == RSOCKET_VIA_VERBS)) {
		rsocket_close_unix(rsocket);
		return error;
	}
	*name = bound;
	return 0;
}

int rsocket_claim_port(struct rsocket *rsocket, struct name name)
{
	struct rsocket_options options = options_of(rsocket);
	int error;

	if (rsocket->family == AF_IB) {
		error = rsocket_bind_id(rsocket, &name, options.reuses_address);
		if (!error)
			name = name_from_socket(rdma_get_local_addr(rsocket->id.cm));
	} else {
		int attempts = name.ip.port ? 1 : EPHEMERAL_ATTEMPTS;

		do
			error = bind_ip(rsocket, &name, options);
		while (error == -EADDRINUSE && --attempts);
	}
	if (!error)
		rsocket_set_local_name(rsocket, name);
	return error;
}

static int run_bind(void *argument)
{
	struct name_call *call = argument;
	int error = rsocket_hold_service(call->rsocket);

	if (error)
		return error;
	if (call->rsocket->state != RSOCKET_IDLE || rsocket_is_bound(call->rsocket))
		return -EINVAL;
	error = rsocket_claim_port(call->rsocket, call->name);
	if (error)
		rsocket_release_service(call->rsocket);
	return error;
}

int rsocket_bind(struct rsocket *rsocket, struct name name)
{
	return service_call(run_bind, &(struct name_call){rsocket, name});
}
