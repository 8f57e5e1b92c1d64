/* A socket's addresses. They are the kernel's, except on a direct connection. */
#include <rdma/rsocket.h>

#include "core/next.h"
#include "direct/direct.h"

WRAPPER int getsockname(int fd, struct sockaddr *name, socklen_t *length)
{
	return direct_is_rsocket(fd) ? rgetsockname(fd, name, length)
				     : NEXT(getsockname)(fd, name, length);
}

WRAPPER int getpeername(int fd, struct sockaddr *name, socklen_t *length)
{
	return direct_is_rsocket(fd) ? rgetpeername(fd, name, length)
				     : NEXT(getpeername)(fd, name, length);
}
