/* What a new rsocket starts with: the one-value files, and RSPRELOAD_VIA. */
#pragma once

#include "base/clock.h"
#include "transport/verbs/verbs_lane.h"

#define QUEUE_SIZE_LIMIT 65534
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
	bool spares_tcp;
	uint64_t spin;	  /* nanoseconds */
	uint64_t timeout; /* of a connect */
};

struct rsocket_settings rsocket_settings_read(const char *directory);

/* Read once, from the installed directory. */
const struct rsocket_settings *rsocket_default_settings(void);

/* The nearest size, at most `entries`, that the wire can announce. */
uint32_t rsocket_round_iomap_size(uint32_t entries);
