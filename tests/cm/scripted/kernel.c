#include "cm/scripted/kernel.h"

#include <sys/eventfd.h>

#include "cm/acm.h"
#include "cm/node.h"
#include "cm/scripted/verbs.h"

#define CAPACITY 64
#define QUERY_SERVICES 3
#define AT(address) ((void *)(uintptr_t)(address))

struct scripted_kernel kernel = {.known_commands = CMD_COUNT, .guid = FIRST_GUID, .path_count = 1};

static struct kernel_id {
	bool live, on_device;
	int fd; /* a semaphore that counts the channel's events */
	uint64_t uid;
	uint32_t reported;
	struct sockaddr_storage source, destination;
} ids[CAPACITY];
static uint32_t id_count;

static struct {
	struct kernel_id *id; /* NULL once it is gone */
	struct rdma_ucm_event_resp event;
} queue[CAPACITY];
static size_t queue_length;

/* The size of each command, and where its id is; -1 for none. */
#define FORM(type)                                                                                 \
	{                                                                                          \
		sizeof(struct type), offsetof(struct type, id)                                     \
	}
static const struct {
	size_t size;
	long id_at;
} forms[CMD_COUNT] = {
	[RDMA_USER_CM_CMD_CREATE_ID] = {sizeof(struct rdma_ucm_create_id), -1},
	[RDMA_USER_CM_CMD_GET_EVENT] = {sizeof(struct rdma_ucm_get_event), -1},
	[RDMA_USER_CM_CMD_DESTROY_ID] = FORM(rdma_ucm_destroy_id),
	[RDMA_USER_CM_CMD_RESOLVE_IP] = FORM(rdma_ucm_resolve_ip),
	[RDMA_USER_CM_CMD_RESOLVE_ROUTE] = FORM(rdma_ucm_resolve_route),
	[RDMA_USER_CM_CMD_CONNECT] = FORM(rdma_ucm_connect),
	[RDMA_USER_CM_CMD_LISTEN] = FORM(rdma_ucm_listen),
	[RDMA_USER_CM_CMD_ACCEPT] = FORM(rdma_ucm_accept),
	[RDMA_USER_CM_CMD_REJECT] = FORM(rdma_ucm_reject),
	[RDMA_USER_CM_CMD_DISCONNECT] = FORM(rdma_ucm_disconnect),
	[RDMA_USER_CM_CMD_INIT_QP_ATTR] = FORM(rdma_ucm_init_qp_attr),
	[RDMA_USER_CM_CMD_SET_OPTION] = FORM(rdma_ucm_set_option),
	[RDMA_USER_CM_CMD_NOTIFY] = FORM(rdma_ucm_notify),
	[RDMA_USER_CM_CMD_LEAVE_MCAST] = FORM(rdma_ucm_destroy_id),
	[RDMA_USER_CM_CMD_MIGRATE_ID] = FORM(rdma_ucm_migrate_id),
	[RDMA_USER_CM_CMD_QUERY] = FORM(rdma_ucm_query),
	[RDMA_USER_CM_CMD_BIND] = FORM(rdma_ucm_bind),
	[RDMA_USER_CM_CMD_RESOLVE_ADDR] = FORM(rdma_ucm_resolve_addr),
	[RDMA_USER_CM_CMD_JOIN_MCAST] = FORM(rdma_ucm_join_mcast),
	[CMD_RESOLVE_SERVICE] = {88, 0},
	[CMD_WRITE_EVENT] = {320, 0},
};

static uint32_t add_id(struct kernel_id id)
{
	ck_assert_uint_lt(id_count, CAPACITY);
	id.live = true;
	ids[id_count] = id;
	kernel.live_ids++;
	return id_count++;
}

static void post(struct kernel_id *id, struct rdma_ucm_event_resp event)
{
	ck_assert_uint_lt(queue_length, CAPACITY);
	if (!event.uid)
		event.uid = id->uid;
	event.id = (uint32_t)(id - ids);
	if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
		event.id = add_id((struct kernel_id){.fd = id->fd, .on_device = true});
	queue[queue_length].id = id;
	queue[queue_length++].event = event;
	eventfd_write(id->fd, 1);
}

void kernel_post(const struct rdma_cm_id *id, struct rdma_ucm_event_resp event)
{
	for (uint32_t at = 0; at < id_count; at++) {
		if (ids[at].live && ids[at].uid == (uintptr_t)id) {
			post(&ids[at], event);
			return;
		}
	}
	ck_abort_msg("the kernel does not know this id");
}

static void post_type(struct kernel_id *id, enum rdma_cm_event_type type)
{
	post(id, (struct rdma_ucm_event_resp){.event = type});
}

static void answer(uint64_t response, size_t room, const void *reply, size_t size)
{
	ck_assert_uint_ge(room, size);
	memcpy(AT(response), reply, size);
}

static int get_event(int fd, uint64_t response, size_t room)
{
	for (size_t at = 0; at < queue_length; at++) {
		if (!queue[at].id || queue[at].id->fd != fd)
			continue;
		answer(response, room, &queue[at].event, sizeof(queue[at].event));
		queue[at].id->reported++;
		queue[at].id = NULL;
		return eventfd_read(fd, &(eventfd_t){0});
	}
	return -EAGAIN;
}

static void query(struct kernel_id *id, const struct rdma_ucm_query *command, size_t room)
{
	struct rdma_ucm_query_addr_resp addresses = {
		.node_guid = id->on_device ? kernel.guid : 0,
		.port_num = id->on_device ? 2 : 0,
		.pkey = htobe16(0x8001),
		.ibdev_index = kernel.index,
	};
	char *list = (char *)AT(command->response) + 8;

	if (command->option == RDMA_USER_CM_QUERY_PATH) {
		answer(command->response, room, &kernel.path_count, sizeof(uint32_t));
		answer((uintptr_t)list, room - 8, kernel.paths,
		       kernel.path_count * sizeof(struct ib_path_rec_data));
		return;
	}
	if (command->option == QUERY_SERVICES) {
		answer(command->response, room, &kernel.service_count, sizeof(uint32_t));
		answer((uintptr_t)list, room - 8, kernel.services, kernel.service_count * 176);
		return;
	}
	memcpy(&addresses.src_addr, &id->source, sizeof(id->source));
	memcpy(&addresses.dst_addr, &id->destination, sizeof(id->destination));
	if (command->option == RDMA_USER_CM_QUERY_GID) {
		memcpy(&((struct sockaddr_ib *)&addresses.src_addr)->sib_addr,
		       &kernel.paths[0].path.sgid, sizeof(union ibv_gid));
		memcpy(&((struct sockaddr_ib *)&addresses.dst_addr)->sib_addr,
		       &kernel.paths[0].path.dgid, sizeof(union ibv_gid));
	}
	answer(command->response, room, &addresses, sizeof(addresses));
}

static void resolve_to(struct kernel_id *id, const void *destination, size_t size)
{
	id->on_device = true;
	memcpy(&id->destination, destination, size);
	post_type(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

/* An id's one group shares its handle. */
static void join(struct kernel_id *id, uint64_t response, size_t room, uint64_t uid)
{
	answer(response, room, &(uint32_t){id - ids}, sizeof(uint32_t));
	post(id, (struct rdma_ucm_event_resp){.uid = uid, .event = RDMA_CM_EVENT_MULTICAST_JOIN});
}

static void write_event(struct kernel_id *id, const struct write_event *command)
{
	struct rdma_ucm_event_resp event = {.event = command->event, .status = command->status};

	memcpy((char *)&event + 20, &command->arg, sizeof(command->arg));
	post(id, event);
}

static void run(uint32_t number, struct kernel_id *id, const union command *command, size_t room)
{
	/* A kernel leaks bit 21 of its own. */
	struct ib_uverbs_qp_attr attr = {.qp_attr_mask = IBV_QP_STATE | 1 << 21,
					 .max_rd_atomic = 9};

	switch (number) {
	case RDMA_USER_CM_CMD_DESTROY_ID:
		id->live = false;
		kernel.live_ids--;
		/* fall through */
	case RDMA_USER_CM_CMD_LEAVE_MCAST:
		answer(command->destroy.response, room, &id->reported, sizeof(id->reported));
		break;
	case RDMA_USER_CM_CMD_BIND:
		id->on_device = true;
		memcpy(&id->source, &command->bind.addr, command->bind.addr_size);
		break;
	case RDMA_USER_CM_CMD_RESOLVE_ADDR:
		resolve_to(id, &command->resolve.dst_addr, command->resolve.dst_size);
		break;
	case RDMA_USER_CM_CMD_RESOLVE_IP:
		resolve_to(id, &command->resolve_ip.dst_addr, sizeof(command->resolve_ip.dst_addr));
		break;
	case RDMA_USER_CM_CMD_SET_OPTION:
		ck_assert(command->option.level == KERNEL_OPTION_IB &&
			  command->option.optname == KERNEL_OPTION_PATH);
		ck_assert_uint_eq(command->option.optlen % sizeof(struct ib_path_rec_data), 0);
		memcpy(kernel.paths, AT(command->option.optval), sizeof(struct ib_path_rec_data));
		/* fall through */
	case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
		post_type(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
		break;
	case RDMA_USER_CM_CMD_QUERY:
		query(id, &command->query, room);
		break;
	case RDMA_USER_CM_CMD_INIT_QP_ATTR:
		answer(command->qp_attr.response, room, &attr, sizeof(attr));
		break;
	case RDMA_USER_CM_CMD_ACCEPT:
		if (command->accept.conn_param.valid)
			id->uid = command->accept.uid;
		break;
	case RDMA_USER_CM_CMD_JOIN_MCAST:
		join(id, command->join.response, room, command->join.uid);
		break;
	case CMD_RESOLVE_SERVICE:
		post(id, (struct rdma_ucm_event_resp){
				 .event = kernel.service_count ? RDMA_CM_EVENT_ADDRINFO_RESOLVED
							       : RDMA_CM_EVENT_ADDRINFO_ERROR,
				 .status = kernel.service_count ? 0 : -ETIMEDOUT});
		break;
	case CMD_WRITE_EVENT:
		write_event(id, &command->write);
		break;
	default:
		break;
	}
}

/* The machine's own ibacm has no part in the script. */
__attribute__((constructor)) static void hide_acm(void)
{
	acm_run_directory = "/nonexistent";
}

int cm_node_open(void)
{
	return eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
}

int cm_node_write(int fd, const void *bytes, size_t size)
{
	struct rdma_ucm_cmd_hdr header;
	uint32_t handle;

	memcpy(&header, bytes, sizeof(header));
	if (header.cmd >= (uint32_t)kernel.known_commands)
		return -EINVAL;
	ck_assert_uint_eq(header.in, forms[header.cmd].size);
	ck_assert_uint_eq(size, sizeof(header) + header.in);
	union command *command =
		memcpy(&kernel.last[header.cmd], (const char *)bytes + sizeof(header), header.in);
	kernel.counts[header.cmd]++;

	if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT)
		return get_event(fd, command->get_event.response, header.out);
	if (header.cmd == RDMA_USER_CM_CMD_CREATE_ID) {
		handle = add_id((struct kernel_id){.fd = fd, .uid = command->create.uid});
		answer(command->create.response, header.out, &handle, sizeof(handle));
		return 0;
	}
	memcpy(&handle, (char *)command + forms[header.cmd].id_at, sizeof(handle));
	if (handle >= id_count || !ids[handle].live)
		return -ENOENT;
	if (kernel.errors[header.cmd])
		return -kernel.errors[header.cmd];
	run(header.cmd, &ids[handle], command, header.out);
	return 0;
}
