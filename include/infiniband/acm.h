/* SPDX-License-Identifier: BSD-2-Clause */
/* Messages to and from ibacm, the daemon that caches InfiniBand addresses and paths. */
#ifndef ACM_H
#define ACM_H

#include <infiniband/sa.h>
#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The header */

#define ACM_VERSION 1

#define ACM_OP_RESOLVE 0x01
#define ACM_OP_PERF_QUERY 0x02
#define ACM_OP_EP_QUERY 0x03
#define ACM_OP_MASK 0x0F
#define ACM_OP_ACK 0x80 /* added in a reply */

#define ACM_STATUS_SUCCESS 0
#define ACM_STATUS_ENOMEM 1
#define ACM_STATUS_EINVAL 2
#define ACM_STATUS_ENODATA 3
#define ACM_STATUS_ENOTCONN 5
#define ACM_STATUS_ETIMEDOUT 6
#define ACM_STATUS_ESRCADDR 7
#define ACM_STATUS_ESRCTYPE 8
#define ACM_STATUS_EDESTADDR 9
#define ACM_STATUS_EDESTTYPE 10

#define ACM_MSG_HDR_LENGTH 16

struct acm_hdr {
	uint8_t version;
	uint8_t opcode;
	uint8_t status;
	uint8_t data[3];
	uint16_t length; /* of the whole message */
	uint64_t tid;	 /* repeated in the reply */
};

/* The daemon's names for the bytes of acm_hdr.data. */
#define src_out data[0]
#define src_index data[1]
#define dst_index data[2]

/* ACM_OP_RESOLVE: records in host byte order, around addresses in network byte order */

#define ACM_MAX_ADDRESS 64
#define ACM_MSG_EP_LENGTH 72

#define ACM_EP_FLAG_SOURCE (1 << 0)
#define ACM_EP_FLAG_DEST (1 << 1)
#define ACM_FLAGS_NODELAY (1 << 30)   /* answer from the cache or not at all */
#define ACM_FLAGS_QUERY_SA (1U << 31) /* bypass the cache */

#define ACM_EP_INFO_NAME 0x0001
#define ACM_EP_INFO_ADDRESS_IP 0x0002
#define ACM_EP_INFO_ADDRESS_IP6 0x0003
#define ACM_EP_INFO_PATH 0x0010

union acm_ep_info {
	uint8_t addr[ACM_MAX_ADDRESS];
	uint8_t name[ACM_MAX_ADDRESS];
	struct ibv_path_record path;
};

struct acm_ep_addr_data {
	uint32_t flags;
	uint16_t type; /* ACM_EP_INFO_* */
	uint16_t reserved;
	union acm_ep_info info;
};

struct acm_resolve_msg {
	struct acm_hdr hdr;
	struct acm_ep_addr_data data[0];
};

/* ACM_OP_PERF_QUERY: counters in network byte order */

enum {
	ACM_CNTR_ERROR,
	ACM_CNTR_RESOLVE,
	ACM_CNTR_NODATA,
	ACM_CNTR_ADDR_QUERY,
	ACM_CNTR_ADDR_CACHE,
	ACM_CNTR_ROUTE_QUERY,
	ACM_CNTR_ROUTE_CACHE,
	ACM_MAX_COUNTER
};

struct acm_perf_msg {
	struct acm_hdr hdr;
	uint64_t data[0];
};

/* ACM_OP_EP_QUERY: one of the daemon's endpoints, in network byte order */

#define ACM_MAX_PROV_NAME 64

struct acm_ep_config_data {
	uint64_t dev_guid;
	uint8_t port_num;
	uint8_t phys_port_cnt;
	uint8_t rsvd[2];
	uint16_t pkey;
	uint16_t addr_cnt;
	uint8_t prov_name[ACM_MAX_PROV_NAME];
	union acm_ep_info addrs[0];
};

struct acm_ep_query_msg {
	struct acm_hdr hdr;
	struct acm_ep_config_data data[0];
};

/* Any message */

#define ACM_MSG_DATA_LENGTH (8 * ACM_MSG_EP_LENGTH)

struct acm_msg {
	struct acm_hdr hdr;
	union {
		uint8_t data[ACM_MSG_DATA_LENGTH];
		struct acm_ep_addr_data resolve_data[0];
		uint64_t perf_data[0];
		struct acm_ep_config_data ep_data;
	};
};

#ifdef __cplusplus
}
#endif

#endif
