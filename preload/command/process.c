#include "command/process.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"

#define LEDGER_LINK "/memfd:" LEDGER_NAME " (deleted)"
#define SOCKET_LINK "socket:["
#define HEX_WORD_DIGITS 8

FILE *process_file(pid_t pid, const char *name)
{
	char *path = formatted("/proc/%d/%s", pid, name);
	FILE *file = fopen(path, "re");

	free(path);
	return file;
}

char *process_line(pid_t pid, const char *name, const char *text)
{
	FILE *file = process_file(pid, name);
	char *line = NULL;
	size_t size = 0;
	bool found = false;

	if (!file)
		return NULL;
	while (!found && getline(&line, &size, file) > 0)
		found = strstr(line, text);
	fclose(file);
	if (found) {
		line[strcspn(line, "\n")] = '\0';
		return line;
	}
	free(line);
	return NULL;
}

bool process_has_preload(pid_t pid)
{
	char *line = process_line(pid, "maps", "/librspreload.so");
	bool found = line;

	free(line);
	return found;
}

static void read_name(struct process *process)
{
	char *name = process_line(process->pid, "comm", "");

	for (size_t i = 0; name && name[i] && i + 1 < sizeof(process->name); i++)
		process->name[i] = isprint((unsigned char)name[i]) ? name[i] : '?';
	free(name);
}

static int read_if_ledger(struct ledger_view *view, int directory, const char *number)
{
	char target[sizeof(LEDGER_LINK) + 1] = "";
	struct stat link;

	if (readlinkat(directory, number, target, sizeof(target) - 1) < 0)
		return errno == EACCES ? -EACCES : -ENODATA;
	/* A process that has it open only for reading is another reader. */
	if (strcmp(target, LEDGER_LINK) != 0 ||
	    fstatat(directory, number, &link, AT_SYMLINK_NOFOLLOW) || !(link.st_mode & S_IWUSR))
		return -ENODATA;
	/* By now the number may name a device, which O_PATH does not disturb. */
	int place = openat(directory, number, O_PATH | O_CLOEXEC);
	if (place < 0)
		return -ENODATA;
	int fd = reopen_for_reading(place);
	close(place);
	if (fd < 0)
		return -ENODATA;
	int error = ledger_view_read(view, fd);
	close(fd);
	return error == -EINVAL ? -ENODATA : error;
}

int process_read(struct process *process, pid_t pid)
{
	char *path = formatted("/proc/%d/fd", pid);
	DIR *descriptors = opendir(path);
	int error = descriptors ? -ENODATA : -errno;

	free(path);
	*process = (struct process){.pid = pid};
	if (!descriptors)
		return error;
	for (struct dirent *entry; error == -ENODATA && (entry = readdir(descriptors));)
		error = read_if_ledger(&process->ledger, dirfd(descriptors), entry->d_name);
	closedir(descriptors);
	if (!error)
		read_name(process);
	return error;
}

void process_complain(pid_t pid, int error)
{
	if (error == -ENOENT)
		complain("there is no process %d", pid);
	else if (error == -EACCES)
		complain("only root can see into process %d: it is another user's, or has changed "
			 "user",
			 pid);
	else if (error == -EPROTO)
		complain("process %d runs another version of the preload; use that one's command",
			 pid);
	else
		complain("cannot read process %d: %s", pid, strerror(-error));
}

struct wanted {
	unsigned long inode;
	struct ledger_slot *slot;
};

static int compare_inodes(const void *a, const void *b)
{
	unsigned long first = ((const struct wanted *)a)->inode;
	unsigned long second = ((const struct wanted *)b)->inode;

	return (first > second) - (first < second);
}

static unsigned long socket_inode(pid_t pid, int fd)
{
	char *path = formatted("/proc/%d/fd/%d", pid, fd);
	char target[sizeof(SOCKET_LINK "18446744073709551615]")] = "";
	bool is_socket = readlink(path, target, sizeof(target) - 1) > 0 &&
			 strncmp(target, SOCKET_LINK, strlen(SOCKET_LINK)) == 0;

	free(path);
	return is_socket ? strtoul(target + strlen(SOCKET_LINK), NULL, 10) : 0;
}

/* The kernel prints an address as 32-bit words in its own byte order, a colon, and the port. */
static struct address table_address(const char *text)
{
	struct address address = {0};
	size_t digits = strcspn(text, ":"), words = digits > HEX_WORD_DIGITS ? 4 : 1;

	if (digits != words * HEX_WORD_DIGITS || !text[digits])
		return address;
	address.host.s6_addr32[2] = htonl(0xffff);
	for (size_t i = 0; i < words; i++) {
		char word[HEX_WORD_DIGITS + 1] = "";

		memcpy(word, text + i * HEX_WORD_DIGITS, HEX_WORD_DIGITS);
		address.host.s6_addr32[4 - words + i] = (uint32_t)strtoul(word, NULL, 16);
	}
	address.port = (uint16_t)strtoul(text + digits + 1, NULL, 16);
	return address;
}

static void search_table(FILE *table, const struct wanted *wanted, size_t count)
{
	char local[48], peer[48], inode[24];

	if (!table)
		return;
	while (fscanf(table, "%*s %47s %47s %*s %*s %*s %*s %*s %*s %23s%*[^\n]", local, peer,
		      inode) == 3) {
		struct wanted key = {.inode = strtoul(inode, NULL, 10)};
		const struct wanted *found =
			bsearch(&key, wanted, count, sizeof(key), compare_inodes);

		/* The program may have moved the connection, and reused its first number. */
		if (found && table_address(peer).port == found->slot->peer.port)
			found->slot->local = table_address(local);
	}
	fclose(table);
}

void process_find_addresses(struct process *process)
{
	struct wanted *wanted = allocated(calloc(process->ledger.count + 1, sizeof(*wanted)));
	size_t count = 0;

	for (size_t i = 0; i < process->ledger.count; i++) {
		struct ledger_slot *slot = &process->ledger.slots[i];
		unsigned long inode = slot->local.port ? 0 : socket_inode(process->pid, slot->fd);

		if (inode)
			wanted[count++] = (struct wanted){inode, slot};
	}
	if (count) {
		qsort(wanted, count, sizeof(*wanted), compare_inodes);
		search_table(process_file(process->pid, "net/tcp"), wanted, count);
		search_table(process_file(process->pid, "net/tcp6"), wanted, count);
	}
	free(wanted);
}
