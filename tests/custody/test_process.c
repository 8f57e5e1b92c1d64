/* A lane under what a program does to its whole process: priorities, locked memory and core files.
 */
#include <dirent.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "custody.h"

/* Of the thread's own CPU time. The kernel lets others have a real-time thread's core after 950. */
#define MOST_SPINNING_MS 500
#define MARK_BYTES (4 * KIB)
/* A ring may have cut the mark in two. */
#define TELLING_BYTES KIB
#define PIECE_BYTES 8
#define LARGEST_SEARCHED (256 * MIB)

/* Polling, while no other thread of the process gets to run. */

static void starve_other_threads(void)
{
	DIR *threads = opendir("/proc/self/task");
	cpu_set_t core;

	CPU_ZERO(&core);
	CPU_SET(sched_getcpu(), &core);
	for (const struct dirent *entry; threads && (entry = readdir(threads));) {
		pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);

		if (id)
			sched_setaffinity(id, sizeof(core), &core);
		if (id && id != gettid())
			sched_setscheduler(id, SCHED_IDLE, &(struct sched_param){0});
	}
	if (threads)
		closedir(threads);
	/* Without the right to this, the others still get next to nothing. */
	if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 10}))
		expect(errno, EPERM);
}

static int64_t own_cpu_ms(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static bool looks_over(int how, int set)
{
	struct epoll_event event;

	if (how == 0)
		return recv(end.fd, &(char){0}, 1, MSG_DONTWAIT | MSG_PEEK) >= 0 || errno != EAGAIN;
	if (how == 1)
		return events_now(end.fd) & POLLRDHUP;
	return epoll_wait(set, &event, 1, 0) == 1;
}

START_TEST(a_real_time_loop_sees_its_peer_go)
{
	enum ending ending = _i / 3 ? BY_EXIT : BY_SIGKILL;
	int set = epoll_create1(EPOLL_CLOEXEC);
	siginfo_t gone = {0};

	open_connection();
	if (_i % 3 == 2)
		expect(epoll_ctl(set, EPOLL_CTL_ADD, end.fd,
				 &(struct epoll_event){.events = EPOLLIN}),
		       0);
	peer_reach_lane(&peer, &end);
	size_t size = end.in.offset;
	starve_other_threads();
	peer_begin(&peer, end_by, ending);
	for (int64_t since = own_cpu_ms(); !looks_over(_i % 3, set);) {
		if (!gone.si_pid) {
			expect(waitid(P_PID, peer.pid, &gone, WEXITED | WNOHANG | WNOWAIT), 0);
			since = own_cpu_ms();
		}
		expect_true(own_cpu_ms() - since < MOST_SPINNING_MS);
	}
	expect(sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0}), 0);
	expect_whole_stream(drain(&end), size, ending);
}
END_TEST

/* A lane's memory is found by the bytes that have just crossed it. */

static struct seeded mark = {.seed = 77};

/* In small pieces, so that comparing leaves no copy to be found. */
static bool is_mark(struct seeded from, const char *bytes)
{
	for (size_t done = 0; done < TELLING_BYTES; done += PIECE_BYTES, from.offset += PIECE_BYTES)
		if (seeded_match(from, bytes + done, PIECE_BYTES) != PIECE_BYTES)
			return false;
	return true;
}

static bool holds_mark(const char *bytes, size_t size)
{
	for (size_t half = 0; half < MARK_BYTES; half += MARK_BYTES / 2) {
		struct seeded from = {mark.seed, half};
		char first[PIECE_BYTES];

		seeded_fill(from, first, sizeof(first));
		for (const char *at = bytes;
		     (at = memmem(at, bytes + size - at, first, sizeof(first))); at++)
			if ((size_t)(bytes + size - at) >= TELLING_BYTES && is_mark(from, at))
				return true;
	}
	return false;
}

/* Through a copy, since a mapping may go while it is searched. */
static bool mapping_holds_mark(unsigned long start, size_t size)
{
	int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
	char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	expect_true(memory >= 0 && copy != MAP_FAILED);
	ssize_t got = pread(memory, copy, size, (off_t)start);
	bool holds = got > 0 && holds_mark(copy, got);
	munmap(copy, size);
	close(memory);
	return holds;
}

/* Counts the mappings that hold the mark, and how many of them have this among their VmFlags. */
static int count_marked(const char *flag, int *flagged)
{
	FILE *mappings = fopen("/proc/self/smaps", "re");
	unsigned long start = 0, limit = 0;
	char line[512], *rest;
	bool is_resident = false;
	int count = 0;

	expect_true(mappings);
	*flagged = 0;
	while (fgets(line, sizeof(line), mappings)) {
		unsigned long number = strtoul(line, &rest, 16);

		if (*rest == '-') {
			start = number;
			limit = strtoul(rest + 1, NULL, 16);
		} else if (!strncmp(line, "Rss:", 4)) {
			is_resident = strtoul(line + 4, NULL, 10);
		} else if (!strncmp(line, "VmFlags:", 8) && is_resident && strstr(line, " wr ") &&
			   limit - start <= LARGEST_SEARCHED &&
			   mapping_holds_mark(start, limit - start)) {
			count++;
			*flagged += !!strstr(line, flag);
		}
	}
	fclose(mappings);
	return count;
}

static bool has_sent_mark_by_lane(void)
{
	static char bytes[MARK_BYTES];

	pair_reach_lane(&pair);
	uint64_t before = leg_bytes(SERVER);
	seeded_fill(mark, bytes, sizeof(bytes));
	expect(write(CLIENT, bytes, sizeof(bytes)), sizeof(bytes));
	expect(recv(SERVER, bytes, sizeof(bytes), MSG_WAITALL), sizeof(bytes));
	expect_true(holds_mark(bytes, sizeof(bytes)));
	explicit_bzero(bytes, sizeof(bytes));
	return leg_bytes(SERVER) == before;
}

/* Returns how many mappings hold a lane's bytes, which is at least one where lanes are expected. */
static int count_rings(const char *flag, int *flagged)
{
	int count = 0;

	/* An idle lane may give its memory back before the search comes to it. */
	for (int tries = 0; tries < 5 && !count; tries++)
		if (has_sent_mark_by_lane() == lanes_expected())
			count = count_marked(flag, flagged);
	expect(count > 0, lanes_expected());
	return count;
}

START_TEST(a_core_file_leaves_the_lanes_out)
{
	int left_out = 0;

	pair_open(&pair);
	int rings = count_rings(" dd ", &left_out);
	expect(left_out, rings);
}
END_TEST

/* Before the lane, or while it is in use. A device pins what it must in any case. */
START_TEST(locking_all_memory_leaves_the_lanes_out)
{
	int locked = 0;

	if (!_i)
		expect(mlockall(MCL_CURRENT | MCL_FUTURE), 0);
	pair_open(&pair);
	if (_i)
		expect(mlockall(MCL_CURRENT), 0);
	count_rings(" lo ", &locked);
	expect(locked, 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("process");

	add_table(suite, "real-time", a_real_time_loop_sees_its_peer_go, 6, 6);
	add_table(suite, "core", a_core_file_leaves_the_lanes_out, 1, 1);
	add_table(suite, "lock", locking_all_memory_leaves_the_lanes_out, 2, 2);
	return suite;
}
