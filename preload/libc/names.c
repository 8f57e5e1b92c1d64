/* A socket's addresses. They are the kernel's, except on a direct connection. */
#include "core/next.h"
#include "direct/direct.h"
#include "wait/descriptor.h"

WRAPPER int getsockname(int fd, __SOCKADDR_ARG name, socklen_t *length)
{
	int result;

	if (descriptor_peek(fd) && direct_name(fd, false, name.__sockaddr__, length, &result))
		return result;
	return NEXT(getsockname)(fd, name, length);
}

WRAPPER int getpeername(int fd, __SOCKADDR_ARG name, socklen_t *length)
{
	int result;

	if (descriptor_peek(fd) && direct_name(fd, true, name.__sockaddr__, length, &result))
		return result;
	return NEXT(getpeername)(fd, name, length);
}
