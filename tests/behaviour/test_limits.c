/* Limits that were sized for the program alone are enough for it with lanes too. */
#include <malloc.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common.h"
#include "spawns.h"

#define UNREAD 20000
#define MOST_PAIRS 150
#define DESCRIPTOR_LIMIT 200
#define CLOSED_TOGETHER 3
#define CGROUP_TIMEOUT_SECONDS 280
#define CGROUP_ROOT "/sys/fs/cgroup"
#define CGROUP CGROUP_ROOT "/rspreload-limits"

/* The sanitizer maps memory of its own all the time. */
#ifdef __SANITIZE_ADDRESS__
#define IS_SANITIZED true
#else
#define IS_SANITIZED false
#endif

static struct pair pairs[MOST_PAIRS];

static int pair_count(void)
{
	return verbs_expected() ? 12 : MOST_PAIRS;
}

/* Memory. */

static void *take_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	expect_true(memory != MAP_FAILED);
	return memory;
}

/* Returns how many of the pairs end up on a lane. */
static int keep_all_busy(void)
{
	int on_lanes = 0;

	for (int round = 0; round < 60; round++) {
		on_lanes = 0;
		for (int i = 0; i < pair_count(); i++)
			on_lanes += pair_is_on_lane(&pairs[i]);
		usleep(1000);
	}
	return on_lanes;
}

/* The first gets its lane before the others compete for one. */
static void open_busy_pairs(void)
{
	pair_open(&pairs[0]);
	for (int i = 1; i < pair_count(); i++)
		pair_connect(&pairs[i]);
	expect(keep_all_busy() > 0, lanes_expected());
}

static void limit_address_space(int manner, size_t size)
{
	const struct rlimit limit = {size, size};

	if (manner == 0)
		expect(setrlimit(RLIMIT_AS, &limit), 0);
	else if (manner == 1)
		expect(prlimit(getpid(), RLIMIT_AS, &limit, NULL), 0);
	else
		expect(syscall(SYS_prlimit64, 0, RLIMIT_AS, &limit, NULL), 0);
}

/* The first row sets the limit before there are lanes, and the others afterwards. */
START_TEST(lanes_leave_the_address_space)
{
	size_t room = 512 * MIB, limit = address_space() + room;

	if (!_i)
		limit_address_space(0, limit);
	open_busy_pairs();
	if (_i)
		limit_address_space(_i - 1, limit);
	take_memory(room / 3 * 2);
	keep_all_busy();
}
END_TEST

START_TEST(forks_leave_nothing_mapped)
{
	pair_open(&pair);
	size_t before = address_space();

	for (int i = 0; i < pair_count(); i++) {
		pair_connect(&pairs[i]);
		fork_worker(_i ? SIGKILL : 0);
	}
	expect_true(address_space() < before + 32 * MIB);
	pair_reach_lane(&pair);
	pair_reach_lane(&pairs[0]);
}
END_TEST

START_TEST(a_child_inherits_no_lanes_memory)
{
#ifdef M_ARENA_MAX
	/* glibc reserves 64 MiB for a thread when it first allocates, which may be at any time. */
	mallopt(M_ARENA_MAX, 1);
#endif
	pair_open(&pair);
	size_t before = address_space();

	open_busy_pairs();
	pid_t child = fork();
	if (!child)
		_exit(address_space() > before + 32 * MIB);
	child_await(child);
}
END_TEST

static void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);

	put(fd, text);
	close(fd);
}

static void make_cgroup(void)
{
	/* This fails if it is there already. */
	mount("none", CGROUP_ROOT, "cgroup2", 0, NULL);
	write_file(CGROUP_ROOT "/cgroup.subtree_control", "+memory");
	expect(mkdir(CGROUP, 0755), 0);
}

static void remove_cgroup(void)
{
	expect(rmdir(CGROUP), 0);
}

/* Memory past the limit gets the process killed. */
START_TEST(lanes_leave_a_cgroups_memory)
{
	write_file(CGROUP "/memory.max", "96M");
	write_file(CGROUP "/cgroup.procs", "0");
	open_busy_pairs();
	for (int i = 0; i < pair_count(); i++) {
		end_send(&pairs[i].client, 512 * KIB);
		end_receive(&pairs[i].server, 512 * KIB);
	}
	memset(take_memory(64 * MIB), 1, 64 * MIB);
	keep_all_busy();
}
END_TEST

/* Descriptors. */

static void use_up_descriptors(void)
{
	while (open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0)
		;
	expect(errno, EMFILE);
}

static void limit_descriptors(void)
{
	expect(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT}), 0);
}

static void receive_to_the_end(struct end *end, size_t size)
{
	end_receive(end, size);
	end_expect(end, 0);
}

static void close_number(struct end *end, size_t fd)
{
	(void)end;
	expect(close((int)fd), 0);
}

enum {
	LIMITED_LATE = 1,
	PEERS_STOP = 2,
	AFTER_A_FORK = 4,
	CLOSING_ROWS = 8
};

START_TEST(close_frees_a_number_at_the_limit)
{
	struct peer peers[CLOSED_TOGETHER];
	struct end ends[CLOSED_TOGETHER];

	if (!(_i & LIMITED_LATE))
		limit_descriptors();
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		ends[i] = peer_connect(&peers[i]);
		for (int earlier = 0; earlier < i; earlier++)
			peer_do(&peers[i], close_number, (size_t)ends[earlier].fd);
	}
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		peer_reach_lane(&peers[i], &ends[i]);
		end_send(&ends[i], UNREAD);
		if (_i & PEERS_STOP)
			peer_stop(&peers[i]);
	}
	if (_i & AFTER_A_FORK)
		fork_worker(SIGKILL);
	limit_descriptors();
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		use_up_descriptors();
		end_close(&ends[i], 0);
		expect_true(open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0);
	}
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		peer_continue(&peers[i]);
		peer_do(&peers[i], receive_to_the_end, UNREAD);
	}
}
END_TEST

START_TEST(closing_a_pool_frees_all_its_numbers)
{
	struct pair pool[CLOSED_TOGETHER];
	int last = -1;

	limit_descriptors();
	for (int i = 0; i < CLOSED_TOGETHER; i++)
		pair_open(&pool[i]);
	use_up_descriptors();
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		put(pool[i].client.fd, "last");
		end_close(&pool[i].client, 0);
	}
	for (int i = 0; i < CLOSED_TOGETHER; i++)
		last = open("/dev/null", O_RDONLY | O_CLOEXEC);
	expect_true(last >= 0);
	for (int i = 0; i < CLOSED_TOGETHER; i++) {
		get(pool[i].server.fd, "last");
		end_expect(&pool[i].server, 0);
	}
}
END_TEST

static struct end blocked_end;

static void read_one_word(void)
{
	get(blocked_end.fd, "word");
}

static void say_one_word(struct end *end, size_t unused)
{
	(void)unused;
	put(end->fd, "word");
}

/* The blocked call keeps the connection open. */
START_TEST(close_at_the_limit_under_a_blocked_thread)
{
	struct peer peer;
	struct task reader;

	if (!(_i & LIMITED_LATE))
		limit_descriptors();
	blocked_end = peer_open(&peer);
	end_send(&blocked_end, UNREAD);
	task_start_blocked(&reader, read_one_word);
	limit_descriptors();
	use_up_descriptors();
	expect(close(blocked_end.fd), 0);
	expect_true(open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0);
	peer_do(&peer, say_one_word, 0);
	task_join(&reader);
	peer_do(&peer, receive_to_the_end, UNREAD);
}
END_TEST

static void speak_late_and_close(struct end *end, size_t unused)
{
	(void)unused;
	usleep(MOMENT_MS * 1000);
	expect(write(end->fd, "late", 4), 4);
	usleep(MOMENT_MS * 1000);
	end_close(end, 0);
}

/* Sandboxes set such limits, under which poll() takes few descriptors or none. */
START_TEST(a_read_waits_under_the_lowest_limits)
{
	struct peer peer;
	struct end end = peer_open(&peer);
	struct rlimit usual;
	char word[8];

	expect(getrlimit(RLIMIT_NOFILE, &usual), 0);
	peer_begin(&peer, speak_late_and_close, 0);
	expect(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)_i, usual.rlim_max}), 0);
	ssize_t first = read(end.fd, word, sizeof(word)), second = read(end.fd, word, sizeof(word));
	expect(setrlimit(RLIMIT_NOFILE, &usual), 0);
	expect(first, 4);
	expect(second, 0);
	peer_await(&peer);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("limits");

	/* Only the lab's cgroups are ours to change. */
	if (getenv("TEST_CGROUP") && getenv("TEST_ON_PEER")) {
		TCase *added = add_table(suite, "cgroup", lanes_leave_a_cgroups_memory, 1, 1);

		tcase_add_unchecked_fixture(added, make_cgroup, remove_cgroup);
		tcase_set_timeout(added, CGROUP_TIMEOUT_SECONDS);
		return suite;
	}
	if (!IS_SANITIZED) {
		add_table(suite, "space", lanes_leave_the_address_space, 4, 4);
		add_table(suite, "forks", forks_leave_nothing_mapped, 2, 2);
		add_table(suite, "child", a_child_inherits_no_lanes_memory, 1, 1);
	}
	add_table(suite, "close", close_frees_a_number_at_the_limit, CLOSING_ROWS, 7);
	add_table(suite, "pool", closing_a_pool_frees_all_its_numbers, 1, 1);
	add_table(suite, "blocked", close_at_the_limit_under_a_blocked_thread, 2, 2);
	add_table(suite, "lowest", a_read_waits_under_the_lowest_limits, 4, 4);
	return suite;
}
