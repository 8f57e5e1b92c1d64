#include "core/status/stamped_rules.h"

#include <string.h>
#include <sys/resource.h>

#include "base/heap.h"
#include "base/sys.h"

static size_t label_offset(enum rules_part part)
{
	return offsetof(struct table_header, rules) + part * sizeof(struct rules_label);
}

static size_t bundle_offset(enum rules_part part)
{
	return (size_t)TABLE_MAX_SLOTS * TABLE_SLOT_BYTES + part * BUNDLE_MAX_BYTES;
}

static bool transfer(long number, int fd, const void *bytes, size_t size, size_t offset)
{
	return sys_call(number, fd, bytes, size, offset) == (long)size;
}

static bool read_label(int fd, enum rules_part part, struct rules_label *label)
{
	return transfer(SYS_pread64, fd, label, sizeof(*label), label_offset(part));
}

bool stamped_rules_read(int fd, enum rules_part part, struct stamped_rules *copy)
{
	struct rules_label before = {0}, after = {0};

	*copy = (struct stamped_rules){0};
	if (!read_label(fd, part, &before) || !before.size || before.size > BUNDLE_MAX_BYTES)
		return false;
	*copy = (struct stamped_rules){{heap_take(before.size), before.size}, before.stamp};
	if (copy->bundle.bytes &&
	    transfer(SYS_pread64, fd, copy->bundle.bytes, before.size, bundle_offset(part)) &&
	    read_label(fd, part, &after) && memcmp(&before, &after, sizeof(after)) == 0)
		return true;
	bundle_free(&copy->bundle);
	return false;
}

bool stamped_rules_write(int fd, enum rules_part part, const struct stamped_rules *copy)
{
	struct rules_label label = {copy->stamp, (uint32_t)copy->bundle.size};
	struct rlimit limit = {0};

	/* Writing past RLIMIT_FSIZE would kill the writer with SIGXFSZ. */
	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	return limit.rlim_cur >= bundle_offset(RULES_PARTS) &&
	       transfer(SYS_pwrite64, fd, &(struct rules_label){0}, sizeof(label),
			label_offset(part)) &&
	       transfer(SYS_pwrite64, fd, copy->bundle.bytes, label.size, bundle_offset(part)) &&
	       transfer(SYS_pwrite64, fd, &label, sizeof(label), label_offset(part));
}
