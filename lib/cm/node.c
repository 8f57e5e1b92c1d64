#include "cm/node.h"

#include <netlink/attr.h>
#include <netlink/msg.h>
#include <rdma/rdma_cma_abi.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "base/guard.h"
#include "base/private_table.h"
#include "base/text.h"

#define NAME_BYTES 64

struct node {
	char name[NAME_BYTES];
	dev_t number; /* 0 if unknown */
	uint64_t abi;
};

static bool parse_netlink_reply(struct nlmsghdr *reply, ssize_t size, struct node *node)
{
	static const struct nla_policy policy[RDMA_NLDEV_ATTR_MAX] = {
		[RDMA_NLDEV_ATTR_CHARDEV_NAME] = {.type = NLA_STRING, .maxlen = NAME_BYTES},
		[RDMA_NLDEV_ATTR_CHARDEV_ABI] = {.type = NLA_U64},
		[RDMA_NLDEV_ATTR_CHARDEV] = {.type = NLA_U64},
	};
	struct nlattr *found[RDMA_NLDEV_ATTR_MAX];

	if (!nlmsg_ok(reply, (int)size) || reply->nlmsg_type == NLMSG_ERROR ||
	    nlmsg_parse(reply, 0, found, RDMA_NLDEV_ATTR_MAX - 1, policy) ||
	    !found[RDMA_NLDEV_ATTR_CHARDEV_NAME] || !found[RDMA_NLDEV_ATTR_CHARDEV_ABI] ||
	    !found[RDMA_NLDEV_ATTR_CHARDEV])
		return false;
	nla_strlcpy(node->name, found[RDMA_NLDEV_ATTR_CHARDEV_NAME], sizeof(node->name));
	node->abi = nla_get_u64(found[RDMA_NLDEV_ATTR_CHARDEV_ABI]);
	node->number = nla_get_u64(found[RDMA_NLDEV_ATTR_CHARDEV]);
	return true;
}

/*
 * Asking also loads the kernel's module. The socket is not libnl's, which would go through the
 * preload's wrappers. The kernel has answered by the time that the send returns.
 */
static int ask_netlink(void *node)
{
	union {
		struct nlmsghdr header;
		char bytes[1024];
	} reply = {0};
	int fd = sys_socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA);

	if (fd < 0)
		return false;
	struct nl_msg *request = nlmsg_alloc_simple(
		RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV), NLM_F_REQUEST);
	bool found =
		request && !nla_put_string(request, RDMA_NLDEV_ATTR_CHARDEV_TYPE, "rdma_cm") &&
		sys_send(fd, nlmsg_hdr(request), nlmsg_hdr(request)->nlmsg_len, 0) > 0 &&
		parse_netlink_reply(&reply.header, sys_recv(fd, &reply, sizeof(reply), 0), node);

	if (request)
		nlmsg_free(request);
	sys_close(fd);
	return found;
}

static int open_if_numbered(const char *path, dev_t number)
{
	struct stat status;
	int fd = sys_open(path, O_RDWR, 0);

	if (fd < 0 || (!fstat(fd, &status) && S_ISCHR(status.st_mode) &&
		       (!number || status.st_rdev == number)))
		return fd;
	sys_close(fd);
	return -ENOENT;
}

int cm_node_open(void)
{
	struct node node = {.name = "rdma_cm"};
	char path[sizeof("/dev/infiniband/") + NAME_BYTES];

	if (!in_private_table(ask_netlink, &node))
		node.abi = text_file_number("/sys/class/misc/rdma_cm/abi_version",
					    RDMA_USER_CM_MAX_ABI_VERSION);
	if (node.abi < RDMA_USER_CM_MIN_ABI_VERSION || node.abi > RDMA_USER_CM_MAX_ABI_VERSION)
		return -EPERM;

	snprintf(path, sizeof(path), "/dev/infiniband/%s", node.name);
	int fd = open_if_numbered(path, node.number);
	/* No waiting for udev to make this link: in a sandbox it never comes. */
	if (fd == -ENOENT && node.number) {
		snprintf(path, sizeof(path), "/dev/char/%u:%u", major(node.number),
			 minor(node.number));
		fd = open_if_numbered(path, node.number);
	}
	return fd == -ENOENT ? -ENODEV : fd;
}

int cm_node_write(int fd, const void *command, size_t size)
{
	const struct ucma_abi_cmd_hdr *header = command;
	long written =
		header->cmd == UCMA_CMD_GET_EVENT
			? guard_cancellable_call(SYS_write, fd, (long)command, (long)size, 0, 0)
			: sys_write(fd, command, size);

	if (written < 0)
		return (int)written;
	return (size_t)written == size ? 0 : -ENODATA;
}
