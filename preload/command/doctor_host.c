/* What the kernel and the devices offer. */
#include "command/doctor.h"
#include "command/sock_diag.h"

#define NODE_REMEDY                                                                                \
	"install rdma-core, whose udev rules open " DEVICE_DIR " to all; pass it into a container"

static unsigned examine_ports(struct ibv_context *context, const char *name)
{
	struct ibv_device_attr device = {0};
	unsigned active = 0;

	ibv_query_device(context, &device);
	for (unsigned number = 1; number <= device.phys_port_cnt; number++) {
		struct ibv_port_attr port = {0};

		ibv_query_port(context, (uint8_t)number, &port);
		bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
		active += port.state == IBV_PORT_ACTIVE;
		finding(port.state == IBV_PORT_ACTIVE ? VERDICT_OK : VERDICT_NOTE,
			ethernet ? "check the cable, and bring its interface up with an address"
				 : "check the cable, and that a subnet manager runs",
			"device: %s port %u (%s) is %s", name, number,
			ethernet ? "Ethernet" : "InfiniBand", ibv_port_state_str(port.state));
	}
	if (context->device->transport_type == IBV_TRANSPORT_IWARP)
		finding(VERDICT_NOTE, "let each server connect to its clients' ephemeral ports",
			"device: %s is iWARP, whose lanes are TCP connections to a firewall", name);
	return active;
}

static void examine_usable_devices(enum verdict lack)
{
	int count = 0;
	unsigned active = 0;
	struct ibv_device **devices = ibv_get_device_list(&count);

	for (int i = 0; devices && i < count; i++) {
		const char *name = ibv_get_device_name(devices[i]);
		struct ibv_context *context = ibv_open_device(devices[i]);

		if (!context) {
			finding(lack, NODE_REMEDY, "device: cannot open %s: %s", name,
				strerror(errno));
			continue;
		}
		active += examine_ports(context, name);
		ibv_close_device(context);
	}
	if (devices)
		ibv_free_device_list(devices);
	if (count <= 0)
		finding(lack, "install ibverbs-providers, and see that " DEVICE_DIR " is there",
			"device: the kernel has one, but libibverbs finds none");
	else if (!active)
		finding(lack, "mend one of the devices above", "device: no port is usable");
}

static void examine_module(const char *name, const char *sign, enum verdict lack)
{
	bool loaded = matching_files(sign).count;

	finding(loaded ? VERDICT_OK : lack, formatted("run `modprobe %s`", name),
		"kernel: %s is %s", name, loaded ? "loaded" : "not loaded");
}

void examine_devices(enum verdict lack)
{
	if (!host_has_devices()) {
		finding(lack,
			"load the adapter's driver, or try Soft-RoCE: `rdma link add rxe0 type rxe "
			"netdev eth0`",
			"device: there is no RDMA device, so only shared memory can be used");
		return;
	}
	examine_module("ib_uverbs", "/sys/class/infiniband_verbs/uverbs*", lack);
	examine_module("rdma_ucm", "/sys/class/misc/rdma_cm", lack);
	CLOSED int fd = open(DEVICE_DIR "/rdma_cm", O_RDWR | O_CLOEXEC);
	if (fd < 0)
		finding(lack, NODE_REMEDY, "device: cannot open " DEVICE_DIR "/rdma_cm: %s",
			strerror(errno));
	examine_usable_devices(lack);
}

/* A dump of the sockets in no state ends at once, with the error if there is one. */
void examine_socket_lookup(void)
{
	CLOSED int fd = diag_open();
	int error = fd < 0 ? fd : diag_dump(fd, 0, false, &(tcp_sockets){0});

	if (error)
		finding(VERDICT_PROBLEM, "run `modprobe tcp_diag`, and allow AF_NETLINK",
			"kernel: shared memory needs tcp_diag to find a socket's owner: %s",
			strerror(-error));
	else
		finding(VERDICT_OK, NULL, "kernel: tcp_diag answers, as shared memory needs");
}
