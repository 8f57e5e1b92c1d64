/*
 * Every way of leaving a lane, in every situation. The peer process holds the socket and takes the
 * way; this process is the other end. A way is a TCase, and a situation is its iteration.
 * With $TEST_SAMPLE, each way meets only one situation, in turn.
 */
#include "common.h"
#include "ways.h"

#define SENT_EACH_WAY 20000
#define READ_EACH_WAY 3001
#define UNREAD (SENT_EACH_WAY - READ_EACH_WAY)
#define SENT_AFTERWARDS 9000
#define WAY_LIMIT 100
#define NOBODY 65534

enum situation {
	BOTH_OPEN,
	HOLDER_HAS_SHUT_DOWN,
	OTHER_END_HAS_SHUT_DOWN,
	OTHER_END_HAS_CLOSED,
	OTHER_END_HAS_RESET,
	SITUATION_COUNT,
};

static const struct way *ways[WAY_LIMIT], *way;
static enum situation situation;
static int reports[2], gate[2];

static bool other_end_has_gone(void)
{
	return situation >= OTHER_END_HAS_CLOSED;
}

static bool holder_writes(void)
{
	return situation == BOTH_OPEN || situation == OTHER_END_HAS_SHUT_DOWN;
}

static bool other_end_writes(void)
{
	return situation <= HOLDER_HAS_SHUT_DOWN;
}

static void take_the_way(struct end *end, size_t unused)
{
	struct errand errand = {
		.fd = end->fd,
		.report = reports[1],
		.out = end->out,
		.in = end->in,
		.unread = UNREAD,
		.to_write = holder_writes() ? SENT_AFTERWARDS : 0,
		.later = other_end_writes() ? SENT_AFTERWARDS : 0,
		.ending = situation == OTHER_END_HAS_RESET ? ECONNRESET : 0,
	};

	(void)unused;
	close(gate[1]);
	pid_t holder = getpid();
	int status = way->take(&errand);
	/* An exit may resend what is unread, since a child that was killed still counts as a
	 * holder. */
	if (way->outcome == UNDISTURBED && getpid() == holder)
		expect_true(read(gate[0], &(char){0}, 1) <= 0);
	exit(status);
}

static void arrange(struct peer *holder, struct end *end)
{
	uint64_t before = leg_bytes(end->fd);

	end_send(end, SENT_EACH_WAY);
	peer_do(holder, end_send, SENT_EACH_WAY);
	peer_do(holder, end_receive, READ_EACH_WAY);
	end_receive(end, situation == OTHER_END_HAS_CLOSED ? SENT_EACH_WAY : READ_EACH_WAY);
	expect_lane_carried_all(end->fd, before);

	if (situation == HOLDER_HAS_SHUT_DOWN)
		peer_do(holder, end_shut_down, SHUT_WR);
	else if (situation == OTHER_END_HAS_SHUT_DOWN)
		end_shut_down(end, SHUT_WR);
	else if (other_end_has_gone())
		end_close(end, 0);
}

static void await_report(char step)
{
	char found = 0;

	if (read(reports[0], &found, 1) != 1 || found != step)
		ck_abort_msg("%s: the errand did not reach '%c'", way->name, step);
}

static void play_other_end(struct end *end, uint64_t before)
{
	end_receive(end, UNREAD + (holder_writes() ? SENT_AFTERWARDS : 0));
	if (way->outcome == UNDISTURBED)
		expect_lane_carried_all(end->fd, before);
	else if (way->outcome == HANDED_BACK && lanes_expected())
		expect_true(leg_bytes(end->fd) > before + SENT_EACH_WAY);
	if (other_end_writes()) {
		end_send(end, SENT_AFTERWARDS);
		end_shut_down(end, SHUT_WR);
	}
}

START_TEST(nothing_is_lost)
{
	struct peer holder;

	way = ways[_i / SITUATION_COUNT];
	situation = _i % SITUATION_COUNT;
	expect(pipe(reports), 0);
	expect(pipe(gate), 0);
	struct end end = peer_open(&holder);
	close(reports[1]);
	uint64_t before = leg_bytes(end.fd);
	arrange(&holder, &end);

	peer_begin(&holder, take_the_way, 0);
	await_report(ERRAND_PAUSED);
	if (!other_end_has_gone())
		play_other_end(&end, before);
	close(gate[1]);
	await_report(ERRAND_DONE);
	child_await(holder.pid);
	if (!other_end_has_gone())
		end_expect(&end, 0);
}
END_TEST

static void read_through_stdio(struct end *end, size_t size)
{
	/* Root may enlarge any buffer. A user namespace may have no other user, nor that right. */
	if (seteuid(NOBODY) != 0)
		expect_true(errno == EPERM || errno == EINVAL);
	expect_true(fdopen(end->fd, "r"));
	end_receive(end, size);
	end_expect(end, 0);
}

START_TEST(a_full_lane_outlives_its_writer)
{
	struct peer holder;
	struct end end = peer_open(&holder);
	uint64_t before = leg_bytes(end.fd);
	size_t size = verbs_expected() ? 200 * KIB : MIB;

	end_send(&end, size);
	expect_lane_carried_all(end.fd, before);
	end_close(&end, 0);
	peer_do(&holder, read_through_stdio, size);
	peer_finish(&holder);
}
END_TEST

static void add_ways(Suite *suite, const struct way *added)
{
	static int count;

	for (; added->name && count < WAY_LIMIT; added++, count++) {
		int first = count * SITUATION_COUNT, end = first + SITUATION_COUNT;

		if (getenv("TEST_SAMPLE")) {
			first += count % SITUATION_COUNT;
			end = first + 1;
		}
		ways[count] = added;
		tcase_add_loop_test(ADD_CASE(suite, added->name, WITH_NOTHING, NULL),
				    nothing_is_lost, first, end);
	}
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("hand-back");

	add_ways(suite, ways_of_forking);
	add_ways(suite, ways_of_executing);
	add_ways(suite, ways_within_a_process);
	ADD_CASE(suite, "full", WITH_NOTHING, a_full_lane_outlives_its_writer);
	return suite;
}
