/* RDMA devices, as several subcommands ask about them. */
#pragma once

#include <rdma/rdma_cma.h>

#include "command/proc.h"
#include "transport/fabric.h"

#define DEVICE_DIR "/dev/infiniband"
#define DROP_IN "add the systemd drop-in, " DROP_IN_PATH
#define MEMLOCK_REMEDY                                                                             \
	"set LimitMEMLOCK=infinity in the unit, or memlock in /etc/security/limits.conf"

/* The paths that match a pattern, which may have braces. */
strings matching_files(const char *pattern);

bool host_has_devices(void);
bool process_sees_devices(pid_t pid);

/* An id that is bound to the device with this address, or NULL. The caller destroys it. */
struct rdma_cm_id *bind_to_device(struct address address);

/* A device that we cannot see goes by its index, as in "#3". */
const char *device_name(uint16_t index);
const char *fabric_text(struct fabric fabric);
