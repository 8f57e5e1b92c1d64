#include "command/devices.h"

#include <glob.h>

strings matching_files(const char *pattern)
{
	strings paths = {0};
	glob_t found = {0};

	glob(pattern, GLOB_NOSORT | GLOB_BRACE, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++)
		APPEND(paths, formatted("%s", found.gl_pathv[i]));
	globfree(&found);
	return paths;
}

bool host_has_devices(void)
{
	return matching_files("/sys/class/infiniband/*").count;
}

bool process_sees_devices(pid_t pid)
{
	return access(process_path(pid, "root" DEVICE_DIR "/rdma_cm"), F_OK) == 0;
}

struct rdma_cm_id *bind_to_device(struct address address)
{
	union socket_address name;
	struct rdma_cm_id *id;

	address.port = 0;
	address_to_socket(&address, &name);
	if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP))
		return NULL;
	if (!rdma_bind_addr(id, &name.any) && id->verbs)
		return id;
	rdma_destroy_id(id);
	return NULL;
}

const char *device_name(uint16_t index)
{
	static struct ibv_device **devices;
	static uint64_t expiry;

	/* Listing them is too slow to do for each connection. */
	if (!clock_until(expiry)) {
		if (devices)
			ibv_free_device_list(devices);
		devices = ibv_get_device_list(NULL);
		expiry = clock_after(SECOND);
	}
	for (struct ibv_device **each = devices; each && *each; each++)
		if ((uint16_t)ibv_get_device_index(*each) == index)
			return ibv_get_device_name(*each);
	return formatted("#%u", index);
}

const char *fabric_text(struct fabric fabric)
{
	return formatted("%s port %u, MTU %u, class %u (DSCP %u)", device_name(fabric.device),
			 fabric.port, fabric_mtu_bytes(fabric.mtu), fabric.traffic_class,
			 fabric.traffic_class >> 2);
}
