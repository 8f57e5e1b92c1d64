/* The options and settings that stream and datagram rsockets have alike. */
#pragma once

#include "rsocket/common/settings.h"

bool option_is_size(int level, int name);

/* SO_SNDBUF, SO_RCVBUF and SOL_RDMA's numbers. `fixed` says that the queues exist already. */
int option_set_size(struct verbs_settings *sizes, bool fixed, int level, int name,
		    const void *value, socklen_t length);
int option_get_size(const struct verbs_settings *sizes, int level, int name, void *value,
		    socklen_t *length);

/* As getsockopt() gives a value. */
int option_give_bytes(const void *from, size_t size, void *value, socklen_t *length);
int option_give_number(int number, void *value, socklen_t *length);
