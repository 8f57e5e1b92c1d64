/* SPDX-License-Identifier: BSD-2-Clause */
/* Native InfiniBand socket addresses. */
#ifndef _RDMA_IB_H
#define _RDMA_IB_H

#include <endian.h>
#include <linux/types.h>
#include <string.h>

#ifndef AF_IB
#define AF_IB 27
#endif
#ifndef PF_IB
#define PF_IB AF_IB
#endif

/* A GID, in network byte order. */
struct ib_addr {
	union {
		__u8 uib_addr8[16];
		__be16 uib_addr16[8];
		__be32 uib_addr32[4];
		__be64 uib_addr64[2];
	} ib_u;
};

#define sib_addr8 ib_u.uib_addr8
#define sib_addr16 ib_u.uib_addr16
#define sib_addr32 ib_u.uib_addr32
#define sib_addr64 ib_u.uib_addr64
#define sib_raw sib_addr8
#define sib_subnet_prefix sib_addr64[0]
#define sib_interface_id sib_addr64[1]

struct sockaddr_ib {
	unsigned short sib_family; /* AF_IB */
	__be16 sib_pkey;
	__be32 sib_flowinfo;
	struct ib_addr sib_addr;
	__be64 sib_sid;	     /* the service id */
	__be64 sib_sid_mask; /* which of its bits are given */
	__u64 sib_scope_id;
};

static inline void ib_addr_set(struct ib_addr *gid, __be32 first, __be32 second, __be32 third,
			       __be32 fourth)
{
	const __be32 words[4] = {first, second, third, fourth};

	memcpy(gid, words, sizeof(words));
}

/* Orders like memcmp(). */
static inline int ib_addr_cmp(const struct ib_addr *left, const struct ib_addr *right)
{
	return memcmp(left->sib_raw, right->sib_raw, sizeof(left->sib_raw));
}

static inline int ib_addr_any(const struct ib_addr *gid)
{
	return !gid->sib_subnet_prefix && !gid->sib_interface_id;
}

static inline int ib_addr_loopback(const struct ib_addr *gid)
{
	return !gid->sib_subnet_prefix && be64toh(gid->sib_interface_id) == 1;
}

#endif
