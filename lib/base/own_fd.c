#include "base/own_fd.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/resource.h>

#include "base/pool.h"
#include "base/private_table.h"
#include "base/sys.h"

/* Any higher only makes the kernel's table, and so fork(), larger. */
#define CEILING 4096
#define HEADROOM 128
#define BITS_BYTES (OWN_FD_LIMIT / CHAR_BIT)

bool own_fd_claims_devices;

_Atomic uint64_t *_Atomic own_fd_bits;
_Atomic unsigned own_fd_end;

static uint64_t bit_of(int fd)
{
	return UINT64_C(1) << (fd % OWN_FD_WORD_BITS);
}

static bool has_bits(void)
{
	_Atomic uint64_t *none = NULL, *bits = own_fd_bits ? NULL : pages_take(BITS_BYTES);

	if (bits && !atomic_compare_exchange_strong(&own_fd_bits, &none, bits))
		pages_give((void *)bits, BITS_BYTES);
	return own_fd_bits;
}

static int mark(int fd)
{
	if (fd < 0)
		return fd;
	if (fd >= OWN_FD_LIMIT || !has_bits()) {
		sys_close(fd);
		return fd >= OWN_FD_LIMIT ? -EMFILE : -ENOMEM;
	}
	atomic_fetch_or_explicit(&own_fd_bits[fd / OWN_FD_WORD_BITS], bit_of(fd),
				 memory_order_relaxed);
	for (unsigned seen = own_fd_end;
	     seen <= (unsigned)fd && !atomic_compare_exchange_weak(&own_fd_end, &seen, fd + 1);)
		;
	return fd;
}

static rlim_t descriptor_limit(void)
{
	struct rlimit limit = {0};

	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	return limit.rlim_cur;
}

static int duplicate_near(int fd, rlim_t limit)
{
	long top = limit < CEILING ? (long)limit : CEILING;

	return sys_fcntl(fd, F_DUPFD_CLOEXEC, top > 2L * HEADROOM ? top - HEADROOM : top / 2);
}

int own_fd(int fd)
{
	if (fd < 0 || thread_role == THREAD_PRIVATE)
		return fd;
	int moved = duplicate_near(fd, descriptor_limit());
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
	int copy = duplicate_near(fd, descriptor_limit());

	return mark(copy >= 0 ? copy : sys_fcntl(fd, F_DUPFD_CLOEXEC, 3));
}

void own_fd_disown(int fd)
{
	if (own_fd_is(fd))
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
	for (int end = (int)own_fd_end; fd < end; fd++)
		if (own_fd_is(fd))
			return fd;
	return -1;
}

void own_fd_close_all(void)
{
	for (int fd = own_fd_next(0); fd >= 0; fd = own_fd_next(fd + 1))
		own_fd_close(fd);
}
