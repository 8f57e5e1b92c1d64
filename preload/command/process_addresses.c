/* What the kernel's tables say of a process's TCP sockets. */
#include <string.h>

#include "command/command.h"
#include "command/process.h"

#define SOCKET_LINK "socket:["

struct wanted {
	unsigned long inode;
	struct table_slot *slot;
};

static int compare_inodes(const void *a, const void *b)
{
	unsigned long first = ((const struct wanted *)a)->inode;
	unsigned long second = ((const struct wanted *)b)->inode;

	return (first > second) - (first < second);
}

static unsigned long socket_inode(pid_t pid, int fd)
{
	FREED char *name = formatted("fd/%d", fd);
	FREED char *target = process_link(pid, name);

	return target && strstr(target, SOCKET_LINK) == target
		       ? strtoul(target + strlen(SOCKET_LINK), NULL, 10)
		       : 0;
}

/* The kernel prints an address as 32-bit words in its own byte order, a colon, and the port. */
static struct address table_address(const char *text)
{
	struct address address = {0};
	uint32_t *words = address.host.s6_addr32;

	/* NOLINTBEGIN(cert-err34-c): the kernel wrote it */
	if (sscanf(text, "%8x:%hx", &words[3], &address.port) == 2)
		words[2] = htonl(0xffff);
	else
		sscanf(text, "%8x%8x%8x%8x:%hx", words, words + 1, words + 2, words + 3,
		       &address.port);
	/* NOLINTEND(cert-err34-c) */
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
	struct wanted *wanted = allocated(calloc(process->table.count + 1, sizeof(*wanted)));
	size_t count = 0;

	for (size_t i = 0; i < process->table.count; i++) {
		struct table_slot *slot = &process->table.slots[i];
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
