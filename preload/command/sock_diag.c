#include "command/sock_diag.h"

#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>

#define REPLY_BYTES 32768
#define NOTICES_BUFFER (16 << 20)
/* So that a flood in one namespace starves neither the others nor the clock. */
#define NOTICES_IN_A_ROW 4096

int diag_open(void)
{
	return sys_socket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG);
}

static struct address read_address(int family, const uint32_t *words, uint16_t port)
{
	struct address address = {.host.s6_addr32 = {0, 0, htonl(0xffff), words[0]},
				  .port = ntohs(port)};

	if (family == AF_INET6)
		memcpy(&address.host, words, sizeof(address.host));
	return address;
}

static struct tcp_socket read_socket(struct nlmsghdr *header)
{
	struct inet_diag_msg *message = NLMSG_DATA(header);
	const struct inet_diag_sockid *id = &message->id;
	int left = (int)NLMSG_PAYLOAD(header, sizeof(*message));
	struct tcp_info info = {0};

	for (struct rtattr *part = (void *)(message + 1); RTA_OK(part, left);
	     part = RTA_NEXT(part, left))
		if (part->rta_type == INET_DIAG_INFO)
			memcpy(&info, RTA_DATA(part), MIN(RTA_PAYLOAD(part), sizeof(info)));
	return (struct tcp_socket){
		.cookie = (uint64_t)id->idiag_cookie[1] << 32 | id->idiag_cookie[0],
		.local = read_address(message->idiag_family, id->idiag_src, id->idiag_sport),
		.peer = read_address(message->idiag_family, id->idiag_dst, id->idiag_dport),
		.inode = message->idiag_inode,
		.user = message->idiag_uid,
		.bytes = info.tcpi_bytes_received + info.tcpi_bytes_acked,
		.segments_in = info.tcpi_data_segs_in,
		.segments_out = info.tcpi_data_segs_out,
		.segment_bytes = MAX(info.tcpi_snd_mss, 1),
		.pause = MIN(info.tcpi_last_data_sent, info.tcpi_last_data_recv) * MILLISECOND};
}

/* Reads one datagram. Returns 1 if more may follow, 0 at a dump's end, or a negative error. */
static int receive(int fd, int flags, tcp_sockets *found)
{
	static _Alignas(struct nlmsghdr) char reply[REPLY_BYTES];
	ssize_t size = recv(fd, reply, sizeof(reply), flags);

	if (size < 0)
		return errno == EINTR || errno == ENOBUFS ? 1 : -errno;
	for (struct nlmsghdr *header = (void *)reply; NLMSG_OK(header, size);
	     header = NLMSG_NEXT(header, size)) {
		if (header->nlmsg_type == NLMSG_DONE || header->nlmsg_type == NLMSG_ERROR)
			return *(const int *)NLMSG_DATA(header);
		APPEND(*found, read_socket(header));
	}
	return 1;
}

static int dump_family(int fd, struct inet_diag_req_v2 body, tcp_sockets *found)
{
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = {{.nlmsg_len = sizeof(request),
		      .nlmsg_type = SOCK_DIAG_BY_FAMILY,
		      .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
		     body};
	int result = (int)sys_send(fd, &request, sizeof(request), 0);

	while (result > 0)
		result = receive(fd, 0, found);
	return result;
}

int diag_dump(int fd, uint32_t states, bool with_counts, tcp_sockets *found)
{
	struct inet_diag_req_v2 body = {AF_INET, IPPROTO_TCP, with_counts << (INET_DIAG_INFO - 1),
					.idiag_states = states};
	int error = dump_family(fd, body, found);

	/* A kernel may lack IPv6. */
	body.sdiag_family = AF_INET6;
	dump_family(fd, body, found);
	return error;
}

bool diag_subscribe(int fd)
{
	const struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
					   .nl_groups = 1 << (SKNLGRP_INET_TCP_DESTROY - 1) |
							1 << (SKNLGRP_INET6_TCP_DESTROY - 1)};

	if (sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, NOTICES_BUFFER))
		sys_set_int_option(fd, SOL_SOCKET, SO_RCVBUF, NOTICES_BUFFER);
	return bind(fd, (const struct sockaddr *)&groups, sizeof(groups)) == 0;
}

tcp_sockets diag_notices(int fd)
{
	tcp_sockets found = {0};

	while (found.count < NOTICES_IN_A_ROW && receive(fd, MSG_DONTWAIT, &found) > 0)
		;
	return found;
}

uint32_t diag_unsubscribe(int fd)
{
	uint32_t memory[SK_MEMINFO_VARS] = {0};

	sys_set_int_option(fd, SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, SKNLGRP_INET_TCP_DESTROY);
	sys_set_int_option(fd, SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, SKNLGRP_INET6_TCP_DESTROY);
	sys_getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, sizeof(memory));
	return memory[SK_MEMINFO_DROPS];
}
