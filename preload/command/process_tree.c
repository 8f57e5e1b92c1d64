#include "command/process_tree.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process_list.h"

/* What a listed process passes on to its children. */
struct lineage {
	bool is_in_tree;
	pid_t session;
	struct process *nearest, *master;
};

/* A new child has its parent's descriptors, until its fork handler or exec closes them. */
static void drop_borrowed(struct process *process, const struct process *owner)
{
	if (!(process->has_table && process->table.birth == owner->table.birth) &&
	    !(process->workers_inode && process->workers_inode == owner->workers_inode))
		return;
	free(process->table.slots);
	process->table = (struct table_view){0};
	process->of_workers = (struct table_totals){0};
	process->has_table = false;
	process->workers_inode = process->socket_count = 0;
}

static int add(struct process_tree *tree, const struct listed_process *listed,
	       const struct lineage *above, struct lineage *own)
{
	struct process *process = &tree->processes[tree->count];
	int error = process_read(process, listed->pid);

	if (above->master)
		drop_borrowed(process, above->master);
	bool is_worker = listed->is_only_forked ||
			 (listed->session == above->session && !process->table.listens);

	*own = (struct lineage){true, listed->session, above->nearest,
				is_worker ? above->master : NULL};
	if (error) {
		process_release(process);
		return error;
	}
	process->parent = own->nearest;
	process->master = own->master;
	process->first = own->master ? own->master->first : process;
	own->nearest = process;
	if (process->has_table)
		own->master = process;
	tree->count++;
	return 0;
}

/* NULL if the process has ended, or has another status table by now. */
static struct table_header *map_header(const struct process *process)
{
	int fd = process_open_memfd(process->pid, process->table_number, TABLE_NAME, O_RDWR);
	struct table_header *header =
		fd >= 0 && !table_view_check(fd)
			? mmap(NULL, sizeof(*header), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
			: MAP_FAILED;

	if (fd >= 0)
		close(fd);
	if (header != MAP_FAILED && header->birth == process->table.birth)
		return header;
	if (header != MAP_FAILED)
		munmap(header, sizeof(*header));
	return NULL;
}

/*
 * On entry, `sums` has what its workers have just given it. Their bytes go into its status table,
 * where they outlast the workers: see `given` in core/status/format.h.
 */
static void add_up(struct process *process)
{
	struct table_view *view = &process->table;
	struct table_totals *sums = &process->sums;
	bool has_news = process->master;

	for (size_t path = 0; path < PATH_COUNT; path++)
		has_news |= sums->bytes[path].sent || sums->bytes[path].received;
	struct table_header *header = has_news && process->has_table ? map_header(process) : NULL;
	if (header)
		traffic_add(header->taken, sums->bytes);
	traffic_add(sums->bytes, view->taken);
	totals_add(sums, &view->totals);
	totals_add(sums, &process->of_workers);
	if (process->master) {
		traffic_pass_on(sums->bytes, header ? header->given : view->given,
				process->master->sums.bytes);
		totals_add_connections(&process->master->sums, sums);
	}
	if (header)
		munmap(header, sizeof(*header));
}

int process_tree_read(struct process_tree *tree, pid_t pid)
{
	struct process_list all = process_list_read();
	struct listed_process root = {.pid = pid};
	pid_t highest = 0;

	for (size_t i = 0; i < all.count; i++)
		highest = MAX(highest, MAX(all.items[i].pid, all.items[i].parent));
	/* Only the pages that are used take memory. */
	FREED struct lineage *by_pid = allocated(calloc((size_t)highest + 1, sizeof(*by_pid)));
	*tree = (struct process_tree){
		.processes = allocated(calloc(all.count + 1, sizeof(struct process)))};
	/* /proc can be mounted so that it hides other users' processes, and then init too. */
	tree->unseen = !process_list_one(&root, pid ? pid : 1) && !pid;
	struct lineage top = {0};
	int error = pid ? add(tree, &root, &(struct lineage){0}, &top) : 0;
	if (pid <= highest)
		by_pid[pid] = top;
	for (struct listed_process *each = all.items; !error && each < all.items + all.count;
	     each++) {
		if (pid && !by_pid[each->parent].is_in_tree)
			continue;
		int flaw = add(tree, each, &by_pid[each->parent], &by_pid[each->pid]);

		if (flaw == -EPROTO)
			process_complain(each->pid, flaw);
		tree->unseen += flaw == -EPROTO || ((flaw == -EACCES || flaw == -EPERM) &&
						    process_list_one(each, each->pid));
	}
	free(all.items);
	for (size_t i = tree->count; i--;) {
		add_up(&tree->processes[i]);
		if (!tree->processes[i].master)
			totals_add(&tree->totals, &tree->processes[i].sums);
	}
	if (error)
		process_tree_release(tree);
	return error;
}

void process_tree_release(struct process_tree *tree)
{
	tree_each(process, tree)
		process_release(process);
	free(tree->processes);
	*tree = (struct process_tree){0};
	process_forget_sockets();
}
