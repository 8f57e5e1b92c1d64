#include "rsocket/usual_options.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/sys.h"

static const struct {
	int level, name;
} usual[] = {
	{SOL_SOCKET, SO_KEEPALIVE},  {SOL_SOCKET, SO_LINGER},	   {SOL_SOCKET, SO_RCVLOWAT},
	{SOL_SOCKET, SO_RCVTIMEO},   {SOL_SOCKET, SO_SNDTIMEO},	   {SOL_SOCKET, SO_REUSEADDR},
	{SOL_SOCKET, SO_OOBINLINE},  {IPPROTO_TCP, TCP_NODELAY},   {IPPROTO_TCP, TCP_KEEPIDLE},
	{IPPROTO_TCP, TCP_KEEPCNT},  {IPPROTO_TCP, TCP_KEEPINTVL}, {IPPROTO_IP, IP_TOS},
	{IPPROTO_IPV6, IPV6_V6ONLY}, {IPPROTO_IPV6, IPV6_TCLASS},
};

_Static_assert(ARRAY_SIZE(usual) == USUAL_OPTION_COUNT, "the record has room for each");

bool option_is_usual(int level, int name)
{
	for (size_t i = 0; i < ARRAY_SIZE(usual); i++)
		if (usual[i].level == level && usual[i].name == name)
			return true;
	return false;
}

void usual_options_read(struct usual_options *options, int fd)
{
	for (size_t i = 0; i < ARRAY_SIZE(usual); i++) {
		options->lengths[i] = sizeof(options->values[i]);
		if (sys_call(SYS_getsockopt, fd, usual[i].level, usual[i].name, &options->values[i],
			     &options->lengths[i]))
			options->lengths[i] = 0;
	}
}

void usual_options_write(const struct usual_options *options, int fd)
{
	for (size_t i = 0; i < ARRAY_SIZE(usual); i++)
		if (options->lengths[i])
			sys_setsockopt(fd, usual[i].level, usual[i].name, &options->values[i],
				       options->lengths[i]);
}
