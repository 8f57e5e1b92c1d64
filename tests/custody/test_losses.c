/* Lost TCP packets hold up no call that they would not on TCP, and end no connection. */
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "custody.h"
#include "support/firewall.h"

#define USER_TIMEOUT_MS 2000
#define LAST_WORDS (10 * KIB)

enum act {
	/* After those of enum way. */
	EXEC = WAY_COUNT,
	EXIT,
	CLOSE,
	ACT_COUNT,
};

static void act(struct end *own, size_t which)
{
	end = *own;
	if (which == EXEC)
		expect(execl("/bin/true", "true", NULL), 0);
	else if (which == EXIT)
		end_by(own, BY_EXIT);
	else if (which == CLOSE)
		end_by(own, BY_CLOSE);
	else
		expect(read_elsewhere(which, 0), 0);
}

/* The packets stay lost until the call has returned. */
START_TEST(no_call_waits_for_a_lost_fin)
{
	int which = _i % ACT_COUNT;

	enter_own_network();
	open_connection();
	expect_true(firewall_drop(local_port(end.fd), 0));
	if (_i / ACT_COUNT)
		end_send(&end, LAST_WORDS);
	end_close(&end, 0);
	peer_begin(&peer, act, which);
	await_ending(which == EXEC || which == EXIT ? BY_EXIT : BY_CLOSE);
}
END_TEST

/* Also to a reader that has shared its socket meanwhile. */
START_TEST(last_words_arrive_once_packets_pass_again)
{
	enum ending ending = _i % ENDING_COUNT;

	enter_own_network();
	open_connection();
	size_t size = end.in.offset + LAST_WORDS;
	expect_true(firewall_drop(local_port(end.fd), 0));
	peer_do(&peer, end_send, LAST_WORDS);
	if (_i / ENDING_COUNT)
		expect(read_elsewhere(TO_SPAWNED_BARE, 0), 0);
	peer_begin(&peer, end_by, ending);
	await_ending(ending);
	expect_true(firewall_lift());
	expect_whole_stream(drain(&end), size, ending);
}
END_TEST

static void set_user_timeout(struct end *own, size_t milliseconds)
{
	set_option(own->fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)milliseconds);
}

/* With a user timeout, one keepalive probe that gets no answer would end the connection. */
START_TEST(a_user_timeout_survives_one_lost_packet)
{
	enter_own_network();
	end = peer_connect(&peer);
	set_user_timeout(&end, USER_TIMEOUT_MS);
	peer_do(&peer, set_user_timeout, USER_TIMEOUT_MS);
	peer_begin(&peer, echo_to_the_end, 0);
	expect(fcntl(end.fd, F_SETFD, FD_CLOEXEC), 0);
	exchange_until_on_lane(&end);
	expect_true(firewall_drop(local_port(end.fd), 1));
	for (int64_t until = now_ms() + 2 * (int64_t)USER_TIMEOUT_MS + 500; now_ms() < until;
	     usleep(10000))
		exchange(&end);
	exchange_until_on_lane(&end);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("losses");

	lift_firewall_after(
		add_table(suite, "fin", no_call_waits_for_a_lost_fin, 2 * ACT_COUNT, 13));
	lift_firewall_after(add_table(suite, "later", last_words_arrive_once_packets_pass_again,
				      2 * ENDING_COUNT, 2 * ENDING_COUNT));
	lift_firewall_after(
		add_table(suite, "timeout", a_user_timeout_survives_one_lost_packet, 1, 1));
	return suite;
}
