/* As much of a newer libuv as the preload notices: the name, and a ring that it can do without. */
#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <unistd.h>

int uv_loop_init(int *ring);

int uv_loop_init(int *ring)
{
	*ring = (int)syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
	return 0;
}
