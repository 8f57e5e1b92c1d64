/* Lookups that end in an event: by name, or of a service at InfiniBand's subnet administrator. */
#include <ctype.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <stdlib.h>

#include "cm/id.h"

/* As many as fit the 16-bit size of a reply. */
#define MAX_SERVICES                                                                               \
	((UINT16_MAX - sizeof(struct ucma_abi_query_ib_service_resp)) /                            \
	 sizeof(struct ucma_user_service_rec))

int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info)
{
	if (!id || !info)
		return with_errno(-EINVAL);
	struct rdma_addrinfo *result = atomic_exchange(&cm_id_of(id)->resolved, NULL);
	if (!result)
		return with_errno(-ENOENT);
	cm_id_of(id)->resolving = false;
	*info = result;
	return 0;
}

static int error_of_lookup(int code)
{
	switch (code) {
	case -1:
	case EAI_SYSTEM:
		return cm_last_error();
	case EAI_AGAIN:
		return -EAGAIN;
	case EAI_MEMORY:
		return -ENOMEM;
	case EAI_FAMILY:
		return -EAFNOSUPPORT;
	case EAI_SOCKTYPE:
		return -EINVAL;
	default:
		return -ENOENT;
	}
}

static int look_up_name(struct cm_id *id, const char *node, const char *service,
			const struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *result = NULL;
	int code = rdma_getaddrinfo(node, service, hints, &result);

	if (code)
		return error_of_lookup(code);
	id->resolved = result;
	return cm_own_event_post(id, RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0, 0);
}

static int describe_service(const char *service, struct ucma_abi_ib_service *to)
{
	char *end;

	if (!service || !*service)
		return -EINVAL;
	errno = 0;
	uint64_t number = strtoull(service, &end, 0);
	if (isdigit((unsigned char)*service) && !*end) {
		to->service_id = number;
		to->flags = UCMA_IB_SERVICE_FLAG_ID;
		return errno ? -EINVAL : 0;
	}
	size_t length = strlen(service);
	if (length >= sizeof(to->service_name))
		return -EINVAL;
	memcpy(to->service_name, service, length + 1);
	to->flags = UCMA_IB_SERVICE_FLAG_NAME;
	return 0;
}

static int look_up_service(struct cm_id *id, const char *service)
{
	struct ucma_abi_resolve_ib_service command;

	memset(&command, 0, sizeof(command));
	command.id = id->handle;
	int error = cm_is_on_infiniband(id) ? describe_service(service, &command.ibs) : -EINVAL;
	if (error)
		return error;
	error = cm_tell(id->public.channel, UCMA_CMD_RESOLVE_IB_SERVICE, &command);
	if (error != -EINVAL)
		return error;
	/* A kernel that knows the command objects to a wrong handle with ENOENT. */
	command.id = CM_NO_HANDLE;
	error = cm_tell(id->public.channel, UCMA_CMD_RESOLVE_IB_SERVICE, &command);
	return error == -EINVAL ? -EOPNOTSUPP : -EINVAL;
}

static struct rdma_addrinfo *entry_for(struct cm_id *id, const struct ucma_user_service_rec *record)
{
	struct sockaddr *source = rdma_get_local_addr(&id->public);
	struct sockaddr_ib destination = {
		.sib_family = AF_IB,
		.sib_pkey = record->pkey,
		.sib_sid = record->id,
		.sib_sid_mask = UINT64_MAX,
	};

	memcpy(&destination.sib_addr, record->gid, sizeof(record->gid));
	return cm_addrinfo_copy(&(struct rdma_addrinfo){
		.ai_flags = RAI_SA,
		.ai_family = AF_IB,
		.ai_qp_type = id->public.qp_type,
		.ai_port_space = RDMA_PS_IB,
		.ai_src_len = source->sa_family == AF_IB ? sizeof(destination) : 0,
		.ai_dst_len = sizeof(destination),
		.ai_src_addr = source,
		.ai_dst_addr = (struct sockaddr *)&destination,
	});
}

static int collect_services(struct cm_id *id, struct rdma_addrinfo **list)
{
	struct ucma_abi_query command = {.id = id->handle, .option = UCMA_QUERY_IB_SERVICE};
	struct {
		struct ucma_abi_query_ib_service_resp head;
		struct ucma_user_service_rec records[MAX_SERVICES];
	} *reply = calloc(1, sizeof(*reply));

	if (!reply)
		return -ENOMEM;
	int error = cm_ask(id->public.channel, UCMA_CMD_QUERY, &command, reply);
	if (!error && !reply->head.num_service_recs)
		error = -ENOENT;
	for (size_t at = 0; !error && at < reply->head.num_service_recs && at < MAX_SERVICES;
	     at++) {
		*list = entry_for(id, &reply->records[at]);
		if (*list)
			list = &(*list)->ai_next;
		else
			error = -ENOMEM;
	}
	free(reply);
	return error;
}

int cm_lookup_finish(struct cm_id *id, int status)
{
	struct rdma_addrinfo *list = NULL;
	int error = status ? status : collect_services(id, &list);

	if (error)
		rdma_freeaddrinfo(list);
	rdma_freeaddrinfo(atomic_exchange(&id->resolved, error ? NULL : list));
	if (error)
		id->resolving = false;
	return error;
}

static bool is_service_query(const char *node, const struct rdma_addrinfo *hints)
{
	return !node && !(hints->ai_flags & RAI_DNS);
}

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints)
{
	struct cm_id *self = cm_id_of(id);
	bool from_administrator = hints && hints->ai_flags & RAI_SA;

	if (!id)
		return with_errno(-EINVAL);
	if (from_administrator && !is_service_query(node, hints))
		return with_errno(-EOPNOTSUPP);
	if (atomic_exchange(&self->resolving, true))
		return with_errno(-EBUSY);
	struct cm_id *waiter = cm_waiter(self);
	int error = from_administrator ? look_up_service(self, service)
				       : look_up_name(self, node, service, hints);
	if (error) {
		rdma_freeaddrinfo(atomic_exchange(&self->resolved, NULL));
		self->resolving = false;
	}
	return with_errno(cm_complete(waiter, error));
}

static bool ask_through(struct ibv_context *verbs, uint8_t port, const char *service,
			const struct rdma_addrinfo *hints, struct rdma_addrinfo **found)
{
	struct sockaddr_ib local = {
		.sib_family = AF_IB,
		.sib_sid = htobe64(RDMA_IB_PS_IB),
		.sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK),
	};
	struct ibv_port_attr state;
	union ibv_gid gid;
	struct rdma_cm_id *id;

	if (ibv_query_port(verbs, port, &state) || state.state != IBV_PORT_ACTIVE ||
	    state.link_layer == IBV_LINK_LAYER_ETHERNET || ibv_query_gid(verbs, port, 0, &gid) ||
	    ibv_query_pkey(verbs, port, 0, &local.sib_pkey))
		return false;
	memcpy(&local.sib_addr, &gid, sizeof(gid));
	if (cm_id_create(NULL, &id, NULL, RDMA_PS_IB, hints->ai_qp_type ?: IBV_QPT_RC))
		return false;
	bool answered = !rdma_bind_addr(id, (struct sockaddr *)&local) &&
			!rdma_resolve_addrinfo(id, NULL, service, hints) &&
			!rdma_query_addrinfo(id, found);
	rdma_destroy_id(id);
	return answered;
}

int cm_lookup_service(const char *node, const char *service, const struct rdma_addrinfo *hints,
		      struct rdma_addrinfo **found)
{
	bool answered = false;

	if (!is_service_query(node, hints))
		return -EOPNOTSUPP;
	if (!service)
		return -EINVAL;
	struct ibv_context **devices = rdma_get_devices(NULL);
	for (struct ibv_context **verbs = devices; verbs && *verbs && !answered; verbs++) {
		struct ibv_device_attr device;

		if (ibv_query_device(*verbs, &device))
			continue;
		for (int port = 1; port <= device.phys_port_cnt && !answered; port++)
			answered = ask_through(*verbs, (uint8_t)port, service, hints, found);
	}
	rdma_free_devices(devices);
	return answered ? 0 : -ENOENT;
}
