#include "core/status/annex.h"

#include <string.h>
#include <sys/resource.h>

#include "base/pool.h"
#include "base/sys.h"

static size_t label_offset(enum annex_part part)
{
	return offsetof(struct ledger_header, annex) + part * sizeof(struct annex_label);
}

static size_t bundle_offset(enum annex_part part)
{
	return (size_t)LEDGER_MAX_SLOTS * LEDGER_SLOT_BYTES + part * BUNDLE_MAX_BYTES;
}

static bool transfer(long number, int fd, const void *bytes, size_t size, size_t offset)
{
	return sys_call(number, fd, bytes, size, offset) == (long)size;
}

static bool read_label(int fd, enum annex_part part, struct annex_label *label)
{
	return transfer(SYS_pread64, fd, label, sizeof(*label), label_offset(part));
}

bool annex_read(int fd, enum annex_part part, struct annex_copy *copy)
{
	struct annex_label before = {0}, after = {0};

	*copy = (struct annex_copy){0};
	if (!read_label(fd, part, &before) || !before.size || before.size > BUNDLE_MAX_BYTES)
		return false;
	*copy = (struct annex_copy){{pages_take(before.size), before.size}, before.stamp};
	if (copy->bundle.bytes &&
	    transfer(SYS_pread64, fd, copy->bundle.bytes, before.size, bundle_offset(part)) &&
	    read_label(fd, part, &after) && memcmp(&before, &after, sizeof(after)) == 0)
		return true;
	annex_release(copy);
	return false;
}

bool annex_write(int fd, enum annex_part part, const struct annex_copy *copy)
{
	struct annex_label label = {copy->stamp, (uint32_t)copy->bundle.size};
	struct rlimit limit = {0};

	/* Writing past RLIMIT_FSIZE would kill the writer with SIGXFSZ. */
	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	return limit.rlim_cur >= bundle_offset(ANNEX_PARTS) &&
	       transfer(SYS_pwrite64, fd, &(struct annex_label){0}, sizeof(label),
			label_offset(part)) &&
	       transfer(SYS_pwrite64, fd, copy->bundle.bytes, label.size, bundle_offset(part)) &&
	       transfer(SYS_pwrite64, fd, &label, sizeof(label), label_offset(part));
}

void annex_release(struct annex_copy *copy)
{
	if (copy->bundle.bytes) {
		explicit_bzero(copy->bundle.bytes, copy->bundle.size);
		pages_give(copy->bundle.bytes, copy->bundle.size);
	}
	*copy = (struct annex_copy){0};
}
