/* Commands to the kernel. They give 0 or a negative error number. */
#pragma once

#include <rdma/rdma_cma.h>
#include <rdma/rdma_cma_abi.h>
#include <string.h>

#include "cm/node.h"

/* No id has this handle. */
#define CM_NO_HANDLE UINT32_MAX

/* Fills in the header that every command starts with. */
static inline int cm_submit(const struct rdma_event_channel *channel, uint32_t number,
			    void *command, size_t size, size_t reply_size)
{
	const struct ucma_abi_cmd_hdr header = {number, (uint16_t)(size - sizeof(header)),
						(uint16_t)reply_size};

	memcpy(command, &header, sizeof(header));
	return cm_node_write(channel->fd, command, size);
}

#define cm_tell(channel, number, command) cm_submit(channel, number, command, sizeof(*(command)), 0)

#define cm_ask(channel, number, command, reply)                                                    \
	((command)->response = (uintptr_t)(reply),                                                 \
	 cm_submit(channel, number, command, sizeof(*(command)), sizeof(*(reply))))
