#include "core/status/workers.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/own_fd.h"
#include "base/sys.h"

#define SIZE sizeof(struct table_totals)

static struct table_totals *of_children, *of_parent;
static int descriptor = -1; /* only so that the command can find `of_children` */

void workers_expect(void)
{
	struct rlimit limit = {0};
	int saved_errno = errno;

	/* Growing past RLIMIT_FSIZE would kill the program with SIGXFSZ. */
	if (of_children || sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) ||
	    limit.rlim_cur < SIZE)
		return;
	int fd = own_fd_if_spare(
		(int)sys_call(SYS_memfd_create, WORKERS_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING));
	bool is_made = fd >= 0 && !sys_call(SYS_ftruncate, fd, SIZE) &&
		       !sys_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
	void *place =
		is_made ? mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;

	if (place == MAP_FAILED) {
		own_fd_close(fd);
	} else {
		of_children = place;
		descriptor = fd;
	}
	errno = saved_errno;
}

void workers_start_in_child(void)
{
	if (!of_children)
		return;
	if (of_parent)
		munmap(of_parent, SIZE);
	of_parent = of_children;
	of_children = NULL;
	descriptor = -1;
}

void workers_vacate(int fd, bool may_move)
{
	if (fd < 0 || fd != descriptor)
		return;
	descriptor = may_move ? own_fd_duplicate(fd) : -1;
	own_fd_close(fd);
}

void workers_report_closed(struct table_header *header)
{
	if (of_parent)
		traffic_pass_on(header->closed.bytes, header->given, of_parent->bytes);
}

void workers_report(struct table_header *header, struct table_totals *own, bool at_exit)
{
	if (!of_parent)
		return;
	if (of_children)
		totals_add(own, of_children);
	traffic_add(own->bytes, header->taken);
	traffic_pass_on(own->bytes, header->given, of_parent->bytes);
	if (at_exit)
		totals_add_connections(of_parent, own);
}
