/* Where a lane's packets go. It is part of the status table's format. */
#pragma once

#include <stdint.h>

struct fabric {
	uint16_t device; /* the kernel's index */
	uint8_t traffic_class;
	uint8_t port : 5; /* 0 for a lane that uses no device */
	uint8_t mtu : 3;  /* enum ibv_mtu */
};

static inline unsigned fabric_mtu_bytes(unsigned mtu)
{
	return 128U << mtu;
}
