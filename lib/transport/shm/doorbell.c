#include "transport/shm/doorbell.h"

#include <arpa/inet.h>
#include <limits.h>
#include <linux/filter.h>
#include <string.h>
#include <sys/un.h>

#include "base/fork.h"
#include "base/heap.h"
#include "base/io.h"
#include "base/lock.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "base/text.h"
#include "transport/shm/bell_line.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "wait/service.h"
#include "wait/source.h"

#define NAME_PREFIX "rspreload/bell/"
#define NAME_DIGITS 16
#define RINGS_AT_ONCE 32
/* The kernel's default for net.unix.max_dgram_qlen. */
#define DEFAULT_QUEUE_LENGTH 10
#define RETRY_LIMIT (64 * MILLISECOND)
/* Searching every bell takes one part in so many of the time, by whether that has found any. */
#define FRUITFUL_SEARCH_SHARE 4
#define FRUITLESS_SEARCH_SHARE 256
#define RECENT_COUNT 128

struct ring_message {
	uint32_t secret, number;
};

static struct doorbell {
	/* These change only on the service thread, and only while there is no bell. */
	_Atomic bool is_open; /* doorbell_prepare() takes this and `has_outer` as hints */
	struct source source;
	struct bell_address address;
	long queue_length;

	/* The socket for peers in other network namespaces. Service thread only. */
	_Atomic bool has_outer;
	struct source outer;
	int outer_handle; /* in the private table */

	/* Guards the fields down to retry_lock. Only the service thread changes the table. */
	struct lock lock;
	struct bell **bells;
	uint32_t capacity, first_free;
	struct list by_recency; /* every bell; the last has been rung last */
	uint64_t next_search;
	unsigned search_share;
	struct ring_message rings[RINGS_AT_ONCE];
	struct iovec parts[RINGS_AT_ONCE];
	struct mmsghdr messages[RINGS_AT_ONCE];

	/* Guards the rest. Only the service's lock is taken under it. */
	struct lock retry_lock;
	struct list retries;
	uint64_t retry_interval;
} doorbell;

static void retry_rings(struct job *job);
static void close_doorbell(struct job *job);

static struct job retry_job = {.run = retry_rings};
static struct job close_job = {.run = close_doorbell};

/* A peer chooses only the digits, so it cannot aim us at somebody else's socket. */
static socklen_t name_socket(struct sockaddr_un *address, uint64_t name)
{
	char *digits = address->sun_path + sizeof(NAME_PREFIX);

	address->sun_family = AF_UNIX;
	memcpy(address->sun_path, "\0" NAME_PREFIX, sizeof(NAME_PREFIX));
	for (int i = 0; i < NAME_DIGITS; i++, name >>= 4)
		digits[i] = "0123456789abcdef"[name & 0xf];
	return (socklen_t)(digits + NAME_DIGITS - (char *)address);
}

/* False if it is worth trying again. A peer that has gone is noticed by other means. */
static bool send_ring(int fd, const struct bell_address *to, const struct bell_line *line)
{
	struct ring_message message = {to->secret, to->number};
	struct sockaddr_un address;
	socklen_t length = name_socket(&address, to->name);
	long result = line ? sys_send(line->fd, &message, sizeof(message), MSG_DONTWAIT)
			   : sys_call(SYS_sendto, fd, &message, sizeof(message),
				      MSG_DONTWAIT | MSG_NOSIGNAL, &address, length);

	return result != -EAGAIN && result != -ENOBUFS && result != -ENOMEM;
}

void bell_ring_peer(struct bell *bell)
{
	if (likely(send_ring(doorbell.source.fd, &bell->peer, bell->line)))
		return;
	*bell->peer_missed = true;
	/* The peer may have emptied its queue, and searched, before that mark was there. */
	if (send_ring(doorbell.source.fd, &bell->peer, bell->line))
		return;
	lock_acquire(&doorbell.retry_lock);
	if (!doorbell.retries.first || doorbell.retry_interval > MILLISECOND)
		service_post_at(&retry_job, clock_after(MILLISECOND));
	doorbell.retry_interval = MILLISECOND;
	if (!bell->retry.list)
		list_append(&doorbell.retries, &bell->retry);
	lock_release(&doorbell.retry_lock);
}

/* Unread datagrams count against their sender, so stopped peers may have used up our socket. */
static int ring_from_new_socket(void *argument)
{
	const struct bell *bell = argument;
	int fd = sys_socket(AF_UNIX, SOCK_DGRAM, 0);
	bool is_done = fd >= 0 && send_ring(fd, &bell->peer, NULL);

	own_fd_close(fd);
	return is_done;
}

static void retry_rings(struct job *job)
{
	lock_acquire(&doorbell.retry_lock);
	list_each(bell, &doorbell.retries, struct bell, retry)
		if (!*bell->peer_missed || send_ring(doorbell.source.fd, &bell->peer, bell->line) ||
		    (!bell->line && sys_poll_now(doorbell.source.fd, POLLOUT) == 0 &&
		     in_private_table(ring_from_new_socket, bell)))
			list_remove(&bell->retry);
	if (doorbell.retries.first)
		service_post_at(job, clock_after(doorbell.retry_interval));
	if (doorbell.retry_interval < RETRY_LIMIT)
		doorbell.retry_interval *= 2;
	lock_release(&doorbell.retry_lock);
}

static void answer(struct bell *bell)
{
	list_remove(&bell->recency);
	list_append(&doorbell.by_recency, &bell->recency);
	bell->rung(bell);
}

/* Looks at the bells that have been rung last, and returns whether any had missed a ring. */
static bool answer_missed(size_t count)
{
	struct link *link = doorbell.by_recency.last;
	bool any = false;

	for (; link && count; count--) {
		struct bell *bell = container_of(link, struct bell, recency);

		link = link->previous;
		if (*bell->own_missed && atomic_exchange(bell->own_missed, false)) {
			answer(bell);
			any = true;
		}
	}
	return any;
}

/*
 * After a full queue: quicker than waiting for the peers to ring again. A few busy lanes can fill
 * the queue, and must not pay for thousands of quiet ones, so those are searched less often.
 */
static void search_for_missed_rings(void)
{
	answer_missed(RECENT_COUNT);
	if (doorbell.by_recency.count <= RECENT_COUNT || clock_until(doorbell.next_search))
		return;
	uint64_t began = clock_of_thread();
	doorbell.search_share =
		answer_missed(SIZE_MAX) || !doorbell.search_share
			? FRUITFUL_SEARCH_SHARE
			: (unsigned)size_min(2UL * doorbell.search_share, FRUITLESS_SEARCH_SHARE);
	doorbell.next_search = clock_next_turn(began, doorbell.search_share);
}

static void drain(struct source *source)
{
	long total = 0, count;

	lock_acquire(&doorbell.lock);
	/* Bounded, so that a peer that never stops ringing cannot keep us here. */
	do {
		count = sys_call(SYS_recvmmsg, source->fd, doorbell.messages, RINGS_AT_ONCE,
				 MSG_DONTWAIT);
		for (long i = 0; i < count; i++) {
			uint32_t number = doorbell.rings[i].number;

			if (doorbell.messages[i].msg_len == sizeof(struct ring_message) &&
			    number < doorbell.capacity && doorbell.bells[number])
				answer(doorbell.bells[number]);
		}
		total += count;
	} while (count == RINGS_AT_ONCE && total <= doorbell.queue_length);
	/* The kernel queues one more than its limit. */
	if (total > doorbell.queue_length)
		search_for_missed_rings();
	lock_release(&doorbell.lock);
}

static int admit_only_secret(int fd)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct ring_message, secret)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ntohl(doorbell.address.secret), 0, 1),
		BPF_STMT(BPF_RET | BPF_K, sizeof(struct ring_message)),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	struct sock_fprog program;

	memset(&program, 0, sizeof(program));
	program.len = ARRAY_SIZE(code);
	program.filter = code;
	return sys_setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

static int bind_doorbell(int fd)
{
	struct sockaddr_un address;
	long result = sys_call(SYS_getrandom, &doorbell.address, sizeof(doorbell.address), 0);

	if (result < 0)
		return (int)result;
	/* Without the filter, a stranger could at worst wake us for nothing. */
	admit_only_secret(fd);
	foreign_refuse_descriptors(fd);
	sys_set_int_option(fd, SOL_SOCKET, SO_SNDBUF, INT_MAX);
	return (int)sys_call(SYS_bind, fd, &address, name_socket(&address, doorbell.address.name));
}

static int open_doorbell(void)
{
	int fd = bell_socket_take();
	int error = fd < 0 ? fd : bind_doorbell(fd);

	doorbell.queue_length =
		text_file_number("/proc/sys/net/unix/max_dgram_qlen", DEFAULT_QUEUE_LENGTH);
	for (size_t i = 0; i < RINGS_AT_ONCE; i++) {
		doorbell.parts[i] = (struct iovec){&doorbell.rings[i], sizeof(doorbell.rings[i])};
		doorbell.messages[i].msg_hdr =
			(struct msghdr){.msg_iov = &doorbell.parts[i], .msg_iovlen = 1};
	}
	doorbell.source = (struct source){.fd = fd, .drain = drain};
	if (!error)
		error = source_add(&doorbell.source);
	if (error) {
		own_fd_close(fd);
		return error;
	}
	doorbell.is_open = true;
	service_on_stop(&close_job);
	return 0;
}

static int open_outer(int fd, int directory)
{
	foreign_refuse_descriptors(fd);
	doorbell.outer_handle = bell_line_make_handle(fd, directory);
	if (doorbell.outer_handle < 0)
		return doorbell.outer_handle;
	admit_only_secret(fd);
	doorbell.outer = (struct source){.fd = fd, .drain = drain};
	int error = source_add(&doorbell.outer);
	if (error)
		meeting_close_private(doorbell.outer_handle);
	return error;
}

static int find_handle(void *directory)
{
	int error = doorbell.is_open ? 0 : open_doorbell();

	if (error || doorbell.has_outer)
		return error ? error : doorbell.outer_handle;
	int fd = bell_socket_take();
	error = fd < 0 ? fd : open_outer(fd, *(int *)directory);
	if (error) {
		own_fd_close(fd);
		return error;
	}
	doorbell.has_outer = true;
	return doorbell.outer_handle;
}

int doorbell_handle(int directory)
{
	return in_programs_table(find_handle, &directory);
}

void doorbell_prepare(bool for_other_namespace)
{
	bell_sockets_make(!doorbell.is_open + (for_other_namespace ? 1 + !doorbell.has_outer : 0));
}

static void close_doorbell(struct job *job)
{
	(void)job;
	if (doorbell.has_outer) {
		source_remove(&doorbell.outer);
		own_fd_close(doorbell.outer.fd);
		meeting_close_private(doorbell.outer_handle);
	}
	source_remove(&doorbell.source);
	service_cancel(&retry_job);
	own_fd_close(doorbell.source.fd);
	heap_give(doorbell.bells);
	doorbell.bells = NULL;
	doorbell.capacity = doorbell.first_free = 0;
	doorbell.is_open = doorbell.has_outer = false;
}

static int grow_table(void)
{
	uint32_t capacity = doorbell.capacity ? 2 * doorbell.capacity : RINGS_AT_ONCE;
	struct bell **bells = heap_resize(doorbell.bells, capacity * sizeof(struct bell *));

	if (!bells)
		return -ENOMEM;
	doorbell.bells = bells;
	doorbell.capacity = capacity;
	return 0;
}

static int add_bell(void *argument)
{
	struct bell *bell = argument;
	int error = doorbell.is_open ? 0 : open_doorbell();

	if (error)
		return error;
	lock_acquire(&doorbell.lock);
	while (doorbell.first_free < doorbell.capacity && doorbell.bells[doorbell.first_free])
		doorbell.first_free++;
	if (doorbell.first_free == doorbell.capacity)
		error = grow_table();
	if (!error) {
		bell->own = doorbell.address;
		bell->own.number = doorbell.first_free;
		doorbell.bells[bell->own.number] = bell;
		list_append(&doorbell.by_recency, &bell->recency);
	}
	lock_release(&doorbell.lock);
	return error;
}

int bell_open(struct bell *bell)
{
	return doorbell.is_open ? add_bell(bell) : in_programs_table(add_bell, bell);
}

void bell_close(struct bell *bell)
{
	lock_acquire(&doorbell.lock);
	doorbell.bells[bell->own.number] = NULL;
	list_remove(&bell->recency);
	if (bell->own.number < doorbell.first_free)
		doorbell.first_free = bell->own.number;
	lock_release(&doorbell.lock);

	lock_acquire(&doorbell.retry_lock);
	list_remove(&bell->retry);
	lock_release(&doorbell.retry_lock);
	bell_line_put(bell->line);
	bell->line = NULL;
}

static void forget_in_child(void)
{
	bell_lines_forget_in_child();
	doorbell = (struct doorbell){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_DOORBELL, (struct fork_hooks){.child = forget_in_child});
}
