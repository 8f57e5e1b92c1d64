/*
 * What `rspreload off`, `on` and `reload` leave for a process, which needs no thread to get it.
 *
 * The standing order is kept in the process's soft RLIMIT_LOCKS, which the kernel has not enforced
 * since 2.4. Only its user and root can set that, it needs no descriptor, and it passes through
 * fork(), exec() and chroot(). New rules come in the status table's file (format.h).
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/sys.h"

/* While this file exists, every process turns itself off before it follows a socket. */
#define HOST_SWITCH SETTINGS_DIR "/off"

#define ORDERS_TAG UINT64_C(0x72737001)
#define ORDERS_TAG_SHIFT 32
#define ORDERS_STAMP_MASK UINT32_C(0x7fffffff)

struct standing_order {
	bool off;
	uint32_t stamp; /* names the last reload, or is 0 */
};

static inline bool host_is_off(void)
{
	struct stat file;

	return sys_call(SYS_newfstatat, AT_FDCWD, HOST_SWITCH, &file, AT_SYMLINK_NOFOLLOW) == 0;
}

static inline struct standing_order order_from_limit(uint64_t limit)
{
	if (limit >> ORDERS_TAG_SHIFT != ORDERS_TAG)
		return (struct standing_order){0};
	return (struct standing_order){limit & 1, limit >> 1 & ORDERS_STAMP_MASK};
}

static inline uint64_t order_to_limit(struct standing_order order)
{
	if (!order.off && !order.stamp)
		return UINT64_MAX;
	return ORDERS_TAG << ORDERS_TAG_SHIFT | order.stamp << 1 | order.off;
}
