#include "core/directory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "base/text.h"
#include "transport/shm/meeting.h"

#define SWEEP_NAMES 500

static char path[PATH_MAX] = DIRECTORY_DEFAULT;
static bool is_named;
/* Threads that race only look once more each. */
static _Atomic uint64_t next_look;
static _Atomic bool default_exists;

/* Servers overwrite their environment, and change their working directory. */
__attribute__((constructor)) static void read_variable(void)
{
	const char *value = secure_getenv(DIRECTORY_VARIABLE);
	int saved_errno = errno;
	size_t start = 0;

	if (!value)
		return;
	is_named = true;
	if (*value && *value != '/' && getcwd(path, sizeof(path)))
		start = strlen(path);
	(void)snprintf(path + start, sizeof(path) - start, "%s%s", start ? "/" : "", value);
	errno = saved_errno;
}

bool directory_is_in_use(void)
{
	if (is_named)
		return path[0];
	uint64_t now = clock_read(CLOCK_MONOTONIC_COARSE);
	if (now >= next_look) {
		struct stat file = {0};

		sys_call(SYS_newfstatat, AT_FDCWD, path, &file, 0);
		default_exists = S_ISDIR(file.st_mode);
		next_look = now + SECOND;
	}
	return default_exists;
}

int directory_open(void)
{
	return own_fd(sys_open(path, O_PATH | O_DIRECTORY, 0));
}

static bool has_prefix(const char *name, const char *prefix)
{
	return strncmp(name, prefix, strlen(prefix)) == 0;
}

/* A datagram socket's call disturbs no listener: the kernel says that the types differ. */
bool directory_entry_is_stale(int directory, const char *name)
{
	struct socket_file file;

	if (!has_prefix(name, "offer-") && !has_prefix(name, "bell-"))
		return false;
	int handle = meeting_find_file(directory, name, &file);
	if (handle < 0)
		return false;
	struct meeting_place place = meeting_file(handle, NULL);
	int probe = own_fd(sys_socket(AF_UNIX, SOCK_DGRAM, 0));
	bool is_stale = probe >= 0 && meeting_call(probe, &place) == -ECONNREFUSED;

	own_fd_close(probe);
	own_fd_close(handle);
	return is_stale;
}

static int remove_if_stale(int directory, const char *name, void *names_left)
{
	if (directory_entry_is_stale(directory, name))
		sys_call(SYS_unlinkat, directory, name, 0);
	return --*(int *)names_left == 0;
}

void directory_sweep(void)
{
	folder_list(path, remove_if_stale, &(int){SWEEP_NAMES});
}
