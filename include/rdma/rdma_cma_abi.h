/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * What is written to /dev/infiniband/rdma_cm. These are the messages of the kernel's
 * <rdma/rdma_user_cm.h>, which cannot be included beside <rdma/rdma_cma.h>, with the header made
 * part of each command. A `response` is the address at which the kernel stores its reply, an `id`
 * is the kernel's handle, and a `uid` is ours, which events repeat.
 */
#ifndef RDMA_CMA_ABI_H
#define RDMA_CMA_ABI_H

#include <infiniband/sa.h>
#include <netinet/in.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

#define RDMA_USER_CM_MIN_ABI_VERSION 3
#define RDMA_USER_CM_MAX_ABI_VERSION 4
#define RDMA_MAX_PRIVATE_DATA 256

enum {
	UCMA_CMD_CREATE_ID = 0,
	UCMA_CMD_DESTROY_ID = 1,
	UCMA_CMD_BIND_IP = 2,
	UCMA_CMD_RESOLVE_IP = 3,
	UCMA_CMD_RESOLVE_ROUTE = 4,
	UCMA_CMD_QUERY_ROUTE = 5,
	UCMA_CMD_CONNECT = 6,
	UCMA_CMD_LISTEN = 7,
	UCMA_CMD_ACCEPT = 8,
	UCMA_CMD_REJECT = 9,
	UCMA_CMD_DISCONNECT = 10,
	UCMA_CMD_INIT_QP_ATTR = 11,
	UCMA_CMD_GET_EVENT = 12,
	UCMA_CMD_GET_OPTION = 13,
	UCMA_CMD_SET_OPTION = 14,
	UCMA_CMD_NOTIFY = 15,
	UCMA_CMD_JOIN_IP_MCAST = 16,
	UCMA_CMD_LEAVE_MCAST = 17,
	UCMA_CMD_MIGRATE_ID = 18,
	UCMA_CMD_QUERY = 19,
	UCMA_CMD_BIND = 20,
	UCMA_CMD_RESOLVE_ADDR = 21,
	UCMA_CMD_JOIN_MCAST = 22,
	UCMA_CMD_RESOLVE_IB_SERVICE = 23,
	UCMA_CMD_WRITE_CM_EVENT = 24
};

/* The command's number, the bytes that follow this header, and the room for the reply. */
#define UCMA_ABI_HEADER                                                                            \
	__u32 cmd;                                                                                 \
	__u16 in, out

struct ucma_abi_cmd_hdr {
	UCMA_ABI_HEADER;
};

/* Ids */

struct ucma_abi_create_id {
	UCMA_ABI_HEADER;
	__u64 uid, response;
	__u16 ps;
	__u8 qp_type, reserved[5];
};

struct ucma_abi_create_id_resp {
	__u32 id;
};

/* Also leaves a multicast group. */
struct ucma_abi_destroy_id {
	UCMA_ABI_HEADER;
	__u64 response;
	__u32 id, reserved;
};

struct ucma_abi_destroy_id_resp {
	__u32 events_reported;
};

/* Written to the new channel; `fd` is the old one. */
struct ucma_abi_migrate_id {
	UCMA_ABI_HEADER;
	__u64 response;
	__u32 id, fd;
};

struct ucma_abi_migrate_resp {
	__u32 events_reported;
};

struct ucma_abi_set_option {
	UCMA_ABI_HEADER;
	__u64 optval;
	__u32 id, level, optname, optlen;
};

/* Addresses and routes. The _ip forms and query_route are for kernels without AF_IB. */

struct ucma_abi_bind {
	UCMA_ABI_HEADER;
	__u32 id;
	__u16 addr_size, reserved;
	struct sockaddr_storage addr;
};

struct ucma_abi_bind_ip {
	UCMA_ABI_HEADER;
	__u64 response;
	struct sockaddr_in6 addr;
	__u32 id;
};

struct ucma_abi_resolve_addr {
	UCMA_ABI_HEADER;
	__u32 id, timeout_ms;
	__u16 src_size, dst_size;
	__u32 reserved;
	struct sockaddr_storage src_addr, dst_addr;
};

struct ucma_abi_resolve_ip {
	UCMA_ABI_HEADER;
	struct sockaddr_in6 src_addr, dst_addr;
	__u32 id, timeout_ms;
};

struct ucma_abi_resolve_route {
	UCMA_ABI_HEADER;
	__u32 id, timeout_ms;
};

enum {
	UCMA_QUERY_ADDR = 0,
	UCMA_QUERY_PATH = 1,
	UCMA_QUERY_GID = 2,
	UCMA_QUERY_IB_SERVICE = 3
};

struct ucma_abi_query {
	UCMA_ABI_HEADER;
	__u64 response;
	__u32 id, option;
};

struct ucma_abi_query_addr_resp {
	__be64 node_guid;
	__u8 port_num, reserved;
	__be16 pkey;
	__u16 src_size, dst_size;
	struct sockaddr_storage src_addr, dst_addr;
	__u32 ibdev_index, reserved1;
};

struct ucma_abi_query_path_resp {
	__u32 num_paths, reserved;
	struct ibv_path_data path_data[0];
};

struct ucma_abi_query_route_resp {
	__be64 node_guid;
	struct ib_user_path_rec ib_route[2];
	struct sockaddr_in6 src_addr, dst_addr;
	__u32 num_paths;
	__u8 port_num, reserved[3];
	__u32 ibdev_index, reserved1;
};

/* Connections */

struct ucma_abi_conn_param {
	__u32 qp_num, reserved;
	__u8 private_data[RDMA_MAX_PRIVATE_DATA], private_data_len;
	__u8 srq, responder_resources, initiator_depth;
	__u8 flow_control, retry_count, rnr_retry_count;
	__u8 valid;
};

struct ucma_abi_ud_param {
	__u32 qp_num, qkey;
	struct ib_uverbs_ah_attr ah_attr;
	__u8 private_data[RDMA_MAX_PRIVATE_DATA], private_data_len;
	__u8 reserved[7], reserved2[4];
};

struct ucma_abi_ece {
	__u32 vendor_id, attr_mod;
};

struct ucma_abi_listen {
	UCMA_ABI_HEADER;
	__u32 id, backlog;
};

struct ucma_abi_connect {
	UCMA_ABI_HEADER;
	struct ucma_abi_conn_param conn_param;
	__u32 id, reserved;
	struct ucma_abi_ece ece;
};

struct ucma_abi_accept {
	UCMA_ABI_HEADER;
	__u64 uid;
	struct ucma_abi_conn_param conn_param;
	__u32 id, reserved;
	struct ucma_abi_ece ece;
};

struct ucma_abi_reject {
	UCMA_ABI_HEADER;
	__u32 id;
	__u8 private_data_len, reason, reserved[2];
	__u8 private_data[RDMA_MAX_PRIVATE_DATA];
};

struct ucma_abi_disconnect {
	UCMA_ABI_HEADER;
	__u32 id;
};

struct ucma_abi_init_qp_attr {
	UCMA_ABI_HEADER;
	__u64 response;
	__u32 id, qp_state;
};

struct ucma_abi_notify {
	UCMA_ABI_HEADER;
	__u32 id, event;
};

/* Multicast. The reply is a struct ucma_abi_create_id_resp. */

struct ucma_abi_join_mcast {
	UCMA_ABI_HEADER;
	__u64 response, uid;
	__u32 id;
	__u16 addr_size, join_flags;
	struct sockaddr_storage addr;
};

struct ucma_abi_join_ip_mcast {
	UCMA_ABI_HEADER;
	__u64 response, uid;
	struct sockaddr_in6 addr;
	__u32 id;
};

/* Events */

struct ucma_abi_get_event {
	UCMA_ABI_HEADER;
	__u64 response;
};

struct ucma_abi_event_resp {
	__u64 uid;
	__u32 id, event, status;
	union {
		struct ucma_abi_conn_param conn;
		struct ucma_abi_ud_param ud;
		__u32 arg32[2]; /* a written event's 64 bits, unaligned */
	} param;
	struct ucma_abi_ece ece;
};

struct ucma_abi_write_cm_event {
	UCMA_ABI_HEADER;
	__u32 id, reserved, event, status;
	union {
		struct ucma_abi_conn_param conn;
		struct ucma_abi_ud_param ud;
		__u64 arg;
	} param;
};

/* Services that are registered with InfiniBand's subnet administrator */

#define UCMA_IB_SERVICE_NAME_SIZE 64

enum {
	UCMA_IB_SERVICE_FLAG_ID = 1,
	UCMA_IB_SERVICE_FLAG_NAME = 2
};

struct ucma_abi_ib_service {
	__u64 service_id;
	__u8 service_name[UCMA_IB_SERVICE_NAME_SIZE];
	__u32 flags, reserved;
};

struct ucma_abi_resolve_ib_service {
	UCMA_ABI_HEADER;
	__u32 id;
	struct ucma_abi_ib_service ibs;
};

struct ucma_user_service_rec {
	__be64 id;
	__u8 gid[16];
	__be16 pkey;
	__u8 reserved[2];
	__be32 lease;
	__u8 key[16], name[UCMA_IB_SERVICE_NAME_SIZE];
	__u8 data_8[16];
	__be16 data_16[8];
	__be32 data_32[4];
	__be64 data_64[2];
};

struct ucma_abi_query_ib_service_resp {
	__u32 num_service_recs;
	struct ucma_user_service_rec recs[0];
};

#endif
