/*
 * Every way of leaving a lane, in every situation. The peer process holds the socket and takes the
 * way; this process is the other end. A way is a TCase, and a situation is its iteration.
 * With $TEST_SAMPLE, each way meets only one situation, in turn.
 */
#include "common.h"
#include "ways.h"

#define SENT_EACH_WAY 20000
#define READ_EACH_WAY 3001
#define SENT_AFTERWARDS 9000
#define WAY_LIMIT 100

enum situation {
	ALL_IS_READ,
	BOTH_OPEN,
	HOLDER_HAS_SHUT_DOWN,
	OTHER_END_HAS_SHUT_DOWN,
	OTHER_END_HAS_CLOSED,
	OTHER_END_HAS_RESET,
	SITUATION_COUNT,
};

static const struct way *ways[WAY_LIMIT], *way;
static enum situation situation;
static int reports[2];

static size_t unread(void)
{
	return situation == ALL_IS_READ ? 0 : SENT_EACH_WAY - READ_EACH_WAY;
}

static bool other_end_has_gone(void)
{
	return situation >= OTHER_END_HAS_CLOSED;
}

static bool holder_writes(void)
{
	return situation <= BOTH_OPEN || situation == OTHER_END_HAS_SHUT_DOWN;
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
		.unread = unread(),
		.to_write = holder_writes() ? SENT_AFTERWARDS : 0,
		.later = other_end_writes() ? SENT_AFTERWARDS : 0,
		.ending = situation == OTHER_END_HAS_RESET ? ECONNRESET : 0,
	};

	(void)unused;
	exit(way->take(&errand));
}

static void arrange(struct peer *holder, struct end *end)
{
	uint64_t before = leg_bytes(end->fd);

	end_send(end, SENT_EACH_WAY);
	peer_do(holder, end_send, SENT_EACH_WAY);
	peer_do(holder, end_receive, SENT_EACH_WAY - unread());
	end_receive(end, SENT_EACH_WAY - (situation == OTHER_END_HAS_CLOSED ? 0 : unread()));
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
	end_receive(end, unread() + (holder_writes() ? SENT_AFTERWARDS : 0));
	/* Unread bytes may grow stale while the way is taken, and a shutdown ends the lease. */
	if (way->outcome == UNDISTURBED && situation == ALL_IS_READ)
		expect_lane_carried_all(end->fd, before);
	/* The end that leaves first resends all. The other's bytes may be read from the lane. */
	if (way->outcome == HANDED_BACK)
		expect_true(leg_bytes(end->fd) >= before + unread());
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
	struct end end = peer_open(&holder);
	close(reports[1]);
	uint64_t before = leg_bytes(end.fd);
	arrange(&holder, &end);

	peer_begin(&holder, take_the_way, 0);
	await_report(ERRAND_PAUSED);
	if (!other_end_has_gone())
		play_other_end(&end, before);
	await_report(ERRAND_DONE);
	child_await(holder.pid);
	if (!other_end_has_gone())
		end_expect(&end, 0);
}
END_TEST

static void add_ways(Suite *suite, const struct way *added)
{
	static int count;

	for (; added->name && count < WAY_LIMIT; added++, count++) {
		int first = added->reads_first ? BOTH_OPEN : ALL_IS_READ, end = SITUATION_COUNT;

		if (getenv("TEST_SAMPLE")) {
			first += added->outcome == UNDISTURBED ? 0 : count % (end - first);
			end = first + 1;
		}
		ways[count] = added;
		tcase_add_loop_test(ADD_CASE(suite, added->name, WITH_NOTHING, NULL),
				    nothing_is_lost, count * SITUATION_COUNT + first,
				    count * SITUATION_COUNT + end);
	}
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("hand-back");

	add_ways(suite, ways_of_forking);
	add_ways(suite, ways_of_executing);
	add_ways(suite, ways_within_a_process);
	return suite;
}
