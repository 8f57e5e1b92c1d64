/* Groups processes into services, and adds up what each service has carried. */
#include <sys/mman.h>

#include "command/process.h"

/* What a process passes on to its children, even if we cannot read it. */
struct lineage {
	pid_t pid, session;
	struct process *nearest, *master;
};

/* A new child has its parent's descriptors, until its fork handler or exec closes them. */
static void drop_borrowed(struct process *process, const struct process *owner)
{
	if (!(process->has_table && process->table.header.birth == owner->table.header.birth) &&
	    !(process->workers_inode && process->workers_inode == owner->workers_inode))
		return;
	process->table = (struct table_view){0};
	process->of_workers = (struct table_totals){0};
	process->has_table = false;
	process->workers_inode = process->descriptors.count = 0;
}

static int add(struct process_tree *tree, struct index *lineages,
	       const struct listed_process *listed)
{
	const struct lineage *above = index_find(lineages, &listed->parent) ?: &(struct lineage){0};
	struct process *process = &tree->items[tree->count];
	int error = process_read(process, listed->pid);

	if (above->master)
		drop_borrowed(process, above->master);
	bool is_worker = listed->is_only_forked ||
			 (listed->session == above->session && !process->table.header.listens);

	process->parent = above->nearest;
	process->master = is_worker ? above->master : NULL;
	process->first = process->master ? process->master->first : process;
	index_add(lineages,
		  &(struct lineage){listed->pid, listed->session,
				    .nearest = error ? process->parent : process,
				    .master = process->has_table ? process : process->master});
	tree->count += !error;
	return error;
}

/* NULL if the process has ended, or has another status table by now. */
static struct table_header *map_header(const struct process *process)
{
	CLOSED int fd = table_open_among(process->pid, process->descriptors, O_RDWR);
	void *header = table_header(fd).birth == process->table.header.birth
			       ? mmap(NULL, sizeof(struct table_header), PROT_READ | PROT_WRITE,
				      MAP_SHARED, fd, 0)
			       : MAP_FAILED;

	return header == MAP_FAILED ? NULL : header;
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
	struct table_header *live = has_news && process->has_table ? map_header(process) : NULL;
	if (live)
		traffic_add(live->taken, sums->bytes);
	traffic_add(sums->bytes, view->header.taken);
	totals_add(sums, &view->totals);
	totals_add(sums, &process->of_workers);
	if (process->master) {
		traffic_pass_on(sums->bytes, (live ?: &view->header)->given,
				process->master->sums.bytes);
		totals_add_connections(&process->master->sums, sums);
	}
	if (live)
		munmap(live, sizeof(*live));
}

int process_tree_read(struct process_tree *tree, pid_t pid)
{
	process_list all = list_processes();
	struct index lineages = {compare_int, sizeof(struct lineage), NULL};
	struct listed_process root = process_stat(pid);

	*tree = (struct process_tree){zeroed(all.count + 1, sizeof(struct process)),
				      .unseen = !pid && processes_are_hidden()};
	int error = pid ? add(tree, &lineages, &root) : 0;
	entries_each(each, all) {
		if (error || (pid && !index_find(&lineages, &each->parent)))
			continue;
		int flaw = add(tree, &lineages, each);

		if (flaw == -EPROTO)
			complain("%s", process_error(each->pid, flaw));
		/* One that is just ending refuses all but root. */
		tree->unseen += flaw == -EPROTO || ((flaw == -EACCES || flaw == -EPERM) &&
						    process_stat(each->pid).is_running);
	}
	index_clear(&lineages);
	for (size_t i = tree->count; i--;) {
		add_up(&tree->items[i]);
		if (!tree->items[i].master)
			totals_add(&tree->totals, &tree->items[i].sums);
	}
	return error;
}
