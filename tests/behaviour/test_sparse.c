/* A connection that is seldom used would pay more for minding a lane than the lane saves. */
#include "common.h"

/* Two calls at each end. One run is too few to be busy, and two are enough. */
#define EXCHANGES 14
#define SECONDS_TO_BE_BUSY 32
#define BURSTS 6

static void exchange_on_tcp(void)
{
	for (int i = 0; i < EXCHANGES; i++) {
		uint64_t before = leg_bytes(SERVER);

		put(CLIENT, "ping");
		get(SERVER, "ping");
		put(SERVER, "pong");
		get(CLIENT, "pong");
		expect(leg_bytes(SERVER) - before, 8);
		/* Time to pair, if it were going to. */
		usleep(50 * 1000);
	}
}

START_TEST(it_stays_on_tcp_until_it_is_busy)
{
	pair_connect(&pair);
	exchange_on_tcp();
	sleep(SECONDS_TO_BE_BUSY);
	exchange_on_tcp();
	pair_reach_lane(&pair);
	pair_close(&pair);
}
END_TEST

START_TEST(slow_bursts_far_apart_stay_on_tcp)
{
	static char reply[512 * KIB];

	pair_connect(&pair);
	for (int i = 0; i < BURSTS; i++) {
		uint64_t before = leg_bytes(SERVER);

		put(CLIENT, "ping");
		get(SERVER, "ping");
		usleep(10 * 1000);
		expect(write(SERVER, reply, sizeof(reply)), sizeof(reply));
		expect(recv(CLIENT, reply, sizeof(reply), MSG_WAITALL), sizeof(reply));
		expect(leg_bytes(SERVER) - before, 4 + sizeof(reply));
		usleep(400 * 1000);
	}
	pair_reach_lane(&pair);
	pair_close(&pair);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("sparse");

	tcase_set_timeout(ADD_CASE(suite, "sparse", WITH_NOTHING, it_stays_on_tcp_until_it_is_busy,
				   slow_bursts_far_apart_stay_on_tcp),
			  120);
	return suite;
}
