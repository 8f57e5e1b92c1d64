/* A program that is built, as C and as C++, against the installed library. */
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <stdio.h>

#include <infiniband/ib.h>

/* The library has a function of this name too, which must stay its own. */
int own_fd = 1;

int main(void)
{
	struct ib_addr gid, other;
	int fd = repoll_create(0);

	ib_addr_set(&gid, 0, 0, 0, htobe32(1));
	ib_addr_set(&other, 0, 0, 0, 0);
	if (!ib_addr_loopback(&gid) || ib_addr_any(&gid) || !ib_addr_any(&other) ||
	    ib_addr_cmp(&gid, &other) <= 0 || fd < 0 || rclose(fd))
		return own_fd;
	puts(rdma_event_str(RDMA_CM_EVENT_USER));
	return 0;
}
