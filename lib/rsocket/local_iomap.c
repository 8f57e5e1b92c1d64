/*
 * Mappings between processes on one host. They are announced, and written, by messages on the Unix
 * socket, which the receiver's service thread takes in whatever its program is doing.
 *
 * The calls that send need the rsocket's send lock, and give -EAGAIN when the socket is full.
 */
#include <sys/epoll.h>

#include "base/heap.h"
#include "rsocket/internal.h"

#define PEER_MAPPINGS_LIMIT 32768
#define WRITE_BYTES_LIMIT ((size_t)32 * 1024)
/* More than the socket holds, so that only a peer that keeps on writing is cut short. */
#define MESSAGES_AT_ONCE 4096

enum message_kind {
	MESSAGE_MAP,
	MESSAGE_UNMAP,
	MESSAGE_WRITE, /* the bytes follow */
};

struct message {
	uint32_t kind, size;
	uint64_t offset;
};

struct mapping {
	struct link link;
	char *buffer; /* NULL for the peer's */
	uint64_t offset;
	size_t size;
	bool remote; /* the other end may write it */
};

static struct mapping *add(struct list *list, void *buffer, uint64_t offset, size_t size,
			   bool remote)
{
	struct mapping *mapping = heap_take(sizeof(*mapping));

	if (mapping) {
		*mapping = (struct mapping){
			.buffer = buffer, .offset = offset, .size = size, .remote = remote};
		list_append(list, &mapping->link);
	}
	return mapping;
}

static void drop(struct mapping *mapping)
{
	list_remove(&mapping->link);
	heap_give(mapping);
}

static struct mapping *find(const struct list *list, uint64_t offset)
{
	list_each(mapping, list, struct mapping, link)
		if (mapping->remote && offset >= mapping->offset &&
		    offset - mapping->offset < mapping->size)
			return mapping;
	return NULL;
}

void local_iomap_clear(struct rsocket_iomap *iomap)
{
	list_each(mapping, &iomap->own, struct mapping, link)
		drop(mapping);
	list_each(mapping, &iomap->peers, struct mapping, link)
		drop(mapping);
}

/* A write that crossed an unmapping is dropped. Programs poll the last byte, so it comes last. */
static size_t aim_write(const struct rsocket_iomap *iomap, const struct message *message,
			struct iovec *parts)
{
	const struct mapping *target = find(&iomap->own, message->offset);

	if (!target || !message->size ||
	    message->size > target->size - (message->offset - target->offset))
		return 0;

	char *to = target->buffer + (message->offset - target->offset);
	parts[0] = (struct iovec){to, message->size - 1};
	parts[1] = (struct iovec){to + message->size - 1, 1};
	return 2;
}

static int receive_one(struct rsocket_iomap *iomap, int fd)
{
	struct message message = {0}, again;
	struct iovec parts[3] = {{&again, sizeof(again)}};
	struct msghdr header = {.msg_iov = parts, .msg_iovlen = 1};
	ssize_t size = sys_recv(fd, &message, sizeof(message), MSG_PEEK);

	/* The peer's close is reported first, and what it had sent is still there. */
	if (size == -ECONNRESET)
		return 0;
	if (size != sizeof(message))
		return size < 0 ? (int)size : -EPROTO;
	if (message.kind == MESSAGE_WRITE)
		header.msg_iovlen += aim_write(iomap, &message, parts + 1);
	size = sys_call(SYS_recvmsg, fd, &header, 0);
	if (size < 0)
		return size == -ECONNRESET ? 0 : (int)size;

	switch (message.kind) {
	case MESSAGE_MAP:
		if (iomap->peers.count >= PEER_MAPPINGS_LIMIT)
			return -EPROTO;
		return add(&iomap->peers, NULL, message.offset, message.size, true) ? 0 : -ENOMEM;
	case MESSAGE_UNMAP:
		list_each(mapping, &iomap->peers, struct mapping, link) {
			if (mapping->offset == message.offset && mapping->size == message.size) {
				drop(mapping);
				break;
			}
		}
		return 0;
	default:
		return message.kind == MESSAGE_WRITE ? 0 : -EPROTO;
	}
}

bool local_iomap_receive(struct rsocket *rsocket)
{
	int error = 0;

	lock_acquire(&rsocket->iomap.lock);
	for (int i = 0; i < MESSAGES_AT_ONCE && !error; i++)
		error = receive_one(&rsocket->iomap, rsocket->unix_fd);
	lock_release(&rsocket->iomap.lock);
	return !error || error == -EAGAIN;
}

static int send_message(struct rsocket *rsocket, enum message_kind kind, uint64_t offset,
			size_t size, const void *bytes)
{
	struct message message = {kind, (uint32_t)size, offset};
	struct iovec parts[] = {{&message, sizeof(message)}, {(void *)bytes, size}};
	struct msghdr header = {.msg_iov = parts, .msg_iovlen = bytes ? 2 : 1};
	long result = sys_call(SYS_sendmsg, rsocket->unix_fd, &header, MSG_NOSIGNAL);

	if (result != -EAGAIN)
		return result < 0 ? (int)result : 0;
	/* POLLOUT would not wait for a peer that has closed, or after our own shutdown. */
	if (rsocket->ending.writes_ended ||
	    flow_news(&rsocket->flow) & (LANE_HEARD(LANE_NOTE_CLOSED) | LANE_BROKEN))
		return -EPIPE;
	rsocket->iomap.write_is_pending = true;
	service_watch(rsocket->unix_fd, EPOLLIN | EPOLLOUT, &rsocket->job);
	return -EAGAIN;
}

int64_t local_iomap_map(struct rsocket *rsocket, void *buffer, size_t size, bool remote,
			int64_t offset)
{
	struct rsocket_iomap *iomap = &rsocket->iomap;
	struct mapping *mapping = NULL;

	if (offset == -1)
		offset = (intptr_t)buffer;
	lock_acquire(&iomap->lock);
	if (iomap->own.count < PEER_MAPPINGS_LIMIT)
		mapping = add(&iomap->own, buffer, offset, size, remote);
	int error = mapping ? 0 : -ENOMEM;
	if (mapping && remote) {
		iomap->expects_writes = true;
		error = send_message(rsocket, MESSAGE_MAP, offset, size, NULL);
		if (error)
			drop(mapping);
	}
	lock_release(&iomap->lock);
	return error ? error : offset;
}

int local_iomap_unmap(struct rsocket *rsocket, void *buffer, size_t size)
{
	struct rsocket_iomap *iomap = &rsocket->iomap;
	int error = -EINVAL;

	lock_acquire(&iomap->lock);
	list_each(mapping, &iomap->own, struct mapping, link) {
		if (mapping->buffer != buffer || mapping->size != size)
			continue;
		error = 0;
		if (mapping->remote &&
		    send_message(rsocket, MESSAGE_UNMAP, mapping->offset, size, NULL) == -EAGAIN)
			error = -EAGAIN;
		else
			drop(mapping);
		break;
	}
	lock_release(&iomap->lock);
	return error;
}

static size_t room_at(struct rsocket_iomap *iomap, uint64_t offset)
{
	lock_acquire(&iomap->lock);
	const struct mapping *target = find(&iomap->peers, offset);
	size_t room = target ? target->size - (offset - target->offset) : 0;
	lock_release(&iomap->lock);
	return room;
}

ssize_t local_iomap_write(struct rsocket *rsocket, const void *buffer, size_t size, uint64_t offset)
{
	size_t room = room_at(&rsocket->iomap, offset);

	/* The program may have heard of the mapping before our thread has. */
	if (!room && local_iomap_receive(rsocket))
		room = room_at(&rsocket->iomap, offset);
	if (!room)
		return -EINVAL;
	size = size_min(size_min(size, room), WRITE_BYTES_LIMIT);

	int error = send_message(rsocket, MESSAGE_WRITE, offset, size, buffer);
	return error ? error : (ssize_t)size;
}
