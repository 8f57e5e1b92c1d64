/* What the kernel's tables say of a process's TCP sockets. */
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process.h"

struct kernel_socket {
	unsigned long inode;
	struct address local, peer;
	unsigned state;
};

/* The TCP sockets of one network namespace, sorted by inode. */
static struct namespace
{
	char *name;
	struct kernel_socket *sockets;
	size_t count;
}
*namespaces;
static size_t namespace_count;

static int compare_inodes(const void *a, const void *b)
{
	unsigned long first = ((const struct kernel_socket *)a)->inode;
	unsigned long second = ((const struct kernel_socket *)b)->inode;

	return (first > second) - (first < second);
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

static void read_table(struct namespace *space, FILE *table)
{
	char local[48], peer[48], state[4], inode[24];

	if (!table)
		return;
	while (fscanf(table, "%*s %47s %47s %3s %*s %*s %*s %*s %*s %23s%*[^\n]", local, peer,
		      state, inode) == 4) {
		space->sockets = with_room(space->sockets, space->count, sizeof(*space->sockets));
		space->sockets[space->count++] =
			(struct kernel_socket){strtoul(inode, NULL, 10), table_address(local),
					       table_address(peer), strtoul(state, NULL, 16)};
	}
	fclose(table);
}

static const struct namespace *namespace_of(const struct process *process)
{
	static const struct namespace none;
	char *name = process->socket_count ? process_link(process->pid, "ns/net") : NULL;

	if (!name)
		return &none;
	for (size_t i = 0; i < namespace_count; i++)
		if (strcmp(namespaces[i].name, name) == 0) {
			free(name);
			return &namespaces[i];
		}
	struct namespace space = {.name = name};
	read_table(&space, process_file(process->pid, "net/tcp"));
	read_table(&space, process_file(process->pid, "net/tcp6"));
	if (!space.count) {
		free(name);
		return &none;
	}
	qsort(space.sockets, space.count, sizeof(*space.sockets), compare_inodes);
	namespaces = with_room(namespaces, namespace_count, sizeof(space));
	namespaces[namespace_count] = space;
	return &namespaces[namespace_count++];
}

void process_forget_sockets(void)
{
	while (namespace_count) {
		free(namespaces[--namespace_count].name);
		free(namespaces[namespace_count].sockets);
	}
}

static const struct kernel_socket *find(const struct namespace *space, unsigned long inode)
{
	return space->count ? bsearch(&(struct kernel_socket){.inode = inode}, space->sockets,
				      space->count, sizeof(*space->sockets), compare_inodes)
			    : NULL;
}

bool process_has_port(const struct process *process, uint16_t port)
{
	const struct namespace *space = namespace_of(process);

	for (size_t i = 0; i < process->socket_count; i++) {
		const struct kernel_socket *socket = find(space, process->sockets[i].inode);

		if (socket && (socket->local.port == port || socket->peer.port == port))
			return true;
	}
	return false;
}

/* A connection of the process, as the kernel has it. */
struct held {
	const struct kernel_socket *socket;
	int fd;
	bool is_listed;
};

static int compare_numbers(const void *a, const void *b)
{
	return ((const struct held *)a)->fd - ((const struct held *)b)->fd;
}

static bool fits(const struct table_slot *slot, const struct held *held)
{
	return held && held->socket->peer.port == slot->peer.port &&
	       (!slot->local.port || held->socket->local.port == slot->local.port);
}

/* `held` is sorted by descriptor. Without `at_its_number`, any that is not yet listed will do. */
static bool match(struct table_slot *slot, struct held *held, size_t count, bool at_its_number)
{
	struct held *found = bsearch(&(struct held){.fd = slot->fd}, held, count, sizeof(*held),
				     compare_numbers);

	if (at_its_number != fits(slot, found))
		return false;
	for (size_t i = 0; !fits(slot, found) && i < count; i++)
		found = held[i].is_listed ? NULL : &held[i];
	if (!fits(slot, found))
		return false;
	if (!slot->local.port)
		slot->local = found->socket->local;
	return found->is_listed = true;
}

static enum reason why_unlisted(const struct process *process)
{
	const char *remedy;

	return process_obstacle(process, &remedy) || process->table.forbidden_call[0] ||
			       (!process->has_table &&
				process_file_has(process->pid, "status", "Seccomp:\t2"))
		       ? REASON_UNSEEN
		       : REASON_PASSED;
}

static void add_unlisted(struct process *process, const struct namespace *space,
			 const struct held *held, size_t count)
{
	/* By the socket, since several descriptors may name one. */
	FREED bool *is_listed = allocated(calloc(space->count, sizeof(bool)));
	enum reason reason = REASON_NONE;

	for (size_t i = 0; i < count; i++)
		is_listed[held[i].socket - space->sockets] |= held[i].is_listed;
	for (const struct held *each = held; each < held + count; each++) {
		/* It may have been closed just before the status table was read. */
		if (is_listed[each->socket - space->sockets] ||
		    process_socket_inode(process->pid, each->fd) != each->socket->inode)
			continue;
		is_listed[each->socket - space->sockets] = true;
		reason = reason ? reason : why_unlisted(process);
		table_view_add(&process->table, &(struct table_slot){.record.reason = reason,
								     .local = each->socket->local,
								     .peer = each->socket->peer,
								     .fd = each->fd,
								     .state = SLOT_UNLISTED});
	}
}

/* Returns whether every socket now has a slot. */
static bool match_all(struct table_view *table, struct held *held, size_t count)
{
	size_t listed = 0;

	for (size_t i = 0; i < table->count; i++)
		listed += match(&table->slots[i], held, count, true);
	/* The program may have moved a connection, and reused its first number. */
	for (size_t i = 0; listed < count && i < table->count; i++)
		listed += match(&table->slots[i], held, count, false);
	return listed >= count;
}

/* A socket may have been connected since the status table was read. */
static void match_again(const struct process *process, struct held *held, size_t count)
{
	struct table_view now = {0};
	int fd = process_open_table(process->pid, O_RDONLY);

	if (fd < 0)
		return;
	table_view_read(&now, fd);
	for (size_t i = 0; i < now.count; i++)
		match(&now.slots[i], held, count, true);
	free(now.slots);
	close(fd);
}

void process_match_sockets(struct process *process)
{
	const struct namespace *space = namespace_of(process);
	FREED struct held *held = allocated(calloc(process->socket_count + 1, sizeof(*held)));
	struct table_view *table = &process->table;
	size_t count = 0, kept = 0;

	for (size_t i = 0; i < process->socket_count; i++) {
		const struct kernel_socket *socket = find(space, process->sockets[i].inode);

		if (socket && socket->state != TCP_LISTEN && socket->state != TCP_SYN_SENT)
			held[count++] = (struct held){socket, process->sockets[i].fd, false};
	}
	if (!match_all(table, held, count)) {
		match_again(process, held, count);
		add_unlisted(process, space, held, count);
	}
	/* A child that ignores a connection does not have it, to a user's mind. */
	for (size_t i = 0; i < table->count; i++)
		if (table->slots[i].state != SLOT_INHERITED || table_slot_is_used(&table->slots[i]))
			memmove(&table->slots[kept++], &table->slots[i], sizeof(*table->slots));
	table->count = kept;
}
