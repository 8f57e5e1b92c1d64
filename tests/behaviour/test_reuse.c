/* Lanes that outlive their connections. Each case runs at default settings. */
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "../../lib/base/sys.h"
#include "common.h"

#define WORKERS 3
#define ROUNDS 14
#define REQUEST_BYTES 100
#define REPLY_BYTES 5000
#define CONNECTIONS_TO_SEE 30
#define NOBODY 65534

static pid_t workers[WORKERS];
static unsigned port;
static bool prevents_pairing;
static uint64_t next_seed = 1;

/* Each connection has streams of its own, so a byte of an earlier one cannot pass for right. */
static void seed(struct end *end, uint64_t number, bool is_client)
{
	end->out = (struct seeded){.seed = 2 * number + is_client};
	end->in = (struct seeded){.seed = 2 * number + !is_client};
}

static void serve_one(struct end end, pid_t self)
{
	uint64_t number;
	char byte;

	if (recv(end.fd, &number, sizeof(number), MSG_WAITALL) == sizeof(number) &&
	    send(end.fd, &self, sizeof(self), MSG_NOSIGNAL) == sizeof(self)) {
		seed(&end, number, false);
		while (recv(end.fd, &byte, 1, MSG_PEEK) == 1) {
			end_receive(&end, REQUEST_BYTES);
			if (seeded_write(end.fd, &end.out, REPLY_BYTES))
				break;
		}
	}
	close(end.fd);
}

static void start_workers(int count)
{
	int listener = listener_open(AF_INET);

	port = local_port(listener);
	signal(SIGPIPE, SIG_IGN);
	for (int i = 0; i < count; i++)
		if (!(workers[i] = fork()))
			for (;;)
				serve_one(end_accept(listener), getpid());
	close(listener);
}

struct visit {
	struct end end;
	pid_t worker;
	bool was_early; /* its third exchange was on a lane */
};

static void ask(struct end *end, int rounds)
{
	while (rounds--) {
		end_send(end, REQUEST_BYTES);
		end_receive(end, REPLY_BYTES);
	}
}

/* Takes the name of the connection's offer, so that only a spare could give it a lane. */
static void prevent_pairing(int fd)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int length = snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1,
			      "rspreload/127.0.0.1:%u-127.0.0.1:%u", local_port(fd), port);

	expect(bind(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), (struct sockaddr *)&name,
		    (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)),
	       0);
}

static struct visit begin_visit(void)
{
	struct visit visit = {.end = end_connect(AF_INET, port)};
	uint64_t number = next_seed++;

	if (prevents_pairing)
		prevent_pairing(visit.end.fd);
	expect(write(visit.end.fd, &number, sizeof(number)), sizeof(number));
	expect(recv(visit.end.fd, &visit.worker, sizeof(pid_t), MSG_WAITALL), sizeof(pid_t));
	seed(&visit.end, number, true);
	ask(&visit.end, 1);
	uint64_t before = leg_bytes(visit.end.fd);
	ask(&visit.end, 1);
	visit.was_early = leg_bytes(visit.end.fd) == before;
	return visit;
}

static struct visit pay_visit(void)
{
	struct visit visit = begin_visit();

	ask(&visit.end, ROUNDS);
	end_close(&visit.end, 0);
	return visit;
}

/* Until each of `count` workers has served that many connections on a lane from their start. */
static void await_reuse(int count, struct visit (*visit_once)(void))
{
	int64_t deadline = now_ms() + (verbs_expected() ? 8 : 2) * (int64_t)PATIENCE_MS;
	int seen[WORKERS] = {0};

	for (int done = 0, visits = 0; lanes_expected() ? done < count : visits < 50; visits++) {
		struct visit visit = visit_once();

		expect_true(now_ms() < deadline);
		for (int i = 0; i < count; i++)
			done += visit.worker == workers[i] && visit.was_early &&
				++seen[i] == CONNECTIONS_TO_SEE / count;
	}
}

START_TEST(every_worker_reuses_lanes)
{
	start_workers(WORKERS);
	await_reuse(WORKERS, pay_visit);
}
END_TEST

/* As a page does that has other work between its connect and its first query. */
static struct visit dawdle(void)
{
	struct visit visit = {.end = end_connect(AF_INET, port)};
	uint64_t number = next_seed++;

	usleep(MOMENT_MS * 1000);
	expect(write(visit.end.fd, &number, sizeof(number)), sizeof(number));
	expect(recv(visit.end.fd, &visit.worker, sizeof(pid_t), MSG_WAITALL), sizeof(pid_t));
	seed(&visit.end, number, true);
	ask(&visit.end, ROUNDS);
	visit.was_early = !leg_bytes(visit.end.fd);
	end_close(&visit.end, 0);
	return visit;
}

START_TEST(a_connection_that_is_accepted_in_time_starts_on_a_lane)
{
	start_workers(1);
	await_reuse(1, pay_visit);
	await_reuse(1, dawdle);
}
END_TEST

static struct visit leave_a_reply_unread(void)
{
	struct visit visit = begin_visit();

	ask(&visit.end, ROUNDS);
	end_send(&visit.end, REQUEST_BYTES);
	await_events(visit.end.fd, POLLIN);
	end_close(&visit.end, 0);
	return visit;
}

START_TEST(a_reused_lane_shows_nothing_of_its_last_connection)
{
	start_workers(1);
	await_reuse(1, leave_a_reply_unread);
}
END_TEST

static struct visit await_the_hang_up(void)
{
	struct visit visit = begin_visit();

	ask(&visit.end, ROUNDS);
	expect(shutdown(visit.end.fd, SHUT_WR), 0);
	expect(poll(&(struct pollfd){visit.end.fd, POLLRDHUP, 0}, 1, PATIENCE_MS), 1);
	end_close(&visit.end, 0);
	return visit;
}

START_TEST(the_end_of_a_reused_lane_wakes_those_who_wait)
{
	start_workers(1);
	await_reuse(1, await_the_hang_up);
}
END_TEST

START_TEST(a_connection_that_ends_before_its_lease_harms_no_other)
{
	start_workers(1);
	await_reuse(1, pay_visit);
	for (int i = 0; i < 20; i++) {
		struct end end = end_connect(AF_INET, port);

		expect(write(end.fd, &next_seed, (size_t)i % 2 * sizeof(next_seed)), i % 2 * 8);
		end_close(&end, 0);
		pay_visit();
	}
	await_reuse(1, pay_visit);
}
END_TEST

START_TEST(a_killed_worker_costs_only_its_own_lanes)
{
	start_workers(2);
	await_reuse(2, pay_visit);
	kill(workers[1], SIGKILL);
	expect(waitpid(workers[1], NULL, 0), workers[1]);
	await_reuse(1, pay_visit);
}
END_TEST

START_TEST(a_child_takes_none_of_its_parents_spares)
{
	start_workers(1);
	await_reuse(1, pay_visit);
	pid_t child = fork();
	if (!child) {
		await_reuse(1, pay_visit);
		exit(EXIT_SUCCESS);
	}
	child_await(child);
	await_reuse(1, pay_visit);
}
END_TEST

START_TEST(a_reused_lane_can_be_left)
{
	struct visit visit;

	start_workers(1);
	await_reuse(1, pay_visit);
	while (!(visit = begin_visit()).was_early && lanes_expected()) {
		ask(&visit.end, ROUNDS);
		end_close(&visit.end, 0);
	}
	end_send(&visit.end, REQUEST_BYTES);
	await_unread(visit.end.fd, REPLY_BYTES);
	expect_true(fdopen(dup(visit.end.fd), "r"));
	end_receive(&visit.end, REPLY_BYTES);
	ask(&visit.end, ROUNDS);
}
END_TEST

/* The lane proved one user, and this socket is another's. */
START_TEST(each_connection_is_proved)
{
	start_workers(1);
	await_reuse(1, pay_visit);
	/* Unseen, since a change that the preload sees ends all spares. */
	sys_call(SYS_setfsuid, NOBODY);
	expect(setfsuid((uid_t)-1), NOBODY);
	prevents_pairing = true;
	for (int i = 0; i < CONNECTIONS_TO_SEE; i++)
		expect(pay_visit().was_early, false);
}
END_TEST

START_TEST(spares_do_not_keep_a_namespace_from_being_made)
{
	start_workers(1);
	await_reuse(1, pay_visit);
	expect(unshare(CLONE_VM), 0);
	pay_visit();
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("reuse");
	TCase *all = ADD_CASE(suite, "reuse", WITH_NOTHING, every_worker_reuses_lanes,
			      a_connection_that_is_accepted_in_time_starts_on_a_lane,
			      a_reused_lane_shows_nothing_of_its_last_connection,
			      the_end_of_a_reused_lane_wakes_those_who_wait,
			      a_connection_that_ends_before_its_lease_harms_no_other,
			      a_killed_worker_costs_only_its_own_lanes, a_reused_lane_can_be_left);

	tcase_set_timeout(all, 120);
	if (!HAS_THREAD_SANITIZER) {
		tcase_add_test(all, a_child_takes_none_of_its_parents_spares);
		tcase_add_test(all, spares_do_not_keep_a_namespace_from_being_made);
	}
	/* It takes a second user, which a user namespace may lack. Verbs proves the key instead. */
	uid_t user = (uid_t)setfsuid(NOBODY);
	if (setfsuid(user) == NOBODY && !verbs_expected())
		tcase_add_test(all, each_connection_is_proved);
	return suite;
}
