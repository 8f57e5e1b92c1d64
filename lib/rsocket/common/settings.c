#include "rsocket/common/settings.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "wait/endpoint.h"

/* About as long as TCP repeats its SYN. */
#define CONNECT_TIMEOUT (120 * SECOND)
#define IOMAP_EXACT_LIMIT 128
#define IOMAP_STEP 256
#define IOMAP_LIMIT (127 * IOMAP_STEP)

uint32_t rsocket_round_iomap_size(uint32_t entries)
{
	if (entries < IOMAP_STEP)
		return size_min(entries, IOMAP_EXACT_LIMIT);
	return size_min(entries, IOMAP_LIMIT) / IOMAP_STEP * IOMAP_STEP;
}

static long read_number(const char *directory, const char *file)
{
	char path[PATH_MAX];

	(void)snprintf(path, sizeof(path), "%s/%s", directory, file);
	return text_file_number(path, -1);
}

static uint32_t read_size(const char *directory, const char *file, long least, long most)
{
	long size = read_number(directory, file);

	if (size < 0)
		return 0;
	return size_min(size < least ? least : size, most);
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
	struct verbs_settings sizes = {
		.send_queue = read_size(directory, "sqsize_default", 1, QUEUE_SIZE_LIMIT),
		.recv_queue = read_size(directory, "rqsize_default", 1, QUEUE_SIZE_LIMIT),
		.inline_bytes = read_size(directory, "inline_default", 1, QUEUE_SIZE_LIMIT),
		.send_buffer =
			read_size(directory, "wmem_default", BUFFER_SIZE_MIN, BUFFER_SIZE_LIMIT),
		.recv_buffer =
			read_size(directory, "mem_default", BUFFER_SIZE_MIN, BUFFER_SIZE_LIMIT),
		.iomap_entries =
			rsocket_round_iomap_size(read_size(directory, "iomap_size", 0, INT_MAX)),
	};

	return (struct rsocket_settings){
		.sizes = sizes,
		.via = via_from_environment(),
		.spin = spin < 0 ? DEFAULT_SPIN : size_min(spin, INT_MAX) * MICROSECOND,
		.timeout = CONNECT_TIMEOUT,
	};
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
