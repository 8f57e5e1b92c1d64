/* A stand-in for libibverbs, with one device of any kind. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define FIRST_GUID 0x1122334455667788
#define DEVICE_DEPTH 16

struct scripted_verbs {
	/* The script */
	bool absent;
	enum ibv_transport_type transport;
	uint8_t link_layer;
	int index;
	bool has_no_guid;
	struct ibv_ece ece;		 /* of every QP; no vendor means no support */
	enum ibv_qp_state refused_state; /* IBV_QPS_RESET for none */

	/* What happened */
	struct ibv_ece *ece_to_take; /* at the next transition */
	char steps[64];		     /* a QP's states by number, and E where it took ECE options */
	struct ibv_qp_attr attrs[IBV_QPS_ERR + 1];
	int contexts, objects; /* that exist now */
};

extern struct scripted_verbs verbs;
