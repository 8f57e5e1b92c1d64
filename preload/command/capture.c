/* rspreload capture: gives each process a buffer (core/capture_format.h), and empties them. */
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include "command/capture_pcap.h"
#include "command/process.h"

#define IDLE_PAUSE MILLISECOND
#define SWEEP_INTERVAL (100 * MILLISECOND)
/* Where there are many processes, sweeps take about one part in so many of our time. */
#define SWEEP_SHARE 10
/* For a call that has moved its bytes, and is about to record them. */
#define LAST_CALLS (20 * MILLISECOND)
#define SOURCE_BYTES (CAPTURE_HEAD_BYTES + CAPTURE_BUFFER_BYTES)
#define FILE_BUFFER_BYTES (256 * 1024)

/* It lies CAPTURE_HEAD_BYTES before its buffer: a robust list needs one distance for all. */
struct source {
	struct robust_list link;
	struct capture_buffer *buffer;
	pid_t pid;
	bool is_current; /* its program still ran at the last sweep */
};

struct member {
	struct listed_process listed;
	struct source *source; /* or NULL */
};

struct full_cell {
	struct capture_label label; /* a copy, which the process cannot change */
	struct capture_buffer *buffer;
	size_t index;
};

/* A circle. When we end, however that happens, the kernel clears `reader` in each buffer on it. */
static struct robust_list_head sources = {.list = {&sources.list},
					  .futex_offset = CAPTURE_HEAD_BYTES};
/* The process and its descendants, as of the last sweep. */
static struct index members = {compare_int, sizeof(struct member), NULL};
static uint64_t source_count, dropped;
static int write_error;

#define sources_each(source)                                                                       \
	for (struct source * (source) = (struct source *)sources.list.next;                        \
	     (void *)(source) != &sources; (source) = (struct source *)(source)->link.next)

/* No buffer is used twice, since a writer that was stopped may still have an earlier one. */
static int append_buffer(struct member *member, int table)
{
	off_t size = lseek(table, 0, SEEK_END), offset = MAX(size, CAPTURE_FIRST_OFFSET);
	struct statfs system = {0};
	off_t last = capture_find_buffer(table);
	uint32_t reader;

	/* Reading a file of huge pages could fault. */
	if (!table_header(table).can_capture || fstatfs(table, &system) ||
	    system.f_type != TMPFS_MAGIC)
		return -EPROTO;
	/* If it is ours, this is a new child that has not yet closed its parent's status table. */
	if (last && pread(table, &reader, sizeof(reader), last) > 0)
		return reader == (uint32_t)getpid() ? -ENODATA : -EBUSY;
	char *place = mmap(NULL, SOURCE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			   -1, 0);
	if (place == MAP_FAILED)
		return -errno;
	struct capture_buffer *buffer = (struct capture_buffer *)(place + CAPTURE_HEAD_BYTES);
	if (ftruncate(table, (off_t)((size_t)offset + CAPTURE_BUFFER_BYTES)) ||
	    mmap(buffer, CAPTURE_BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
		 table, offset) == MAP_FAILED) {
		int error = -errno;

		munmap(place, SOURCE_BYTES);
		return error;
	}
	member->source = (struct source *)place;
	*member->source = (struct source){{sources.list.next}, buffer, member->listed.pid, true};
	sources.list.next = &member->source->link;
	buffer->reader = (uint32_t)getpid();
	source_count++;
	return 0;
}

/* 0, -ENODATA while the process has no status table, or another negative error number. */
static int attach(struct member *member, bool awaits)
{
	pid_t pid = member->listed.pid;
	CLOSED int table = table_open(pid, O_RDWR);

	if (table < 0)
		return table;
	table_lock(table);
	int error = append_buffer(member, table);
	uint32_t notice = error ? 0 : table_notify(pid, table, 1);
	/* The mapping would keep the lock. */
	flock(table, LOCK_UN);
	if (awaits)
		table_await(pid, table, notice, clock_after(ANSWER_LIMIT));
	return error;
}

static const char *attach_error(pid_t pid, int error)
{
	return error == -EPROTO
		       ? formatted("process %d runs another version of the preload; restart it",
				   pid)
		       : process_error(pid, error);
}

static int compare_times(const void *first, const void *second)
{
	const struct capture_label *a = first, *b = second;

	/* A thread's offsets only grow. */
	return ORDER(a->time, b->time)
		       ?: ORDER(a->offsets[0] + a->offsets[1], b->offsets[0] + b->offsets[1]);
}

/* Writes the full cells in the order of their times, and returns how many there were. */
static size_t drain(void)
{
	RELEASED size_t mark = memory_mark();
	ARRAY_OF(struct full_cell) cells = {0};
	uint64_t began = clock_of_day();

	sources_each(source) {
		struct capture_buffer *buffer = source->buffer;

		for (size_t word = 0; word < CAPTURE_WORDS; word++)
			for (uint64_t bits = buffer->full[word]; bits; bits &= bits - 1) {
				size_t index =
					word * CAPTURE_WORD_CELLS + (size_t)__builtin_ctzll(bits);
				struct full_cell cell = {capture_cell(buffer, index)->label, buffer,
							 index};

				/* A new one waits, since we may have missed the one before it. */
				if (cell.label.time < began || cell.label.time > clock_of_day())
					APPEND(cells, cell);
			}
		dropped += buffer->dropped ? atomic_exchange(&buffer->dropped, 0) : 0;
	}
	SORT(cells, compare_times);
	entries_each(cell, cells) {
		size_t word = cell->index / CAPTURE_WORD_CELLS;

		pcap_add(&cell->label, capture_cell(cell->buffer, cell->index)->bytes);
		cell->buffer->full[word] &= ~CAPTURE_BIT(cell->index);
		cell->buffer->taken[word] &= ~CAPTURE_BIT(cell->index);
	}
	if ((fflush(pcap.file) || ferror(pcap.file)) && !write_error)
		write_error = errno;
	return cells.count;
}

/* Of programs that had gone at the last sweep, whose children have buffers of their own by now. */
static void release_ended(void)
{
	for (struct robust_list *before = &sources.list; before->next != &sources.list;) {
		struct source *source = (struct source *)before->next;

		if (source->is_current) {
			source->is_current = false;
			before = before->next;
			continue;
		}
		source->buffer->reader = 0;
		before->next = source->link.next;
		madvise(source->buffer, CAPTURE_BUFFER_BYTES, MADV_REMOVE);
		munmap(source, SOURCE_BYTES);
	}
}

/* Brings the members up to date, and attaches what is new. A process stays one as an orphan. */
static void sweep(bool is_first)
{
	RELEASED size_t mark = memory_mark();
	process_list all = list_processes();
	struct index before = members;

	release_ended();
	members.root = NULL;
	entries_each(each, all) {
		const struct member *old = index_find(&before, each);
		bool is_known = old && old->listed.start == each->start;

		if (!is_known && !index_find(&members, &each->parent))
			continue;
		struct member *member = index_add(&members, &(struct member){*each, NULL});
		/* After exec it has another status table, and as a rule another stack. */
		if (is_known && old->source && old->listed.stack == each->stack &&
		    old->listed.is_only_forked == each->is_only_forked) {
			member->source = old->source;
			member->source->is_current = true;
			continue;
		}
		int error = attach(member, is_first);
		if (error && error != -ENODATA && error != -ENOENT && !is_known)
			complain("%s", attach_error(each->pid, error));
	}
	index_clear(&before);
}

static void run(uint64_t deadline)
{
	uint64_t began = clock_now(), next_sweep = clock_after(SWEEP_INTERVAL);

	while (members.root && !interruption && !write_error && clock_until(deadline)) {
		if (drain() < CAPTURE_WORD_CELLS)
			clock_sleep(IDLE_PAUSE);
		if (clock_until(next_sweep))
			continue;
		RELEASED size_t mark = memory_mark();
		uint64_t before = clock_now();
		sweep(false);
		next_sweep = clock_after(SWEEP_INTERVAL + SWEEP_SHARE * (clock_now() - before));
		show_progress("%" PRIu64 " s: %" PRIu64 " connections, %s bytes, %s dropped",
			      (before - began) / SECOND, pcap.connections, size_text(pcap.bytes),
			      size_text(dropped));
	}
	erase_progress();
}

/* What the status tables count before the buffers close has been either recorded or dropped. */
static void finish(void)
{
	struct process_tree at_end = {0};
	struct process process;

	sources_each(source)
		if (!process_read(&process, source->pid) && process.has_table)
			APPEND(at_end, process);
	process_tree_match_sockets(&at_end);
	drain();
	clock_sleep(LAST_CALLS);
	sources_each(source)
		source->buffer->reader = 0;
	clock_sleep(IDLE_PAUSE);
	drain();
	entries_each(each, at_end)
		entries_each(slot, each->table.slots)
			pcap_catch_up(slot);
	if (fclose(pcap.file) && !write_error)
		write_error = errno;
	sources_each(source)
		madvise(source->buffer, CAPTURE_BUFFER_BYTES, MADV_REMOVE);
}

/* A file is made anew, since others may have an old one open. A pipe or device is used as it is. */
static FILE *open_output(const char *path)
{
	struct stat file;

	if (strcmp(path, "-") == 0)
		return fdopen(dup(STDOUT_FILENO), "w");
	if (!lstat(path, &file) && S_ISREG(file.st_mode) && unlink(path))
		return NULL;
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
	if (fd < 0 && errno == EEXIST && (fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY)) >= 0 &&
	    (fstat(fd, &file) || S_ISREG(file.st_mode) || S_ISBLK(file.st_mode) ||
	     (file.st_uid != geteuid() && file.st_uid))) {
		close(fd);
		errno = EEXIST;
		return NULL;
	}
	return fd < 0 ? NULL : fdopen(fd, "w");
}

static void report(FILE *to)
{
	fprintf(to,
		option("json") ? "{\"processes\": %" PRIu64 ", \"connections\": %" PRIu64
				 ", \"packets\": %" PRIu64 ", \"bytes\": %" PRIu64
				 ", \"dropped_bytes\": %" PRIu64 ", \"gaps\": %" PRIu64 "}\n"
			       : "processes %" PRIu64 ", connections %" PRIu64 ", packets %" PRIu64
				 ", bytes %" PRIu64 ", dropped bytes %" PRIu64 ", gaps %" PRIu64
				 "\n",
		source_count, pcap.connections, pcap.packets, pcap.bytes, dropped, pcap.gaps);
}

static void begin(pid_t pid, const char *path)
{
	static char file_buffer[FILE_BUFFER_BYTES];
	struct member *root = index_add(&members, &(struct member){process_stat(pid), NULL});

	sys_call(SYS_set_robust_list, &sources, sizeof(sources));
	int error = root->listed.is_running ? attach(root, true) : -ENOENT;
	if (error == -ENODATA)
		error = process_has_preload(pid) ? 0 : -ENOPKG;
	if (error)
		fail("%s", attach_error(pid, error));
	FILE *file = open_output(path);
	if (!file)
		fail("cannot write %s: %s", path, strerror(errno));
	setvbuf(file, file_buffer, _IOFBF, sizeof(file_buffer));
	sweep(true);
	pcap_begin(file);
	/* A second signal ends a command that is stuck in a write. */
	catch_signal(SIGINT, SA_RESTART | SA_RESETHAND);
	catch_signal(SIGTERM, SA_RESTART | SA_RESETHAND);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
}

static int capture(void)
{
	uint64_t duration = duration_option(FOREVER);
	pid_t pid = pid_operand(operands(1, 1)[0]);
	const char *path = option("write");

	if (!path)
		usage_error("--write is missing");
	bool is_to_stdout = strcmp(path, "-") == 0;
	if (is_to_stdout && isatty(STDOUT_FILENO))
		usage_error("a capture is not text; pipe it to `tcpdump -r -`, or name a file");
	begin(pid, path);
	run(clock_after(duration));
	finish();
	/* A reader that has seen enough closes its pipe. */
	if (write_error && write_error != EPIPE)
		fail("cannot write %s: %s", path, strerror(write_error));
	report(is_to_stdout ? stderr : stdout);
	return EXIT_SUCCESS;
}

const struct command capture_command = {
	"capture",
	"[--seconds N] [--json] --write FILE PID",
	"Write what a running process sends and receives as a pcap file",
	"It covers the process's descendants, and connections stay on their lanes. Only the\n"
	"process's own user and root may do it. It ends with the processes, or at Ctrl-C.\n"
	"  --write FILE  where to; with -, standard output, and the report goes to standard error\n"
	"  --seconds N   end after so long\n"
	"  --json        report as JSON\n",
	capture,
	.options = {"seconds=", "write=", "json"}};
