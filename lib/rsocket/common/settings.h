/* An rsocket's sizes and other settings, from the one-value files, variables and options. */
#pragma once

#include "base/clock.h"
#include "transport/verbs/verbs_lane.h"

#define BUFFER_SIZE_MIN 4096
#define BUFFER_SIZE_LIMIT (1 << 30)

enum rsocket_via {
	RSOCKET_VIA_ANY,
	RSOCKET_VIA_VERBS,
	RSOCKET_VIA_SHM,
};

struct rsocket_settings {
	struct verbs_settings sizes; /* 0 leaves a size to the transport */
	enum rsocket_via via;
	/* A TCP program may have the port at either end, and iWARP's ports are TCP's own. */
	bool avoids_tcp_ports;
	uint64_t spin;	  /* nanoseconds */
	uint64_t timeout; /* of a connect */
};

struct rsocket_settings rsocket_settings_read(const char *directory);

/* Read once, from the installed directory. */
const struct rsocket_settings *rsocket_default_settings(void);

/* RS_SQ_SIZE and its kin, which only the preload obeys. What is no positive number is ignored. */
void rsocket_sizes_from_environment(struct verbs_settings *sizes);

/* SO_SNDBUF, SO_RCVBUF and all of SOL_RDMA. */
bool option_is_size(int level, int name);

/* `fixed` says that the queues exist already. */
int option_set_size(struct verbs_settings *sizes, bool fixed, int level, int name,
		    const void *value, socklen_t length);
int option_get_size(struct verbs_settings sizes, int level, int name, void *value,
		    socklen_t *length);

/* As getsockopt() gives a value. */
int option_give_bytes(const void *from, size_t size, void *value, socklen_t *length);
int option_give_number(int number, void *value, socklen_t *length);
