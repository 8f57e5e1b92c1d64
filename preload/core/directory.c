#include "core/directory.h"

#include <dirent.h>
#include <limits.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "transport/shm/meeting.h"

/* About 250 names. */
#define SWEEP_BYTES 8192

static char path[PATH_MAX] = DIRECTORY_DEFAULT;
static bool is_named;
/* Relaxed: threads that race only look once more each. */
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
	struct stat file = {0};

	if (is_named)
		return path[0];
	if (!clock_until(atomic_load_explicit(&next_look, memory_order_relaxed))) {
		sys_call(SYS_newfstatat, AT_FDCWD, path, &file, 0);
		atomic_store_explicit(&default_exists, S_ISDIR(file.st_mode), memory_order_relaxed);
		atomic_store_explicit(&next_look, clock_after(SECOND), memory_order_relaxed);
	}
	return atomic_load_explicit(&default_exists, memory_order_relaxed);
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

/* Each sweep goes on where the last one stopped, so that junk does not hide the rest for good. */
void directory_sweep(int directory)
{
	static off_t position;
	alignas(struct dirent64) char entries[SWEEP_BYTES] = {0};
	int fd = own_fd((int)sys_call(SYS_openat, directory, ".", O_RDONLY | O_CLOEXEC));

	if (fd < 0)
		return;
	sys_call(SYS_lseek, fd, position, SEEK_SET);
	long size = sys_call(SYS_getdents64, fd, entries, sizeof(entries));
	own_fd_close(fd);
	for (long at = 0; at < size;) {
		const struct dirent64 *entry = (const struct dirent64 *)(entries + at);

		if (directory_entry_is_stale(directory, entry->d_name))
			sys_call(SYS_unlinkat, directory, entry->d_name, 0);
		position = entry->d_off;
		at += entry->d_reclen;
	}
	if (size < SWEEP_BYTES / 2)
		position = 0;
}
