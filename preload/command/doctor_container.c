/* What a container needs: the shared directory, and for verbs its own way to the device. */
#include <arpa/inet.h>
#include <libgen.h>
#include <sys/statvfs.h>

#include "base/text.h"
#include "command/doctor.h"
#include "command/networks.h"
#include "core/directory.h"

#define MOUNT_IT "mount the host's " DIRECTORY_DEFAULT " into each container"
#define OPEN_TO_ALL (S_IWOTH | S_IXOTH)
/* Each is one name that an offer cannot have, of some 70,000. */
#define MANY_STALE_NAMES 500

static strings files_of(pid_t pid, const char *pattern)
{
	return matching_files(formatted("/proc/%d/root%s", pid, pattern));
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

	if (!files_of(pid, "/proc/sys").count)
		finding(VERDICT_PROBLEM, "mount /proc",
			"directory: it cannot be used without /proc");
	if (!text_file_number("/proc/sys/net/core/tstamp_allow_data", true))
		finding(VERDICT_PROBLEM, "run `sysctl net.core.tstamp_allow_data=1`",
			"kernel: it hides a socket's own packets, which containers need to pair");
}

void examine_directory(pid_t pid)
{
	const char *named = process_variable(pid, DIRECTORY_VARIABLE);
	const char *name = named ?: DIRECTORY_DEFAULT;
	const char *path = formatted("/proc/%d/%s/%s", pid, name[0] == '/' ? "root" : "cwd", name);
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

/* The first line of a small file in sysfs. */
static const char *first_line(const char *path)
{
	char text[INET6_ADDRSTRLEN];

	return formatted("%.*s", (int)strcspn(text_file_read(path, text, sizeof(text)), "\n"),
			 text);
}

/* On iWARP, the GID is the hardware address of the device's interface, and then zeros. */
static bool has_interface(pid_t pid, const uint8_t *gid)
{
	const char *wanted = formatted("%02x:%02x:%02x:%02x:%02x:%02x", gid[0], gid[1], gid[2],
				       gid[3], gid[4], gid[5]);
	strings files = files_of(pid, "/sys/class/net/*/address");

	/* That /sys may have been mounted for another network namespace. */
	entries_each(path, files)
		if (strcmp(first_line(*path), wanted) == 0 &&
		    process_line(pid, "net/dev",
				 formatted("%6s:", basename(dirname(formatted("%s", *path))))))
			return true;
	return false;
}

static bool reaches_device(pid_t pid)
{
	strings files = matching_files("/sys/class/infiniband/*/ports/*/gids/*");
	host_list hosts = process_hosts(pid);
	struct in6_addr gid;

	entries_each(path, files) {
		if (inet_pton(AF_INET6, first_line(*path), &gid) != 1 ||
		    IN6_IS_ADDR_UNSPECIFIED(&gid))
			continue;
		if (!gid.s6_addr32[2] && !gid.s6_addr32[3] && has_interface(pid, gid.s6_addr))
			return true;
		/* On RoCE, the device has a GID for each address of its interfaces. */
		entries_each(host, hosts)
			if (IN6_ARE_ADDR_EQUAL(host, &gid))
				return true;
	}
	/* InfiniBand's GIDs say nothing of addresses, and there an IPoIB interface is the sign. */
	return process_line(pid, "net/dev", " ib");
}

void examine_way_to_device(pid_t pid, enum verdict lack)
{
	const char *mounts = process_link(pid, "ns/mnt");

	if (!reaches_device(pid))
		finding(lack, "give a container the host's network, or an interface of the adapter",
			"device: no address in this network namespace is a device's");
	if (!mounts[0] || strcmp(mounts, process_link(getpid(), "ns/mnt")) == 0)
		return;
	if (!files_of(pid, "/sys/class/infiniband_verbs/uverbs*").count)
		finding(lack, "mount /sys into its container", "device: it cannot see it in /sys");
	if (!files_of(pid, "/{,usr/,usr/local/}lib{,64,/*-linux-gnu}/libibverbs.so.1").count &&
	    !process_line(pid, "maps", "/libibverbs.so"))
		finding(lack, "install ibverbs-providers in its image",
			"device: its container has no libibverbs");
}
