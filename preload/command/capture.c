/* rspreload capture: gives each process a buffer (core/capture_format.h), and empties them. */
#include <inttypes.h>
#include <linux/magic.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "command/capture_pcap.h"
#include "command/command.h"
#include "command/order.h"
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
	struct listed_process process;
	struct process at_end;
	struct capture_buffer *buffer;
};

struct full_cell {
	struct capture_label label; /* a copy, which the process cannot change */
	struct capture_buffer *buffer;
	size_t index;
};

struct capture {
	struct robust_list_head sources; /* a circle */
	struct process_list tree;	 /* as of the last sweep */
	struct pcap pcap;
	uint64_t processes, dropped;
	int write_error;
};

#define sources_each(source, capture)                                                              \
	for (struct source * (source) = (struct source *)(capture)->sources.list.next;             \
	     (void *)(source) != &(capture)->sources;                                              \
	     (source) = (struct source *)(source)->link.next)

static volatile sig_atomic_t is_interrupted;

/* Reading the file must not fault, whatever the process does to it. */
static int check_table(int table)
{
	struct table_header header = {0};
	struct statfs system = {0};

	IGNORE_RESULT(pread(table, &header, sizeof(header), 0));
	if (!header.can_capture || fstatfs(table, &system) || system.f_type != TMPFS_MAGIC ||
	    !(fcntl(table, F_GET_SEALS) & F_SEAL_SHRINK))
		return -EPROTO;
	return capture_find_buffer(table) ? -EBUSY : 0;
}

/* No buffer is used twice, since a writer that was stopped may still have an earlier one. */
static int append_buffer(struct capture *capture, const struct listed_process *process, int table)
{
	off_t size = lseek(table, 0, SEEK_END);
	off_t offset = size > CAPTURE_FIRST_OFFSET ? size : CAPTURE_FIRST_OFFSET;
	char *place = mmap(NULL, SOURCE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			   -1, 0);

	if (place == MAP_FAILED)
		return -errno;
	struct source *source = (struct source *)place;
	*source = (struct source){{capture->sources.list.next},
				  *process,
				  .buffer = (struct capture_buffer *)(place + CAPTURE_HEAD_BYTES)};
	if (ftruncate(table, (off_t)((size_t)offset + CAPTURE_BUFFER_BYTES)) ||
	    mmap(source->buffer, CAPTURE_BUFFER_BYTES, PROT_READ | PROT_WRITE,
		 MAP_SHARED | MAP_FIXED, table, offset) == MAP_FAILED) {
		int error = -errno;

		munmap(place, SOURCE_BYTES);
		return error;
	}
	capture->sources.list.next = &source->link;
	source->buffer->reader = (uint32_t)getpid();
	capture->processes++;
	return 0;
}

/* 0, -ENODATA while the process has no status table, or another negative error number. */
static int attach(struct capture *capture, const struct listed_process *process, bool awaits)
{
	int table = process_open_table(process->pid, O_RDWR);

	if (table < 0)
		return table;
	order_lock_table(table);
	int error = check_table(table);
	if (!error)
		error = append_buffer(capture, process, table);
	if (!error)
		order_notify(process->pid, table, awaits);
	/* The mapping would keep the lock. */
	flock(table, LOCK_UN);
	close(table);
	return error;
}

static void explain(pid_t pid, int error)
{
	if (error == -EBUSY)
		complain("process %d is being captured already", pid);
	else if (error == -EPROTO)
		complain("process %d runs another version of the preload; restart it", pid);
	else
		process_complain(pid, error);
}

static int compare_times(const void *first, const void *second)
{
	const struct capture_label *a = first, *b = second;

	if (a->time != b->time)
		return ORDER(a->time, b->time);
	/* A thread's offsets only grow. */
	return ORDER(a->offsets[0] + a->offsets[1], b->offsets[0] + b->offsets[1]);
}

/* Writes the full cells in the order of their times, and returns how many there were. */
static size_t drain(struct capture *capture)
{
	FREED struct full_cell *cells = NULL;
	uint64_t began = clock_of_day();
	size_t count = 0;

	sources_each(source, capture) {
		struct capture_buffer *buffer = source->buffer;

		for (size_t word = 0; word < CAPTURE_WORDS; word++)
			for (uint64_t bits = buffer->full[word]; bits; bits &= bits - 1) {
				size_t index =
					word * CAPTURE_WORD_CELLS + (size_t)__builtin_ctzll(bits);
				struct full_cell cell = {capture_cell(buffer, index)->label, buffer,
							 index};

				/* A new one waits: the one before it may lie where we have looked.
				 */
				if (cell.label.time < began || cell.label.time > clock_of_day())
					APPEND(cells, count, cell);
			}
		capture->dropped += buffer->dropped ? atomic_exchange(&buffer->dropped, 0) : 0;
	}
	SORT(cells, count, compare_times);
	for (size_t i = 0; i < count; i++) {
		struct capture_buffer *buffer = cells[i].buffer;
		size_t index = cells[i].index;

		pcap_add(&capture->pcap, &cells[i].label, capture_cell(buffer, index)->bytes);
		buffer->full[index / CAPTURE_WORD_CELLS] &= ~CAPTURE_BIT(index);
		buffer->taken[index / CAPTURE_WORD_CELLS] &= ~CAPTURE_BIT(index);
	}
	if (fflush(capture->pcap.file) || ferror(capture->pcap.file))
		capture->write_error = capture->write_error ? capture->write_error : errno;
	return count;
}

static void release(struct source *source)
{
	source->buffer->reader = 0;
	madvise(source->buffer, CAPTURE_BUFFER_BYTES, MADV_REMOVE);
	process_release(&source->at_end);
	munmap(source, SOURCE_BYTES);
}

static struct listed_process *find_process(struct process_list list, pid_t pid)
{
	for (size_t i = 0; i < list.count; i++)
		if (list.items[i].pid == pid)
			return &list.items[i];
	return NULL;
}

/* After exec it has another status table, and as a rule another stack. */
static bool is_same_program(const struct listed_process *a, const struct listed_process *b)
{
	return b && a->pid == b->pid && a->start == b->start && a->stack == b->stack &&
	       a->is_only_forked == b->is_only_forked;
}

static bool has_source(struct capture *capture, const struct listed_process *process)
{
	sources_each(source, capture)
		if (is_same_program(&source->process, process))
			return true;
	return false;
}

/* Brings the tree up to date, and attaches what is new. A process stays in it as an orphan. */
static void sweep(struct capture *capture, bool is_first)
{
	struct process_list all = process_list_read(), tree = {all.items, 0};

	for (size_t i = 0; i < all.count; i++) {
		struct listed_process each = all.items[i];
		const struct listed_process *known = find_process(capture->tree, each.pid);

		if (!(known && known->start == each.start) && !find_process(tree, each.parent))
			continue;
		tree.items[tree.count++] = each;
		int error = has_source(capture, &each) ? 0 : attach(capture, &each, is_first);
		if (error && error != -ENODATA && error != -ENOENT && !known)
			explain(each.pid, error);
	}
	free(capture->tree.items);
	capture->tree = tree;
}

/* Of processes that had gone at the last sweep, whose children have buffers of their own by now. */
static void release_ended(struct capture *capture)
{
	for (struct robust_list *before = &capture->sources.list;
	     before->next != &capture->sources.list;) {
		struct source *source = (struct source *)before->next;

		if (is_same_program(&source->process,
				    find_process(capture->tree, source->process.pid))) {
			before = before->next;
		} else {
			before->next = source->link.next;
			release(source);
		}
	}
}

static void run(struct capture *capture, uint64_t deadline)
{
	uint64_t began = clock_now(), next_sweep = clock_after(SWEEP_INTERVAL);
	char size[SIZE_TEXT_BYTES], dropped[SIZE_TEXT_BYTES];

	while (capture->tree.count && !is_interrupted && !capture->write_error &&
	       clock_until(deadline)) {
		if (drain(capture) < CAPTURE_WORD_CELLS)
			clock_sleep(IDLE_PAUSE);
		if (clock_until(next_sweep))
			continue;
		uint64_t before = clock_now();
		release_ended(capture);
		sweep(capture, false);
		next_sweep = clock_after(SWEEP_INTERVAL + SWEEP_SHARE * (clock_now() - before));
		show_progress("%" PRIu64 " s: %" PRIu64 " connections, %s bytes, %s dropped",
			      (before - began) / SECOND, capture->pcap.connections,
			      format_size(capture->pcap.bytes, size),
			      format_size(capture->dropped, dropped));
	}
	erase_progress();
}

/* What the status tables count before the buffers close has been either recorded or dropped. */
static void finish(struct capture *capture)
{
	sources_each(source, capture)
		process_read(&source->at_end, source->process.pid);
	sources_each(source, capture)
		if (source->at_end.has_table)
			process_match_sockets(&source->at_end);
	process_forget_sockets();
	drain(capture);
	clock_sleep(LAST_CALLS);
	sources_each(source, capture)
		source->buffer->reader = 0;
	clock_sleep(IDLE_PAUSE);
	drain(capture);
	sources_each(source, capture)
		for (size_t i = 0; i < source->at_end.table.count; i++)
			pcap_catch_up(&capture->pcap, &source->at_end.table.slots[i]);
	if (fclose(capture->pcap.file) && !capture->write_error)
		capture->write_error = errno;
}

/* A file is made anew, since others may have an old one open. A pipe or a device is used as it is.
 */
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

static void report(const struct capture *capture, FILE *to, bool as_json)
{
	const struct pcap *pcap = &capture->pcap;

	fprintf(to,
		as_json ? "{\"processes\": %" PRIu64 ", \"connections\": %" PRIu64
			  ", \"packets\": %" PRIu64 ", \"bytes\": %" PRIu64
			  ", \"dropped_bytes\": %" PRIu64 ", \"gaps\": %" PRIu64 "}\n"
			: "processes %" PRIu64 ", connections %" PRIu64 ", packets %" PRIu64
			  ", bytes %" PRIu64 ", dropped bytes %" PRIu64 ", gaps %" PRIu64 "\n",
		capture->processes, pcap->connections, pcap->packets, pcap->bytes, capture->dropped,
		pcap->gaps);
}

static void note_interrupt(int number)
{
	(void)number;
	is_interrupted = true;
}

/* A second signal ends a command that is stuck in a write. */
static void handle_signals(void)
{
	const struct sigaction once = {.sa_handler = note_interrupt,
				       .sa_flags = SA_RESTART | SA_RESETHAND};

	sigaction(SIGINT, &once, NULL);
	sigaction(SIGTERM, &once, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
}

static bool begin(struct capture *capture, pid_t pid, const char *path)
{
	static char file_buffer[FILE_BUFFER_BYTES];
	struct listed_process root;
	int error = process_list_one(&root, pid) ? attach(capture, &root, true) : -ENOENT;

	if (error == -ENODATA)
		error = process_has_preload(pid) ? 0 : -ENOPKG;
	if (error) {
		explain(pid, error);
		return false;
	}
	FILE *file = open_output(path);
	if (!file) {
		complain("cannot write %s: %s", path, strerror(errno));
		return false;
	}
	setvbuf(file, file_buffer, _IOFBF, sizeof(file_buffer));
	APPEND(capture->tree.items, capture->tree.count, root);
	sweep(capture, true);
	pcap_begin(&capture->pcap, file);
	handle_signals();
	return true;
}

static int capture_main(int argc, char **argv)
{
	static const struct option options[] = {{"seconds", required_argument, NULL, 's'},
						{"write", required_argument, NULL, 'w'},
						{"json", no_argument, NULL, 'j'},
						{0}};
	/* The kernel reads the list when we end, however that happens. */
	static struct capture capture = {
		.sources = {.list = {&capture.sources.list}, .futex_offset = CAPTURE_HEAD_BYTES}};
	uint64_t duration = FOREVER;
	const char *path = NULL;
	bool as_json = false;

	for (int option; (option = next_option(argc, argv, options, false)) != -1;) {
		if (option == 's')
			duration = seconds_operand(optarg);
		else if (option == 'w')
			path = optarg;
		else
			as_json = true;
	}
	expect_operands(argc, argv, 1, 1);
	pid_t pid = pid_operand(argv[optind]);
	if (!path)
		usage_error("--write is missing");
	bool is_to_stdout = strcmp(path, "-") == 0;
	if (is_to_stdout && isatty(STDOUT_FILENO))
		usage_error("a capture is not text; pipe it to `tcpdump -r -`, or name a file");
	sys_call(SYS_set_robust_list, &capture.sources, sizeof(capture.sources));
	if (!begin(&capture, pid, path))
		return EXIT_FAILURE;
	run(&capture, clock_after(duration));
	finish(&capture);
	free(capture.tree.items);
	capture.tree = (struct process_list){0};
	release_ended(&capture);
	pcap_release(&capture.pcap);
	/* A reader that has seen enough closes its pipe. */
	if (capture.write_error && capture.write_error != EPIPE) {
		complain("cannot write %s: %s", path, strerror(capture.write_error));
		return EXIT_FAILURE;
	}
	report(&capture, is_to_stdout ? stderr : stdout, as_json);
	return EXIT_SUCCESS;
}

const struct command capture_command = {
	"capture", "[--seconds N] [--json] --write FILE PID",
	"Write what a running process sends and receives as a pcap file",
	"It covers the process's descendants, and connections stay on their lanes. Only the\n"
	"process's own user and root may do it. It ends with the processes, or at Ctrl-C.\n"
	"  --write FILE  where to; with -, standard output, and the report goes to standard error\n"
	"  --seconds N   end after so long\n"
	"  --json        report as JSON\n",
	capture_main};
