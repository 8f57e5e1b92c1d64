#include "transport/shm/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/private_table.h"
#include "base/sys.h"
#include "base/text.h"

#define DEFAULT_OVERFLOW_UID 65534
#define REPLY_BYTES 4096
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
	control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(claimed)),
					  .cmsg_level = SOL_SOCKET,
					  .cmsg_type = SCM_CREDENTIALS};
	memcpy(CMSG_DATA(&control.header), &claimed, sizeof(claimed));
	long result = sys_call(SYS_sendmsg, fd, &message, MSG_DONTWAIT);
	sys_close(fd);
	return result != -EINVAL;
}

/* The first namespace names all users. A chroot may have no /proc to say which this is. */
bool user_is_ambiguous(uid_t user)
{
	static _Atomic uid_t overflow_user; /* it stands alone */
	char map[128], *field = map;
	unsigned long count = 0;

	if (!overflow_user)
		overflow_user = (uid_t)text_file_number("/proc/sys/kernel/overflowuid",
							DEFAULT_OVERFLOW_UID);
	if (user != overflow_user)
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

static bool has_hosts(const struct inet_diag_msg *found, const struct inet_diag_req_v2 *question)
{
	return !memcmp(found->id.idiag_src, question->id.idiag_src, sizeof(found->id.idiag_src)) &&
	       !memcmp(found->id.idiag_dst, question->id.idiag_dst, sizeof(found->id.idiag_dst));
}

int socket_owner_open(void)
{
	return sys_socket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG);
}

/* The kernel answers within the send, and for a dump within each receive too. */
static int ask_kernel(int fd, const struct inet_diag_req_v2 *question, uint16_t flags,
		      struct inet_diag_msg *answer)
{
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = {{.nlmsg_len = sizeof(request),
		      .nlmsg_type = SOCK_DIAG_BY_FAMILY,
		      .nlmsg_flags = NLM_F_REQUEST | flags},
		     *question};
	alignas(struct nlmsghdr) char reply[REPLY_BYTES] = {0};
	ssize_t length = sys_send(fd, &request, sizeof(request), 0);
	int matches = 0;

	while (length >= 0 && (length = sys_recv(fd, reply, sizeof(reply), MSG_DONTWAIT)) > 0)
		for (struct nlmsghdr *header = (struct nlmsghdr *)reply; NLMSG_OK(header, length);
		     header = NLMSG_NEXT(header, length)) {
			const struct inet_diag_msg *found = NLMSG_DATA(header);

			if (header->nlmsg_type == NLMSG_ERROR)
				return ((struct nlmsgerr *)NLMSG_DATA(header))->error;
			if (header->nlmsg_type == NLMSG_DONE)
				return matches == 1 ? 0 : -ENOENT;
			if (!flags || has_hosts(found, question)) {
				*answer = *found;
				matches++;
			}
			if (!flags)
				return 0;
		}
	return length >= 0 || length == -EAGAIN ? -EPROTO : (int)length;
}

static int find(int fd, const struct address *local, const struct address *remote, uint16_t flags,
		struct socket_owner *owner)
{
	struct inet_diag_req_v2 question = {
		.sdiag_family = address_is_v4(local) ? AF_INET : AF_INET6,
		.sdiag_protocol = IPPROTO_TCP,
		.idiag_states = ~(1U << TCP_TIME_WAIT),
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
	int error = ask_kernel(fd, &question, flags, &answer);
	/* A dump lists an IPv6 socket that speaks IPv4 under its own family. */
	if (error == -ENOENT && flags && question.sdiag_family == AF_INET) {
		question.sdiag_family = AF_INET6;
		memcpy(question.id.idiag_src, &local->host, sizeof(local->host));
		memcpy(question.id.idiag_dst, &remote->host, sizeof(remote->host));
		error = ask_kernel(fd, &question, flags, &answer);
	}
	if (error)
		return error;
	/* The kernel finds what a packet would reach, which may be the listener. */
	if ((answer.idiag_state == TCP_LISTEN) != !remote || answer.idiag_state == TCP_SYN_SENT)
		return -ENOENT;
	/* One that nobody holds, not yet accepted or closed already, belongs to nobody. */
	*owner = (struct socket_owner){.user = answer.idiag_inode ? answer.idiag_uid : (uid_t)-1,
				       .inode = answer.idiag_inode,
				       .took_search = flags};
	return 0;
}

int socket_owner_ask(int fd, const struct address *local, const struct address *remote,
		     struct socket_owner *owner)
{
	return find(fd, local, remote, 0, owner);
}

static bool is_address_of_this_host(struct address address)
{
	union socket_address name;

	address.port = 0;
	socklen_t length = address_to_socket(&address, &name);
	int fd = sys_socket(name.any.sa_family, SOCK_DGRAM, 0);
	bool binds = fd >= 0 && sys_call(SYS_bind, fd, &name, length) == 0;

	if (fd >= 0)
		sys_close(fd);
	return binds;
}

/* Making one costs more than a question. The private table's goes with its thread. */
static _Thread_local int kept_socket;

struct lookup {
	const struct address *local, *remote;
	struct socket_owner *owner;
};

/*
 * A socket that is bound to a device is found only under that device's index, or by a slow search
 * of them all. Two devices may have the same connection, so both ends must be the only such.
 */
static int look_up(void *argument)
{
	const struct lookup *lookup = argument;
	const struct address *local = lookup->local, *remote = lookup->remote;
	struct socket_owner ours;
	int fd = kept_socket ? kept_socket : socket_owner_open();

	if (fd < 0)
		return fd;
	int error = find(fd, local, remote, 0, lookup->owner);
	/* A search that failed may have left answers behind. */
	bool keeps = !error && thread_role == THREAD_PRIVATE;

	if (error == -ENOENT && remote &&
	    (address_same_host(local, remote) || is_address_of_this_host(*local))) {
		error = find(fd, local, remote, NLM_F_DUMP, lookup->owner);
		if (!error)
			error = find(fd, remote, local, NLM_F_DUMP, &ours);
	}
	kept_socket = keeps ? fd : 0;
	if (!keeps)
		sys_close(fd);
	return error;
}

int tcp_socket_owner(const struct address *local, const struct address *remote,
		     struct socket_owner *owner)
{
	return in_private_table(look_up, &(struct lookup){local, remote, owner});
}
