/*
 * A socket that is passed on, or taken by pidfd_getfd(), stays on TCP for good. The process that
 * sees this need not be the one with the lane, and the two share nothing but the socket. So they
 * talk through its TCP_SYNCNT, which a connection never uses.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include "core/process.h"
#include "stream/internal.h"

/* The largest values that the option takes. */
enum mark {
	MARK_LEASED = 125,
	MARK_WANTED, /* the process with the lease is to leave, and then to mark it as passed */
	MARK_PASSED,
};

/* That process may be stopped. */
#define WAIT_LIMIT (500 * MILLISECOND)
#define LOOK_INTERVAL (200 * MICROSECOND)

static int get_mark(int fd)
{
	return sys_get_int_option(fd, IPPROTO_TCP, TCP_SYNCNT);
}

static void set_mark(int fd, int mark)
{
	sys_set_int_option(fd, IPPROTO_TCP, TCP_SYNCNT, mark);
}

void passing_announce(int fd)
{
	struct address peer;
	struct stat file;

	/* The option still counts for a socket that has yet to connect, and a listener hands it on.
	 */
	if (process_is_released() || fstat(fd, &file) || !S_ISSOCK(file.st_mode) ||
	    !process_may_follow() || !address_of_peer(&peer, fd))
		return;

	int mark = get_mark(fd);

	if (mark == MARK_LEASED) {
		set_mark(fd, mark = MARK_WANTED);
		/* Setting this wakes whoever watches the socket for room, as a lease does. */
		sys_set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
				   sys_get_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
	}
	for (uint64_t deadline = clock_after(WAIT_LIMIT);
	     mark == MARK_WANTED && clock_until(deadline); mark = get_mark(fd))
		clock_sleep(LOOK_INTERVAL);
	if (mark > 0)
		set_mark(fd, MARK_PASSED);
}

int passing_check(struct stream *stream)
{
	int mark = get_mark(stream->leg.fd);

	if (mark >= MARK_WANTED && !stream->fallback.for_good)
		fallback_for_good(stream, REASON_PASSED);
	return mark;
}

void passing_begin_lease(struct stream *stream)
{
	stream->syn_count = passing_check(stream);
	if (stream->syn_count < MARK_WANTED)
		set_mark(stream->leg.fd, MARK_LEASED);
}

void passing_end_lease(struct stream *stream)
{
	if (stream->leg.fd >= 0)
		set_mark(stream->leg.fd,
			 passing_check(stream) >= MARK_WANTED ? MARK_PASSED : stream->syn_count);
}
