/*
 * A stand-in for the kernel's ucma, which replaces lib/cm/node.c. It reads every command by the
 * kernel's own definitions, never by ours, and fails the test on one of the wrong size.
 */
#pragma once

#include <infiniband/ib.h>

#include "cm/expect.h"

/* The kernel's header has these names too. */
#define RDMA_PS_IPOIB KERNEL_PS_IPOIB
#define RDMA_PS_IB KERNEL_PS_IB
#define RDMA_PS_TCP KERNEL_PS_TCP
#define RDMA_PS_UDP KERNEL_PS_UDP
#define RDMA_MC_JOIN_FLAG_FULLMEMBER KERNEL_JOIN_FULL
#define RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER KERNEL_JOIN_SEND_ONLY
#define RDMA_MC_JOIN_FLAG_RESERVED KERNEL_JOIN_RESERVED
#define RDMA_OPTION_ID KERNEL_OPTION_ID
#define RDMA_OPTION_IB KERNEL_OPTION_IB
#define RDMA_OPTION_ID_TOS KERNEL_OPTION_TOS
#define RDMA_OPTION_ID_REUSEADDR KERNEL_OPTION_REUSEADDR
#define RDMA_OPTION_ID_AFONLY KERNEL_OPTION_AFONLY
#define RDMA_OPTION_ID_ACK_TIMEOUT KERNEL_OPTION_ACK_TIMEOUT
#define RDMA_OPTION_IB_PATH KERNEL_OPTION_PATH
#include <rdma/rdma_user_cm.h>
#undef RDMA_PS_IPOIB
#undef RDMA_PS_IB
#undef RDMA_PS_TCP
#undef RDMA_PS_UDP
#undef RDMA_MC_JOIN_FLAG_FULLMEMBER
#undef RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
#undef RDMA_MC_JOIN_FLAG_RESERVED
#undef RDMA_OPTION_ID
#undef RDMA_OPTION_IB
#undef RDMA_OPTION_ID_TOS
#undef RDMA_OPTION_ID_REUSEADDR
#undef RDMA_OPTION_ID_AFONLY
#undef RDMA_OPTION_ID_ACK_TIMEOUT
#undef RDMA_OPTION_IB_PATH

/* The two newest commands, which the installed header may not have yet. */
enum {
	CMD_RESOLVE_SERVICE = RDMA_USER_CM_CMD_JOIN_MCAST + 1,
	CMD_WRITE_EVENT,
	CMD_COUNT
};

struct resolve_service {
	uint32_t id, padding;
	uint64_t service_id;
	char name[64];
	uint32_t flags, reserved;
};

struct write_event {
	uint32_t id, reserved, event, status;
	uint64_t arg;
	uint8_t rest[296];
};

struct service_record {
	__be64 id;
	uint8_t gid[16];
	__be16 pkey;
	uint8_t rest[150];
};

union command {
	struct rdma_ucm_create_id create;
	struct rdma_ucm_destroy_id destroy;
	struct rdma_ucm_bind bind;
	struct rdma_ucm_resolve_ip resolve_ip;
	struct rdma_ucm_resolve_addr resolve;
	struct rdma_ucm_resolve_route route;
	struct rdma_ucm_query query;
	struct rdma_ucm_connect connect;
	struct rdma_ucm_listen listen;
	struct rdma_ucm_accept accept;
	struct rdma_ucm_reject reject;
	struct rdma_ucm_disconnect disconnect;
	struct rdma_ucm_init_qp_attr qp_attr;
	struct rdma_ucm_notify notify;
	struct rdma_ucm_join_mcast join;
	struct rdma_ucm_get_event get_event;
	struct rdma_ucm_set_option option;
	struct rdma_ucm_migrate_id migrate;
	struct resolve_service service;
	struct write_event write;
};

struct scripted_kernel {
	/* The script */
	int known_commands; /* those below this number */
	int errors[CMD_COUNT];
	__be64 guid; /* of the device that ids land on */
	uint32_t index;
	struct ibv_path_data paths[2]; /* setting a route replaces the first */
	uint32_t path_count;
	struct service_record services[2];
	uint32_t service_count;

	/* What happened */
	union command last[CMD_COUNT];
	int counts[CMD_COUNT];
	int live_ids;
};

extern struct scripted_kernel kernel;

#define LAST(command) kernel.last[RDMA_USER_CM_CMD_##command]
#define COUNT(command) kernel.counts[RDMA_USER_CM_CMD_##command]

/* Queues an event for the id. A connection request gets a new id. */
void kernel_post(const struct rdma_cm_id *id, struct rdma_ucm_event_resp event);
