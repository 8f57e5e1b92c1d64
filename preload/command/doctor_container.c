/* What a container needs: the shared directory, and for verbs its own way to the device. */
#include <arpa/inet.h>
#include <dirent.h>
#include <glob.h>
#include <libgen.h>
#include <stdlib.h>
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
	char *theirs = process_link(pid, name), *ours = process_link(getpid(), name);
	bool shares = !theirs || !ours || strcmp(theirs, ours) == 0;

	free(theirs);
	free(ours);
	return shares;
}

/* From malloc(), or NULL. A process that has overwritten its environment shows none. */
static char *named_directory(pid_t pid)
{
	static const char prefix[] = DIRECTORY_VARIABLE "=";
	FILE *environment = process_file(pid, "environ");
	char *entry = NULL, *value = NULL;
	size_t size = 0;

	while (environment && !value && getdelim(&entry, &size, '\0', environment) > 0)
		if (strncmp(entry, prefix, strlen(prefix)) == 0)
			value = formatted("%s", entry + strlen(prefix));
	free(entry);
	if (environment)
		fclose(environment);
	return value;
}

static bool has_file(pid_t pid, const char *pattern)
{
	char *path = formatted("/proc/%d/root%s", pid, pattern);
	glob_t found = {0};
	bool has = glob(path, GLOB_NOSORT | GLOB_BRACE, NULL, &found) == 0;

	globfree(&found);
	free(path);
	return has;
}

static unsigned count_stale_names(const char *path)
{
	DIR *entries = opendir(path);
	unsigned count = 0;

	if (!entries)
		return 0;
	for (struct dirent *entry; (entry = readdir(entries));)
		count += directory_entry_is_stale(dirfd(entries), entry->d_name);
	closedir(entries);
	return count;
}

static bool is_part_of_image(pid_t pid, const struct stat *directory)
{
	char *path = formatted("/proc/%d/root", pid);
	struct stat root, own_root;
	bool is_part = stat(path, &root) == 0 && stat("/", &own_root) == 0 &&
		       root.st_dev == directory->st_dev && root.st_dev != own_root.st_dev;

	free(path);
	return is_part;
}

/* `path` leads us to what the process knows as `name`. */
static void examine_existing(pid_t pid, const char *name, const char *path, const struct stat *file)
{
	struct statvfs space = {0};
	unsigned stale;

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
	else if ((stale = count_stale_names(path)) >= MANY_STALE_NAMES)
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
	char *named = named_directory(pid);
	const char *name = named ? named : DIRECTORY_DEFAULT;
	char *path = formatted("/proc/%d/%s/%s", pid, name[0] == '/' ? "root" : "cwd", name);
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
	free(path);
	free(named);
}

/* On RoCE, the device has a GID for each address of its interfaces. */
static bool has_address(pid_t pid, const struct in6_addr *gid)
{
	char text[INET6_ADDRSTRLEN], *line;
	bool has;

	if (IN6_IS_ADDR_V4MAPPED(gid)) {
		inet_ntop(AF_INET, &gid->s6_addr32[3], text, sizeof(text));
		line = formatted("-- %s\n", text);
		has = process_file_has(pid, "net/fib_trie", line);
	} else {
		line = formatted("%08x%08x%08x%08x", ntohl(gid->s6_addr32[0]),
				 ntohl(gid->s6_addr32[1]), ntohl(gid->s6_addr32[2]),
				 ntohl(gid->s6_addr32[3]));
		has = process_file_has(pid, "net/if_inet6", line);
	}
	free(line);
	return has;
}

/* On iWARP, the GID is the hardware address of the device's interface, and then zeros. */
static bool has_interface(pid_t pid, const struct in6_addr *gid)
{
	const uint8_t *bytes = gid->s6_addr;
	char *pattern = formatted("/proc/%d/root/sys/class/net/*/address", pid);
	char *wanted = formatted("%02x:%02x:%02x:%02x:%02x:%02x\n", bytes[0], bytes[1], bytes[2],
				 bytes[3], bytes[4], bytes[5]);
	glob_t files = {0};
	bool has = false;

	glob(pattern, GLOB_NOSORT, NULL, &files);
	for (size_t i = 0; !has && i < files.gl_pathc; i++) {
		char text[INET6_ADDRSTRLEN];

		if (strcmp(text_file_read(files.gl_pathv[i], text, sizeof(text)), wanted) != 0)
			continue;
		/* That /sys may have been mounted for another network namespace. */
		char *line = formatted("%6s:", basename(dirname(files.gl_pathv[i])));
		has = process_file_has(pid, "net/dev", line);
		free(line);
	}
	globfree(&files);
	free(wanted);
	free(pattern);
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
