/*
 * What the kernel does for a TCP socket still happens on a lane: time limits, keepalive, and a
 * firewall. The firewall is that of a network namespace made here, or for verbs the lab's.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/wait.h>

#include "base/sys.h"
#include "common.h"
#include "support/firewall.h"

#define PROMISED_MS 5000
/* Traffic that has stood still for this long has been stopped. */
#define SILENCE_MS 1500
#define USER_TIMEOUT_MS 500

static struct peer peer;
static struct end end;

static void open_connection(void)
{
	expect_true(verbs_expected() ? network_is_the_labs() : network_enter_own());
	end = peer_open(&peer);
	/* Otherwise running nft would be a reason to leave the lane. */
	expect(fcntl(end.fd, F_SETFD, FD_CLOEXEC), 0);
}

static void nft(const char *script)
{
	setenv("SCRIPT", script, true);
	expect(system("PATH=$PATH:/usr/sbin nft \"$SCRIPT\""), 0); /* NOLINT(cert-env33-c) */
}

/* `field` is sport or dport, of packets from or to this end. */
static void add_rule(const char *field, const char *verdict)
{
	char script[256];

	snprintf(script, sizeof(script),
		 "table inet cut_off { chain input { type filter hook input priority 0; "
		 "tcp %s %u %s; }; }",
		 field, local_port(end.fd), verdict);
	nft(script);
}

static void lift_rules(void)
{
	nft("add table inet cut_off; delete table inet cut_off");
}

/* Firewalls. */

static void echo_until_told(struct end *own, size_t unused)
{
	char byte;

	(void)unused;
	while (read(own->fd, &byte, 1) == 1 && byte)
		expect(write(own->fd, &byte, 1), 1);
}

static void talk_until_told(struct end *own, size_t unused)
{
	(void)unused;
	while (!poll(&(struct pollfd){.fd = own->fd, .events = POLLIN}, 1, 5))
		put(own->fd, "x");
	expect(read(own->fd, &(char){0}, 1), 1);
	expect(write(own->fd, "", 1), 1);
}

/* Returns what poll() reports once nothing comes any more, which must be within the promise. */
static int run_until_stopped(bool asks)
{
	struct pollfd entry = {.fd = end.fd, .events = POLLIN};
	char bytes[4096];

	for (int64_t began = now_ms();; usleep(5000)) {
		if (asks && send(end.fd, "x", 1, MSG_NOSIGNAL) < 0)
			return POLLERR;
		int64_t asked = now_ms();
		if (!poll(&entry, 1, SILENCE_MS) || entry.revents != POLLIN)
			return entry.revents;
		expect_true(read(end.fd, bytes, sizeof(bytes)) > 0);
		if (asked - began > PROMISED_MS)
			ck_abort_msg("bytes still pass the firewall after %d ms", PROMISED_MS);
	}
}

static const struct {
	const char *field;
	bool asks; /* or else only the peer sends */
} drops[] = {{"dport", true}, {"sport", true}, {"dport", false}};

START_TEST(a_rule_stops_a_busy_lane_until_it_is_lifted)
{
	bool asks = drops[_i].asks;
	char byte = 'x';

	open_connection();
	peer_begin(&peer, asks ? echo_until_told : talk_until_told, 0);
	add_rule(drops[_i].field, "drop");
	expect(run_until_stopped(asks), 0);
	lift_rules();
	if (asks)
		get(end.fd, "x");
	expect(write(end.fd, "", 1), 1);
	while (!asks && byte)
		expect(read(end.fd, &byte, 1), 1);
	peer_await(&peer);
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

START_TEST(a_rule_that_rejects_resets_a_busy_lane)
{
	open_connection();
	peer_begin(&peer, echo_until_told, 0);
	add_rule("sport", "reject with tcp reset");
	expect_true(run_until_stopped(true) & POLLERR);
}
END_TEST

/* Time limits. */

START_TEST(keepalive_ends_a_connection_that_is_cut_off)
{
	open_connection();
	set_option(end.fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
	set_option(end.fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
	set_option(end.fd, IPPROTO_TCP, TCP_KEEPCNT, 1);
	set_option(end.fd, SOL_SOCKET, SO_KEEPALIVE, true);
	add_rule("dport", "drop");
	/* With a request under way, it is the user timeout that counts. */
	if (_i) {
		set_option(end.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, USER_TIMEOUT_MS);
		put(end.fd, "x");
	}
	end_expect(&end, ETIMEDOUT);
}
END_TEST

START_TEST(the_user_timeout_ends_a_stuck_writer)
{
	static char piece[64 * KIB];

	open_connection();
	set_option(end.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, USER_TIMEOUT_MS);
	if (_i % 2)
		peer_stop(&peer);
	if (_i / 2) {
		/* More than the reader's window, and less than the writer's buffer. */
		end_send(&end, 600 * KIB);
		end_expect(&end, ETIMEDOUT);
		return;
	}
	while (send(end.fd, piece, sizeof(piece), MSG_NOSIGNAL) > 0)
		;
	expect(errno, ETIMEDOUT);
}
END_TEST

START_TEST(time_limits_spare_a_peer_that_is_only_stopped)
{
	open_connection();
	set_option(end.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, USER_TIMEOUT_MS);
	set_option(end.fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
	set_option(end.fd, SOL_SOCKET, SO_KEEPALIVE, true);
	peer_stop(&peer);
	end_send(&end, 20 * KIB);
	expect(poll(&(struct pollfd){.fd = end.fd, .events = POLLIN}, 1, 2500), 0);
	peer_continue(&peer);
	peer_do(&peer, end_receive, 20 * KIB);
	peer_reach_lane(&peer, &end);
}
END_TEST

/* Options that a lease borrows. */

static const struct {
	int level, name, chosen;
} options[] = {
	{SOL_SOCKET, SO_KEEPALIVE, true},	 {IPPROTO_TCP, TCP_KEEPIDLE, 777},
	{IPPROTO_TCP, TCP_KEEPINTVL, 33},	 {IPPROTO_TCP, TCP_KEEPCNT, 4},
	{IPPROTO_TCP, TCP_USER_TIMEOUT, 123456}, {SOL_SOCKET, SO_LINGER, true},
};

static void expect_options(int (*ask)(int fd, int level, int name), const int *values)
{
	for (int i = 0; i < COUNT(options); i++)
		expect(ask(end.fd, options[i].level, options[i].name), values[i]);
}

START_TEST(the_program_sees_its_own_options)
{
	int values[COUNT(options)];

	end = peer_connect(&peer);
	for (int i = 0; i < COUNT(options); i++)
		values[i] = get_option(end.fd, options[i].level, options[i].name);
	peer_reach_lane(&peer, &end);
	/* Probing begins at the first whole second that has seen traffic. */
	for (int64_t until = now_ms() + 1100; now_ms() < until; usleep(10000)) {
		peer_is_on_lane(&peer, &end);
		expect_options(get_option, values);
	}
	for (int i = 0; _i && i < COUNT(options); i++) {
		const struct linger value = {values[i] = options[i].chosen, 5};

		expect(setsockopt(end.fd, options[i].level, options[i].name, &value, sizeof(value)),
		       0);
		expect_options(get_option, values);
	}
	/* And so does another holder, which asks the kernel. */
	end_send(&end, KIB);
	expect_true(fdopen(end.fd, "r"));
	expect_options(sys_get_int_option, values);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("cut-off");
	TCase *with_rules[] = {
		add_table(suite, "drop", a_rule_stops_a_busy_lane_until_it_is_lifted, COUNT(drops),
			  3),
		add_table(suite, "reject", a_rule_that_rejects_resets_a_busy_lane, 1, 1),
		add_table(suite, "keepalive", keepalive_ends_a_connection_that_is_cut_off, 2, 2),
	};

	/* A namespace takes its rules with it, and the lab keeps them. */
	for (int i = 0; i < COUNT(with_rules) && verbs_expected() && network_is_the_labs(); i++)
		tcase_add_unchecked_fixture(with_rules[i], NULL, lift_rules);
	add_table(suite, "timeout", the_user_timeout_ends_a_stuck_writer, 4, 4);
	add_table(suite, "patience", time_limits_spare_a_peer_that_is_only_stopped, 1, 1);
	add_table(suite, "options", the_program_sees_its_own_options, 2, 2);
	return suite;
}
