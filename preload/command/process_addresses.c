/* What the kernel's tables say of a process's TCP sockets. */
#include <string.h>

#include "command/command.h"
#include "command/process.h"

#define SOCKET_LINK "socket:["
#define HEX_WORD_DIGITS 8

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
