/* What a container needs: the shared directory, and for verbs its own way to the device. */
#include <arpa/inet.h>
#include <glob.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"
#include "command/command.h"
#include "command/doctor.h"
#include "core/directory.h"

#define MOUNT_IT "mount the host's " DIRECTORY_DEFAULT " into each container"
#define OPEN_TO_ALL (S_IWOTH | S_IXOTH)
/* Each is one name that an offer cannot have, of some 70,000. */
#define MANY_STALE_NAMES 500
#define GID_FILES "/sys/class/infiniband/*/ports/*/gids/*"

static bool shares_namespace(pid_t pid, const char *name)
{
	FREED char *theirs = process_link(pid, name), *ours = process_link(getpid(), name);

	return !theirs || !ours || strcmp(theirs, ours) == 0;
}

static bool has_file(pid_t pid, const char *pattern)
{
	return any_file_matches(process_path(pid, "root%s", pattern));
}

static int count_if_stale(int folder, const char *name, void *count)
{
	*(unsigned *)count += directory_entry_is_stale(folder, name);
	return 0;
}

static bool is_part_of_image(pid_t pid, const struct stat *directory)
{
	struct stat root, own_root;

	return stat(process_path(pid, "root"), &root) == 0 && stat("/", &own_root) == 0 &&
	       root.st_dev == directory->st_dev && root.st_dev != own_root.st_dev;
}

/* `path` leads us to what the process knows as `name`. */
static void examine_existing(pid_t pid, const char *name, const char *path, const struct stat *file)
{
	struct statvfs space = {0};
	unsigned stale = 0;

	statvfs(path, &space);
	if (space.f_flag & ST_RDONLY)
		finding(VERDICT_PROBLEM, "mount it for writing", "directory: %s is read-only",
			name);
	else if (space.f_files && !space.f_favail)
		finding(VERDICT_PROBLEM, "remove what fills it", "directory: %s is full", name);
	else if (is_part_of_image(pid, file))
		finding(VERDICT_PROBLEM, MOUNT_IT, "directory: %s is its container's own", name);
	else if ((file->st_mode & OPEN_TO_ALL) != OPEN_TO_ALL)
		finding(pid == getpid() && access(path, W_OK | X_OK) ? VERDICT_PROBLEM
								     : VERDICT_NOTE,
			"give it mode 1777",
			"directory: %s has mode %o, so not every user can pair", name,
			file->st_mode & ALLPERMS);
	else if (!(file->st_mode & S_ISVTX))
		finding(VERDICT_NOTE, "give it mode 1777",
			"directory: %s is not sticky, so any user can remove another's offer",
			name);
	else if (!folder_list(path, count_if_stale, &stale) && stale >= MANY_STALE_NAMES)
		finding(VERDICT_NOTE, "delete them; that is safe at any time",
			"directory: %s has %u sockets of processes that were killed", name, stale);
	else
		finding(VERDICT_OK, NULL, "directory: %s", name);

	if (!has_file(pid, "/proc/sys"))
		finding(VERDICT_PROBLEM, "mount /proc",
			"directory: it cannot be used without /proc");
	if (!text_file_number("/proc/sys/net/core/tstamp_allow_data", true))
		finding(VERDICT_PROBLEM, "run `sysctl net.core.tstamp_allow_data=1`",
			"kernel: it hides a socket's own packets, which containers need to pair");
}

void examine_directory(pid_t pid)
{
	FREED char *named = process_variable(pid, DIRECTORY_VARIABLE);
	const char *name = named ? named : DIRECTORY_DEFAULT;
	FREED char *path = formatted("/proc/%d/%s/%s", pid, name[0] == '/' ? "root" : "cwd", name);
	struct stat file;

	if (!name[0])
		finding(VERDICT_OK, NULL, "directory: none, since " DIRECTORY_VARIABLE " is empty");
	else if (stat(path, &file) == 0 && S_ISDIR(file.st_mode))
		examine_existing(pid, name, path, &file);
	else if (named)
		finding(VERDICT_PROBLEM, "make it with mode 1777, and mount it into each container",
			"directory: " DIRECTORY_VARIABLE " names %s, which is no directory", name);
	else
		finding(VERDICT_NOTE,
			"run `install -d -m 1777 " DIRECTORY_DEFAULT "`, and " MOUNT_IT,
			"directory: there is no %s, so connections between containers stay on TCP",
			name);
}

/* On RoCE, the device has a GID for each address of its interfaces. */
static bool has_address(pid_t pid, const struct in6_addr *gid)
{
	char text[INET6_ADDRSTRLEN];
	bool is_v4 = IN6_IS_ADDR_V4MAPPED(gid);
	FREED char *line = is_v4 ? formatted("-- %s\n", inet_ntop(AF_INET, &gid->s6_addr32[3], text,
								  sizeof(text)))
				 : formatted("%08x%08x%08x%08x", ntohl(gid->s6_addr32[0]),
					     ntohl(gid->s6_addr32[1]), ntohl(gid->s6_addr32[2]),
					     ntohl(gid->s6_addr32[3]));

	return process_file_has(pid, is_v4 ? "net/fib_trie" : "net/if_inet6", line);
}

/* On iWARP, the GID is the hardware address of the device's interface, and then zeros. */
static bool has_interface(pid_t pid, const struct in6_addr *gid)
{
	const uint8_t *bytes = gid->s6_addr;
	FREED char *wanted = formatted("%02x:%02x:%02x:%02x:%02x:%02x\n", bytes[0], bytes[1],
				       bytes[2], bytes[3], bytes[4], bytes[5]);
	glob_t files = {0};
	bool has = false;

	glob(process_path(pid, "root/sys/class/net/*/address"), GLOB_NOSORT, NULL, &files);
	for (size_t i = 0; !has && i < files.gl_pathc; i++) {
		char text[INET6_ADDRSTRLEN];

		if (strcmp(text_file_read(files.gl_pathv[i], text, sizeof(text)), wanted) != 0)
			continue;
		/* That /sys may have been mounted for another network namespace. */
		FREED char *line = formatted("%6s:", basename(dirname(files.gl_pathv[i])));
		has = process_file_has(pid, "net/dev", line);
	}
	globfree(&files);
	return has;
}

/* InfiniBand's GIDs say nothing of addresses, and there an IPoIB interface is the sign. */
static bool reaches_device(pid_t pid)
{
	bool reaches = process_file_has(pid, "net/dev", " ib");
	glob_t files = {0};

	glob(GID_FILES, GLOB_NOSORT, NULL, &files);
	for (size_t i = 0; !reaches && i < files.gl_pathc; i++) {
		char text[INET6_ADDRSTRLEN];
		struct in6_addr gid;

		text[strcspn(text_file_read(files.gl_pathv[i], text, sizeof(text)), "\n")] = '\0';
		reaches = inet_pton(AF_INET6, text, &gid) == 1 && !IN6_IS_ADDR_UNSPECIFIED(&gid) &&
			  (gid.s6_addr32[2] || gid.s6_addr32[3] ? has_address(pid, &gid)
								: has_interface(pid, &gid));
	}
	globfree(&files);
	return reaches;
}

void examine_way_to_device(pid_t pid, enum verdict lack)
{
	if (!reaches_device(pid))
		finding(lack, "give a container the host's network, or an interface of the adapter",
			"device: no address in this network namespace is a device's");
	if (shares_namespace(pid, "ns/mnt"))
		return;
	if (!has_file(pid, "/sys/class/infiniband_verbs/uverbs*"))
		finding(lack, "mount /sys into its container", "device: it cannot see it in /sys");
	if (!has_file(pid, "/{,usr/,usr/local/}lib{,64,/*-linux-gnu}/libibverbs.so.1") &&
	    !process_file_has(pid, "maps", "/libibverbs.so"))
		finding(lack, "install ibverbs-providers in its image",
			"device: its container has no libibverbs");
}
