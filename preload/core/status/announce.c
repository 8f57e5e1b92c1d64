#include "core/status/announce.h"

#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

#include "base/sys.h"

/* How long a command that is stopped or far behind may hold a process up. */
#define PATIENCE_MICROSECONDS 100000

static char own_ticket[SUMMARY_TICKET_BYTES];

socklen_t announce_address(struct sockaddr_un *address, const char *ticket)
{
	*address = (struct sockaddr_un){.sun_family = AF_UNIX};
	char *end = stpcpy(address->sun_path + 1, "rspreload-summary-");
	end = mempcpy(end, ticket, SUMMARY_NAME_BYTES);
	return (socklen_t)(end - (char *)address);
}

void announce_configure(void)
{
	const char *ticket = secure_getenv(SUMMARY_VARIABLE);

	if (ticket && strlen(ticket) == sizeof(own_ticket))
		memcpy(own_ticket, ticket, sizeof(own_ticket));
}

bool announce_table(int fd)
{
	if (!own_ticket[0])
		return true;
	int sender = sys_socket(AF_UNIX, SOCK_DGRAM, 0);
	if (sender < 0)
		return false;

	struct timeval patience = {.tv_usec = PATIENCE_MICROSECONDS};
	struct sockaddr_un address;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};
	struct msghdr message = {
		.msg_name = &address,
		.msg_namelen = announce_address(&address, own_ticket),
		.msg_iov = &(struct iovec){own_ticket, sizeof(own_ticket)},
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = sizeof(control),
	};
	struct cmsghdr *rights = CMSG_FIRSTHDR(&message);

	*rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(fd)),
				   .cmsg_level = SOL_SOCKET,
				   .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
	sys_setsockopt(sender, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	long result = sys_call(SYS_sendmsg, sender, &message, MSG_NOSIGNAL);
	sys_close(sender);
	return result >= 0 || result == -ECONNREFUSED;
}
