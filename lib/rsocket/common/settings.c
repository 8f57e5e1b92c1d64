#include "rsocket/common/settings.h"

#include <limits.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "wait/endpoint.h"

/* About as long as TCP repeats its SYN. */
#define CONNECT_TIMEOUT (120 * SECOND)
#define QUEUE_SIZE_LIMIT 65534
#define IOMAP_EXACT_LIMIT 128
#define IOMAP_STEP 256
#define IOMAP_LIMIT (127 * IOMAP_STEP)

#define MEMBER(name) offsetof(struct verbs_settings, name)

static const struct size {
	size_t member;
	int level, option;
	const char *file, *variable; /* those with a variable come first */
	uint32_t least, most;
	int usual; /* what is reported while it is left to the transport */
} all_sizes[] = {
	{MEMBER(send_queue), SOL_RDMA, RDMA_SQSIZE, "sqsize_default", "RS_SQ_SIZE", 0,
	 QUEUE_SIZE_LIMIT, 384},
	{MEMBER(recv_queue), SOL_RDMA, RDMA_RQSIZE, "rqsize_default", "RS_RQ_SIZE", 0,
	 QUEUE_SIZE_LIMIT, 384},
	{MEMBER(inline_bytes), SOL_RDMA, RDMA_INLINE, "inline_default", "RS_INLINE", 1,
	 QUEUE_SIZE_LIMIT, 220},
	{MEMBER(iomap_entries), SOL_RDMA, RDMA_IOMAPSIZE, "iomap_size", NULL, 0, IOMAP_LIMIT, 0},
	{MEMBER(send_buffer), SOL_SOCKET, SO_SNDBUF, "wmem_default", NULL, BUFFER_SIZE_MIN,
	 BUFFER_SIZE_LIMIT, 131072},
	{MEMBER(recv_buffer), SOL_SOCKET, SO_RCVBUF, "mem_default", NULL, BUFFER_SIZE_MIN,
	 BUFFER_SIZE_LIMIT, 131072},
};

static uint32_t *place_of(struct verbs_settings *sizes, const struct size *size)
{
	return (uint32_t *)((char *)sizes + size->member);
}

static void set_size(struct verbs_settings *sizes, const struct size *size, size_t wanted)
{
	size_t number = wanted < size->least ? size->least : size_min(wanted, size->most);

	/* The wire can announce only some sizes of the table. */
	if (size->member == MEMBER(iomap_entries))
		number = number < IOMAP_STEP ? size_min(number, IOMAP_EXACT_LIMIT)
					     : number / IOMAP_STEP * IOMAP_STEP;
	*place_of(sizes, size) = number;
}

static long read_number(const char *directory, const char *file)
{
	char path[PATH_MAX];

	(void)snprintf(path, sizeof(path), "%s/%s", directory, file);
	return text_file_number(path, -1);
}

static enum rsocket_via via_from_environment(void)
{
	const char *via = secure_getenv("RSPRELOAD_VIA");

	if (via && strcasecmp(via, "verbs") == 0)
		return RSOCKET_VIA_VERBS;
	return via && strcasecmp(via, "shm") == 0 ? RSOCKET_VIA_SHM : RSOCKET_VIA_ANY;
}

struct rsocket_settings rsocket_settings_read(const char *directory)
{
	long spin = read_number(directory, "polling_time");
	struct rsocket_settings settings = {
		.via = via_from_environment(),
		.spin = spin < 0 ? DEFAULT_SPIN : size_min(spin, INT_MAX) * MICROSECOND,
		.timeout = CONNECT_TIMEOUT,
	};

	for (size_t i = 0; i < ARRAY_SIZE(all_sizes); i++) {
		long number = read_number(directory, all_sizes[i].file);

		if (number >= 0)
			set_size(&settings.sizes, &all_sizes[i], number);
	}
	return settings;
}

static struct rsocket_settings defaults;

static void read_defaults(void)
{
	defaults = rsocket_settings_read(SETTINGS_DIR);
}

const struct rsocket_settings *rsocket_default_settings(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_defaults);
	return &defaults;
}

void rsocket_sizes_from_environment(struct verbs_settings *sizes)
{
	for (const struct size *size = all_sizes; size->variable; size++) {
		char *text = secure_getenv(size->variable), *end = NULL;
		long number = text ? strtol(text, &end, 10) : 0;

		if (number > 0 && !*end)
			set_size(sizes, size, number);
	}
}

int option_give_bytes(const void *from, size_t size, void *value, socklen_t *length)
{
	if (!io_can_access(length, sizeof(*length), true))
		return -EFAULT;
	if ((int)*length < 0)
		return -EINVAL;
	if (!io_can_access(value, size_min(*length, size), true))
		return -EFAULT;
	*length = size_min(*length, size);
	if (value && from)
		memcpy(value, from, *length);
	return 0;
}

int option_give_number(int number, void *value, socklen_t *length)
{
	return option_give_bytes(&number, sizeof(number), value, length);
}

static const struct size *find_size(int level, int name)
{
	for (size_t i = 0; i < ARRAY_SIZE(all_sizes); i++)
		if (all_sizes[i].level == level && all_sizes[i].option == name)
			return &all_sizes[i];
	return NULL;
}

bool option_is_size(int level, int name)
{
	return level == SOL_RDMA || find_size(level, name);
}

int option_set_size(struct verbs_settings *sizes, bool fixed, int level, int name,
		    const void *value, socklen_t length)
{
	const struct size *size = find_size(level, name);
	uint32_t number;

	if (!size)
		return -ENOPROTOOPT;
	if ((int)length < (int)sizeof(number) || (level == SOL_RDMA && fixed))
		return -EINVAL;
	if (!io_can_access(value, sizeof(number), false))
		return -EFAULT;
	memcpy(&number, value, sizeof(number));
	/* The kernel doubles a buffer's size too. */
	set_size(sizes, size, level == SOL_SOCKET ? 2 * (size_t)number : number);
	return 0;
}

int option_get_size(struct verbs_settings sizes, int level, int name, void *value,
		    socklen_t *length)
{
	const struct size *size = find_size(level, name);

	if (!size)
		return -ENOPROTOOPT;
	int number = (int)*place_of(&sizes, size);
	return option_give_number(number ? number : size->usual, value, length);
}
