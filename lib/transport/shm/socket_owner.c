#include "transport/shm/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

#include "base/sys.h"
#include "base/text.h"

#define DEFAULT_OVERFLOW_UID 65534
#define LAST_USER (UINT32_MAX - 1)

/* The kernel refuses credentials with a user that has no name here before it asks for the right. */
static bool can_name(uid_t user)
{
	struct ucred claimed = {.uid = user, .gid = (gid_t)sys_call(SYS_getegid)};
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(claimed))];
	} control = {.bytes = {0}};
	struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof(control)};
	int fd = sys_socket(AF_UNIX, SOCK_DGRAM, 0);

	if (fd < 0)
		return false;
	control.header = (struct cmsghdr){CMSG_LEN(sizeof(claimed)), SOL_SOCKET, SCM_CREDENTIALS};
	memcpy(CMSG_DATA(&control.header), &claimed, sizeof(claimed));
	long result = sys_call(SYS_sendmsg, fd, &message, MSG_DONTWAIT);
	sys_close(fd);
	return result != -EINVAL;
}

/* The first namespace names all users. A chroot may have no /proc to say which this is. */
bool user_is_ambiguous(uid_t user)
{
	char map[128], *field = map;
	unsigned long count = 0;

	if (user != (uid_t)text_file_number("/proc/sys/kernel/overflowuid", DEFAULT_OVERFLOW_UID))
		return false;
	if (!text_file_read("/proc/self/uid_map", map, sizeof(map))[0])
		return !can_name(0) || !can_name(LAST_USER);
	for (int i = 0; i < 3; i++)
		count = strtoul(field, &field, 10);
	return count != UINT32_MAX;
}

int unix_peer_user(int fd, uid_t *user)
{
	struct ucred peer = {0};
	int error = sys_getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, sizeof(peer));

	if (error)
		return error;
	*user = peer.uid;
	return user_is_ambiguous(peer.uid) ? -EPERM : 0;
}

static void copy_host(uint32_t to[4], const struct address *address)
{
	if (address_is_v4(address))
		to[0] = address->host.s6_addr32[3];
	else
		memcpy(to, &address->host, sizeof(address->host));
}

int socket_owner_open(void)
{
	return sys_socket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG);
}

static int ask_kernel(int fd, const struct inet_diag_req_v2 *question, struct inet_diag_msg *answer)
{
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = {{.nlmsg_len = sizeof(request),
		      .nlmsg_type = SOCK_DIAG_BY_FAMILY,
		      .nlmsg_flags = NLM_F_REQUEST},
		     *question};
	struct {
		struct nlmsghdr header;
		union {
			struct inet_diag_msg socket;
			struct nlmsgerr failure;
		};
	} reply = {0};

	/* The kernel answers within the send. */
	ssize_t length = sys_send(fd, &request, sizeof(request), 0);
	if (length >= 0)
		length = sys_recv(fd, &reply, sizeof(reply), MSG_DONTWAIT);
	if (length < 0)
		return length == -EAGAIN ? -EPROTO : (int)length;
	if (reply.header.nlmsg_type == NLMSG_ERROR)
		return reply.failure.error < 0 ? reply.failure.error : -EPROTO;
	*answer = reply.socket;
	return length == sizeof(reply) ? 0 : -EPROTO;
}

int socket_owner_ask(int fd, const struct address *local, const struct address *remote,
		     uid_t *owner)
{
	struct inet_diag_req_v2 question = {
		.sdiag_family = address_is_v4(local) ? AF_INET : AF_INET6,
		.sdiag_protocol = IPPROTO_TCP,
		.idiag_states = UINT32_MAX,
		.id = {.idiag_sport = htons(local->port),
		       .idiag_if = local->scope,
		       .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
	};
	struct inet_diag_msg answer = {0};

	copy_host(question.id.idiag_src, local);
	if (remote) {
		copy_host(question.id.idiag_dst, remote);
		question.id.idiag_dport = htons(remote->port);
	}
	int error = ask_kernel(fd, &question, &answer);
	if (error)
		return error;
	/* The kernel finds what a packet would reach, which may be the listener. */
	if ((answer.idiag_state == TCP_LISTEN) != !remote)
		return -ENOENT;
	/* One that nobody holds, not yet accepted or closed already, belongs to nobody. */
	*owner = answer.idiag_inode ? answer.idiag_uid : (uid_t)-1;
	return 0;
}

int tcp_socket_owner(const struct address *local, const struct address *remote, uid_t *owner)
{
	int fd = socket_owner_open();

	if (fd < 0)
		return fd;
	int error = socket_owner_ask(fd, local, remote, owner);
	sys_close(fd);
	return error;
}
