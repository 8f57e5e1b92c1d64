#include "base/own_fd.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/resource.h>

#include "base/sys.h"

/* Any higher only makes the kernel's table, and so fork(), larger. */
#define CEILING 4096
#define HEADROOM 128

bool own_fd_claims_devices;

_Atomic uint64_t own_fd_bits[OWN_FD_LIMIT / OWN_FD_WORD_BITS];
static _Atomic int highest = -1;

static uint64_t bit_of(int fd)
{
	return UINT64_C(1) << (fd % OWN_FD_WORD_BITS);
}

static int mark(int fd)
{
	if (fd < 0)
		return fd;
	if (fd >= OWN_FD_LIMIT) {
		sys_close(fd);
		return -EMFILE;
	}
	atomic_fetch_or_explicit(&own_fd_bits[fd / OWN_FD_WORD_BITS], bit_of(fd),
				 memory_order_relaxed);
	for (int seen = highest; seen < fd && !atomic_compare_exchange_weak(&highest, &seen, fd);)
		;
	return fd;
}

static rlim_t descriptor_limit(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);
	return limit.rlim_cur;
}

static int duplicate_near(int fd, rlim_t limit)
{
	long top = limit < CEILING ? (long)limit : CEILING;

	return sys_fcntl(fd, F_DUPFD_CLOEXEC, top > 2L * HEADROOM ? top - HEADROOM : top / 2);
}

static int duplicate_high(int fd)
{
	return duplicate_near(fd, descriptor_limit());
}

int own_fd(int fd)
{
	if (fd < 0)
		return fd;
	int moved = duplicate_high(fd);
	if (moved < 0)
		return mark(fd);
	sys_close(fd);
	return mark(moved);
}

int own_fd_duplicate_if_spare(int fd, size_t limit)
{
	int copy = duplicate_near(fd, limit);

	if (copy < 0 || (size_t)copy + HEADROOM / 2 < limit)
		return mark(copy);
	sys_close(copy);
	return -EMFILE;
}

int own_fd_if_spare(int fd)
{
	if (fd < 0)
		return fd;
	int moved = own_fd_duplicate_if_spare(fd, descriptor_limit());
	sys_close(fd);
	return moved;
}

int own_fd_duplicate(int fd)
{
	int copy = duplicate_high(fd);

	return mark(copy >= 0 ? copy : sys_fcntl(fd, F_DUPFD_CLOEXEC, 3));
}

void own_fd_disown(int fd)
{
	if (fd >= 0 && fd < OWN_FD_LIMIT)
		atomic_fetch_and_explicit(&own_fd_bits[fd / OWN_FD_WORD_BITS], ~bit_of(fd),
					  memory_order_relaxed);
}

void own_fd_close(int fd)
{
	if (fd < 0)
		return;
	own_fd_disown(fd);
	sys_close(fd);
}

int own_fd_next(int fd)
{
	for (int last = highest; fd <= last; fd++)
		if (own_fd_is(fd))
			return fd;
	return -1;
}

void own_fd_close_all(void)
{
	for (int fd = own_fd_next(0); fd >= 0; fd = own_fd_next(fd + 1))
		own_fd_close(fd);
}
