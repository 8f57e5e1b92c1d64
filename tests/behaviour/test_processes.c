/* What a process with lanes can still do, and when it can get them. */
#include <dirent.h>
#include <grp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <threads.h>

#include "common.h"

#define NOBODY 65534
#define OUR_THREADS 2

static struct task task;

static int thread_count(void)
{
	DIR *folder = opendir("/proc/self/task");
	int count = 0;

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	expect_true(folder && closedir(folder) == 0);
	return count;
}

/* Those that fork() leaves out, which have the flag "dc". */
static int uncopied_mappings(void)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	char line[512];
	int count = 0;

	while (maps && fgets(line, sizeof(line), maps))
		count += strncmp(line, "VmFlags:", strlen("VmFlags:")) == 0 && strstr(line, " dc");
	expect_true(maps && fclose(maps) == 0);
	return count;
}

START_TEST(a_child_has_nothing_of_the_lanes)
{
	expect_true(!lanes_expected() || uncopied_mappings() > 0);
	pid_t child = fork();

	if (!child) {
		int descriptors = 0;

		/* Its own status table is the one that remains. */
		for (int fd = 0; (fd = next_high_descriptor(fd)) >= 0; fd++)
			descriptors++;
		expect_true(descriptors <= 1);
		expect(thread_count(), 1);
		_exit(EXIT_SUCCESS);
	}
	child_await(child);
	pair_reach_lane(&pair);
}
END_TEST

START_TEST(a_child_gets_lanes_of_its_own)
{
	pid_t child = fork();

	if (!child) {
		pair_open(&pair);
		exit(EXIT_SUCCESS);
	}
	child_await(child);
	pair_reach_lane(&pair);
}
END_TEST

START_TEST(a_child_in_another_network_can_take_the_socket)
{
	put(CLIENT, "unread");
	pid_t child = fork();
	if (!child) {
		expect(unshare(CLONE_NEWNET | (geteuid() ? CLONE_NEWUSER : 0)), 0);
		get(SERVER, "unread");
		_exit(EXIT_SUCCESS);
	}
	child_await(child);
}
END_TEST

START_TEST(a_user_namespace_can_be_made)
{
	put(CLIENT, "unread");
	expect(unshare(CLONE_NEWUSER), 0);
	get(SERVER, "unread");
}
END_TEST

START_TEST(our_thread_goes_with_the_last_lane)
{
	pair_close(&pair);
	for (int64_t started = now_ms(); thread_count() > 1; usleep(20000))
		expect_true(now_ms() - started < PATIENCE_MS);
}
END_TEST

static void become_ordinary(size_t lockable)
{
	struct rlimit locked = {lockable, lockable};

	setrlimit(RLIMIT_MEMLOCK, &locked);
	if (setgroups(0, NULL) != 0 || setgid(NOBODY) != 0 || setuid(NOBODY) != 0)
		expect(setuid(getuid()), 0);
}

static void use_a_new_lane(void)
{
	struct pair later;

	pair_open(&later);
	end_send(&later.client, 50 * KIB);
	end_receive(&later.server, 50 * KIB);
	expect_lane(pair_is_on_lane(&later));
	pair_close(&later);
}

/* Where verbs are out of reach. Shared memory needs no file and locks nothing. */
static void talk_on_a_new_connection(void)
{
	pair_connect(&pair);
	if (!verbs_expected())
		pair_reach_lane(&pair);
	for (int i = 0; i < 20; i++, usleep(MOMENT_MS * 1000))
		pair_is_on_lane(&pair);
}

START_TEST(lanes_come_again_after_setuid)
{
	pair_open(&pair);
	become_ordinary(8 * MIB);
	use_a_new_lane();
	pair_is_on_lane(&pair);
}
END_TEST

static void forbid_forks(bool by_prlimit)
{
	const struct rlimit none = {0};

	expect(by_prlimit ? prlimit(0, RLIMIT_NPROC, &none, NULL) : setrlimit(RLIMIT_NPROC, &none),
	       0);
}

START_TEST(lanes_come_after_forks_are_forbidden)
{
	listener_open(AF_INET);
	become_ordinary(8 * MIB);
	forbid_forks(_i);
	expect_true(fork() < 0 && errno == EAGAIN);
	/* Longer than an idle thread of ours lingers. */
	usleep(1500 * 1000);
	use_a_new_lane();
}
END_TEST

START_TEST(forbidding_forks_leaves_no_needless_thread)
{
	pid_t child = fork();

	if (!child) {
		forbid_forks(false);
		expect(thread_count(), 1);
		_exit(EXIT_SUCCESS);
	}
	child_await(child);
	child = fork();
	if (!child) {
		int listener = listener_open(AF_INET);

		forbid_forks(false);
		expect(thread_count(), 1 + (lanes_expected() ? OUR_THREADS : 0));
		close(listener);
		pthread_exit(NULL);
	}
	child_await(child);
}
END_TEST

START_TEST(connections_work_with_no_memory_to_lock)
{
	become_ordinary(0);
	talk_on_a_new_connection();
}
END_TEST

static int gate[2];

static void use_the_lane_later(void)
{
	expect(read(gate[0], &(char){0}, 1), 0);
	end_send(&pair.client, 10 * KIB);
	end_receive(&pair.server, 10 * KIB);
}

/* Each thread then has credentials of its own, and Soft-RoCE serves only one of them. */
START_TEST(an_older_thread_loses_nothing_after_setuid)
{
	expect(pipe(gate), 0);
	task_start(&task, use_the_lane_later);
	become_ordinary(8 * MIB);
	pair_open(&pair);
	close(gate[1]);
	task_join(&task);
	pair_reach_lane(&pair);
}
END_TEST

/* A master accepts and forks, and the worker's connection gets its lane afterwards. */
START_TEST(a_worker_gets_a_lane_for_an_inherited_connection)
{
	int listener = listener_open(AF_INET);
	struct end client = end_connect(AF_INET, local_port(listener));
	pid_t worker = fork();

	if (!worker) {
		/* Until the worker has used it, the master's offer could still win the lane. */
		end_send(&client, 1);
		pair = (struct pair){client, end_accept(listener)};
		end_receive(&pair.server, 1);
		pair_reach_lane(&pair);
		exit(EXIT_SUCCESS);
	}
	close(client.fd);
	child_await(worker);
}
END_TEST

START_TEST(connections_work_after_chroot)
{
	uid_t user = geteuid();

	if (user != 0) {
		expect(unshare(CLONE_NEWUSER), 0);
		expect_true(dprintf(open("/proc/self/uid_map", O_WRONLY), "0 %u 1", user) > 0);
	}
	expect(chroot("/proc/self/fdinfo"), 0);
	talk_on_a_new_connection();
}
END_TEST

static void outlive_main_thread(void)
{
	await_state(getpid(), 'Z');
	usleep(10 * MOMENT_MS * 1000);
	use_a_new_lane();
	pair_open(&pair);
}

static void end_main_thread(struct end *end, size_t way)
{
	end_send(end, 100);
	if (way == 2) {
		end_close(end, 0);
		task_start(&task, outlive_main_thread);
	}
	if (way == 1)
		thrd_exit(0);
	if (way == 3) {
		pthread_cancel(pthread_self());
		pthread_testcancel();
	}
	pthread_exit(NULL);
}

START_TEST(the_process_ends_with_the_programs_last_thread)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_begin(&peer, end_main_thread, (size_t)_i);
	child_await(peer.pid);
	end_receive(&end, 100);
	end_expect(&end, 0);
}
END_TEST

static void count_threads_after_main(void)
{
	await_state(getpid(), 'Z');
	_exit(thread_count() != 2);
}

START_TEST(a_program_without_sockets_gets_no_thread)
{
	pid_t child = fork();

	if (!child) {
		task_start(&task, count_threads_after_main);
		pthread_exit(NULL);
	}
	child_await(child);
}
END_TEST

START_TEST(a_child_whose_parent_was_killed_loses_nothing)
{
	int status;

	prctl(PR_SET_CHILD_SUBREAPER, 1);
	expect(pipe(gate), 0);
	if (!fork()) {
		pair_open(&pair);
		put(CLIENT, "unread");
		if (fork())
			raise(SIGKILL);
		expect(read(gate[0], &(char){0}, 1), 1);
		get(SERVER, "unread");
		put(SERVER, "reply");
		get(CLIENT, "reply");
		_exit(EXIT_SUCCESS);
	}
	expect_true(wait(&status) > 0 && WIFSIGNALED(status));
	put(gate[1], "a");
	expect_true(wait(&status) > 0 && status == 0);
}
END_TEST

START_TEST(libuv_is_refused_its_ring_and_keeps_its_lanes)
{
	extern int uv_loop_init(int *ring);
	int ring;

	uv_loop_init(&ring);
	expect(ring < 0, lanes_expected());
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

/* Wrapped calls from a library's constructor, which runs before the preload's. */
START_TEST(calls_before_start_up_work)
{
	extern const char *early_fault;

	ck_assert_pstr_eq(early_fault, NULL);
}
END_TEST

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define HAS_SANITIZER true
#else
#define HAS_SANITIZER false
#endif

START_TEST(an_earlier_librarys_fork_handlers_may_use_sockets)
{
	extern int early_fork_calls;

	early_fork_calls = 0;

	pid_t child = fork();

	expect(early_fork_calls, 2);
	if (!child)
		_exit(EXIT_SUCCESS);
	child_await(child);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("processes");

	ADD_CASE(suite, "with_lanes", WITH_A_LANE, a_child_has_nothing_of_the_lanes,
		 libuv_is_refused_its_ring_and_keeps_its_lanes, a_child_gets_lanes_of_its_own,
		 a_child_in_another_network_can_take_the_socket, a_user_namespace_can_be_made,
		 our_thread_goes_with_the_last_lane);
	TCase *others = ADD_CASE(
		suite, "others", WITH_NOTHING, a_worker_gets_a_lane_for_an_inherited_connection,
		connections_work_after_chroot, a_program_without_sockets_gets_no_thread,
		a_child_whose_parent_was_killed_loses_nothing, calls_before_start_up_work);
	tcase_add_loop_test(others, the_process_ends_with_the_programs_last_thread, 0, 4);
	/* The first stage orders the handlers, and a sanitized build has none. */
	if (!HAS_SANITIZER)
		ADD_CASE(suite, "handlers", WITH_A_LANE,
			 an_earlier_librarys_fork_handlers_may_use_sockets);

	TCase *ordinary = ADD_CASE(suite, "setuid", WITH_NOTHING, lanes_come_again_after_setuid,
				   connections_work_with_no_memory_to_lock,
				   an_older_thread_loses_nothing_after_setuid,
				   forbidding_forks_leaves_no_needless_thread);
	tcase_add_loop_test(ordinary, lanes_come_after_forks_are_forbidden, 0, 2);
	return suite;
}
