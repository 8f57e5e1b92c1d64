/*
 * Stretches the timeouts that a program gives to rpoll().
 *
 * udpong repeats a message whose answer takes over a millisecond, and the second answer then keeps
 * it in a loop for ever, on the kernel's sockets too. A busy or emulated host is often that slow.
 */
#include <dlfcn.h>
#include <rdma/rsocket.h>

#define LEAST_TIMEOUT 10000

int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	__typeof__(rpoll) *next = dlsym(RTLD_NEXT, "rpoll");

	return next(fds, count, timeout > 0 && timeout < LEAST_TIMEOUT ? LEAST_TIMEOUT : timeout);
}
