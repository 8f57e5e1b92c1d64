/* What the public calls share. */
#pragma once

#include "rsocket/common/waiting.h"
#include "rsocket/socket.h"

static inline bool is_stream(const struct endpoint *endpoint)
{
	return endpoint->ops->kind == ENDPOINT_RSOCKET;
}

static inline bool is_datagram(const struct endpoint *endpoint)
{
	return endpoint->ops->kind == ENDPOINT_DATAGRAM;
}

static inline int refusal_of_non_stream(const struct endpoint *endpoint)
{
	return is_datagram(endpoint) ? -EOPNOTSUPP : -ENOTSOCK;
}

/* blocking_call(), with errno. */
ssize_t public_call(int fd, ssize_t (*body)(struct endpoint *endpoint, int fd, void *argument),
		    void *argument);
