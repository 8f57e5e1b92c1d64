/*
 * A connection takes as much unread data as TCP would. Each case first measures a twin that has the
 * same options and history and is kept on TCP, and then asks for most of what the twin took.
 */
#include <sys/param.h>

#include "common.h"

/* How far TCP's buffers grow by themselves depends on timing, so no more than this is asked. */
#define MOST_ASKED 6000000
#define BURST (8 * MIB)

/* A size of 0 is left to the kernel. */
static const struct setting {
	size_t send_buffer, receive_buffer;
	enum {
		BEFORE_THE_LANE,
		ON_THE_LANE,
		WITH_UNREAD_BYTES
	} moment;
	bool has_been_busy;
} settings[] = {
	{0, 0, BEFORE_THE_LANE, false},
	{128 * KIB, MIB, BEFORE_THE_LANE, false},
	{128 * KIB, MIB, ON_THE_LANE, false},
	{4 * MIB, 4 * MIB, BEFORE_THE_LANE, false},
	{4 * MIB, 4 * MIB, ON_THE_LANE, false},
	{4 * MIB, 0, WITH_UNREAD_BYTES, false},
	{32 * KIB, 2 * MIB, WITH_UNREAD_BYTES, false},
	{0, 128 * KIB, ON_THE_LANE, false},
	{64 * KIB, 0, ON_THE_LANE, false},
	{0, 0, BEFORE_THE_LANE, true},
	{0, 2 * MIB, ON_THE_LANE, true},
	/* The resend fills more of the leg than the kernel reports room in. */
	{208 * KIB, 0, WITH_UNREAD_BYTES, false},
};

static const struct setting *setting;

static void size_buffers(struct end *end, size_t unused)
{
	(void)unused;
	if (setting->send_buffer)
		set_option(end->fd, SOL_SOCKET, SO_SNDBUF, (int)setting->send_buffer);
	if (setting->receive_buffer)
		set_option(end->fd, SOL_SOCKET, SO_RCVBUF, (int)setting->receive_buffer);
}

static void size_both(struct peer *peer, struct end *end)
{
	size_buffers(end, 0);
	peer_do(peer, size_buffers, 0);
}

static void read_both(struct peer *peer, struct end *end, size_t size)
{
	peer_begin(peer, end_receive, size);
	end_receive(end, size);
	peer_await(peer);
}

/* In large calls and without checking, since only a fast reader makes TCP's buffers grow. */
static void move_bursts(struct end *end, size_t speaks_first)
{
	static char bytes[BURST];

	for (size_t turn = 0; turn < (verbs_expected() ? 6 : 30); turn++)
		expect(turn % 2 == speaks_first ? recv(end->fd, bytes, BURST, MSG_WAITALL)
						: send(end->fd, bytes, BURST, 0),
		       BURST);
}

static struct end open_with_history(struct peer *peer, bool is_twin)
{
	struct end end = peer_connect(peer);
	size_t unread = setting->moment == WITH_UNREAD_BYTES ? 40 * KIB : 0;

	if (setting->moment == BEFORE_THE_LANE)
		size_both(peer, &end);
	if (is_twin)
		expect(fclose(fdopen(dup(end.fd), "r")), 0);
	else
		peer_reach_lane(peer, &end);
	end_send(&end, unread);
	peer_do(peer, end_send, unread);
	if (setting->moment != BEFORE_THE_LANE)
		size_both(peer, &end);
	read_both(peer, &end, unread);
	/* Plain TCP may grow the twin's buffers and not the next one's. A lane must always grow. */
	if (setting->has_been_busy && (lanes_expected() || !is_twin)) {
		peer_begin(peer, move_bursts, false);
		move_bursts(&end, true);
		peer_await(peer);
	}
	return end;
}

/* Once a writer has blocked, TCP wakes it only when a third of its buffer is free. */
static size_t what_tcp_takes(end_action *writer)
{
	struct peer peer;
	struct end twin = open_with_history(&peer, true);
	size_t at_once = send_until_refused(&twin), size = (at_once + fill(&twin)) / 4 * 3;

	if (writer == end_send)
		size = MIN(size, at_once / 8 * 7);
	peer_finish(&peer);
	end_close(&twin, 0);
	return MIN(size, MOST_ASKED);
}

static void send_without_blocking(struct end *end, size_t size)
{
	int64_t deadline = now_ms() + 2 * PATIENCE_MS;
	char piece[64 * KIB];

	while (size) {
		seeded_fill(end->out, piece, sizeof(piece));
		ssize_t sent = send(end->fd, piece, size < sizeof(piece) ? size : sizeof(piece),
				    MSG_DONTWAIT);
		if (sent > 0) {
			end->out.offset += (size_t)sent;
			size -= (size_t)sent;
			continue;
		}
		expect_error(sent, EAGAIN);
		if (now_ms() > deadline)
			ck_abort_msg("there is no room for the last %zu bytes", size);
		poll(&(struct pollfd){.fd = end->fd, .events = POLLOUT}, 1, MOMENT_MS);
	}
}

static end_action *const writers[] = {end_send, send_without_blocking};

START_TEST(both_write_before_either_reads)
{
	end_action *writer = writers[_i % COUNT(writers)];
	struct peer peer;

	setting = &settings[_i / COUNT(writers)];
	size_t size = what_tcp_takes(writer);
	struct end end = open_with_history(&peer, false);
	for (int round = 0; round < 2; round++) {
		peer_begin(&peer, writer, size);
		writer(&end, size);
		peer_await(&peer);
		read_both(&peer, &end, size);
		peer_reach_lane(&peer, &end);
	}
	peer_finish(&peer);
}
END_TEST

START_TEST(a_stopped_reader_is_sent_as_much)
{
	end_action *writer = writers[_i % COUNT(writers)];
	struct peer peer;

	setting = &settings[_i / COUNT(writers)];
	size_t size = what_tcp_takes(writer);
	struct end end = open_with_history(&peer, false);
	peer_stop(&peer);
	writer(&end, size);
	peer_continue(&peer);
	peer_do(&peer, end_receive, size);
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

START_TEST(one_thread_writes_at_both_ends)
{
	end_action *writer = writers[_i];

	setting = &settings[0];
	size_t size = what_tcp_takes(writer);
	pair_open(&pair);
	writer(&pair.client, size);
	writer(&pair.server, size);
	end_receive(&pair.client, size);
	end_receive(&pair.server, size);
	pair_reach_lane(&pair);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("buffers");
	int rows = COUNT(settings) * COUNT(writers);

	add_table(suite, "both", both_write_before_either_reads, rows, 13);
	add_table(suite, "stopped", a_stopped_reader_is_sent_as_much, rows, rows);
	add_table(suite, "thread", one_thread_writes_at_both_ends, COUNT(writers), COUNT(writers));
	return suite;
}
