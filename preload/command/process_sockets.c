/* Matches the slots of status tables with the kernel's own list of TCP sockets. */
#include <netinet/tcp.h>

#include "command/process.h"

struct kernel_socket {
	ino_t inode;
	struct address local, peer;
	unsigned state;
	const struct process *listed_for; /* the last one that was found to have a slot for it */
};

typedef ARRAY_OF(struct kernel_socket) kernel_sockets;

/* The kernel prints an address as 32-bit words in its own byte order, a colon, and the port. */
static struct address parse_address(const char *text)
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

/* Unlike sock_diag, these files show another network namespace to one who may not enter it. */
static void read_sockets(kernel_sockets *sockets, FILE *file)
{
	char local[48], peer[48], state[4], inode[24];

	for (const char *line; (line = next_record(file, '\n'));)
		if (sscanf(line, "%*s %47s %47s %3s %*s %*s %*s %*s %*s %23s", local, peer, state,
			   inode) == 4) {
			struct kernel_socket socket = {strtoul(inode, NULL, 10),
						       parse_address(local), parse_address(peer),
						       strtoul(state, NULL, 16), NULL};

			APPEND(*sockets, socket);
		}
}

/* Sorted by inode, which is unique across network namespaces. */
static kernel_sockets sockets_of(const struct process_tree *tree)
{
	struct index done = {compare_uint64, sizeof(ino_t), NULL};
	kernel_sockets sockets = {0};

	entries_each(process, *tree) {
		ino_t netns =
			process->library || process->has_table ? process_netns(process->pid) : 0;
		size_t before = sockets.count;

		if (!netns || index_find(&done, &netns))
			continue;
		read_sockets(&sockets, process_file(process->pid, "net/tcp"));
		read_sockets(&sockets, process_file(process->pid, "net/tcp6"));
		/* The process may have just ended. */
		if (sockets.count > before)
			index_add(&done, &netns);
	}
	index_clear(&done);
	SORT(sockets, compare_uint64);
	return sockets;
}

bool process_has_port(const struct process *process, uint16_t port)
{
	entries_each(each, process->descriptors)
		if (each->tcp && (each->tcp->local.port == port || each->tcp->peer.port == port))
			return true;
	return false;
}

static bool is_connection(const struct kernel_socket *socket)
{
	return socket && socket->state != TCP_LISTEN && socket->state != TCP_SYN_SENT;
}

static bool lacks_slot(const struct process *process, const struct descriptor *descriptor)
{
	return is_connection(descriptor->tcp) && descriptor->tcp->listed_for != process;
}

/* A slot has no inode, and may have no local port. What is unknown equals anything. */
static int compare_ports(const void *first, const void *second)
{
	const struct kernel_socket *a = first, *b = second;

	return ORDER(a->peer.port, b->peer.port) ?:
	       (a->local.port && b->local.port ? ORDER(a->local.port, b->local.port) : 0) ?:
	       (a->inode && b->inode ? ORDER(a->inode, b->inode) : 0);
}

static bool match(const struct process *process, struct table_slot *slot,
		  struct kernel_socket *socket)
{
	if (!is_connection(socket) ||
	    compare_ports(socket,
			  &(struct kernel_socket){.local = slot->local, .peer = slot->peer}) != 0)
		return false;
	if (!slot->local.port)
		slot->local = socket->local;
	socket->listed_for = process;
	return true;
}

static bool match_by_number(const struct process *process, struct table_slot *slot)
{
	const struct descriptor *found = SEARCH(&slot->fd, process->descriptors, compare_int);

	return found && match(process, slot, found->tcp);
}

/* Returns whether every connection now has a slot. */
static bool match_all(struct process *process, kernel_sockets sockets)
{
	struct index rest = {compare_ports, sizeof(struct kernel_socket), NULL};
	ARRAY_OF(struct table_slot *) moved = {0};

	entries_each(slot, process->table.slots)
		if (!match_by_number(process, slot))
			APPEND(moved, slot);
	entries_each(each, process->descriptors)
		if (lacks_slot(process, each))
			index_add(&rest, each->tcp);
	/* The program may have moved a connection, and reused its first number. */
	entries_each(slot, moved) {
		struct kernel_socket key = {.local = (*slot)->local, .peer = (*slot)->peer};
		struct kernel_socket *found = index_find(&rest, &key);

		if (found && match(process, *slot, SEARCH(found, sockets, compare_uint64)))
			index_remove(&rest, found);
	}
	bool is_complete = !rest.root;
	index_clear(&rest);
	return is_complete;
}

static void add_unlisted(struct process *process)
{
	CLOSED int fd = table_open(process->pid, O_RDONLY);
	struct table_view now = table_read(fd);
	bool is_unseen = process_obstacle(process).text ||
			 process->table.header.forbidden_call[0] ||
			 (!process->has_table && process_has_seccomp(process->pid));
	struct table_slot added = {.record.reason = is_unseen ? REASON_UNSEEN : REASON_PASSED,
				   .state = SLOT_UNLISTED};

	/* A socket may have been connected since the status table was first read, */
	entries_each(slot, now.slots)
		match_by_number(process, slot);
	entries_each(each, process->descriptors) {
		/* or closed just before that. */
		if (!lacks_slot(process, each) ||
		    process_descriptor(process->pid, each->number).socket != each->socket)
			continue;
		each->tcp->listed_for = process;
		added.local = each->tcp->local;
		added.peer = each->tcp->peer;
		added.fd = each->number;
		APPEND(process->table.slots, added);
	}
}

void process_tree_match_sockets(struct process_tree *tree)
{
	kernel_sockets sockets = sockets_of(tree);

	entries_each(process, *tree) {
		size_t count = 0;

		if (!process->library && !process->has_table)
			continue;
		entries_each(each, process->descriptors)
			each->tcp = each->socket ? SEARCH(&each->socket, sockets, compare_uint64)
						 : NULL;
		if (!match_all(process, sockets))
			add_unlisted(process);
		/* A child that ignores a connection does not have it, to a user's mind. */
		entries_each(slot, process->table.slots)
			if (slot->state != SLOT_INHERITED || table_slot_is_used(slot))
				process->table.slots.items[count++] = *slot;
		process->table.slots.count = count;
	}
}
