#include "rsocket/datagram/datagram.h"

#include <rdma/rsocket.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "rsocket/common/name.h"
#include "rsocket/common/waiting.h"
#include "rsocket/datagram/peers.h"
#include "wait/descriptor.h"

/* Bounds the time that a flood of packets without payload can take from one call. */
#define PACKETS_AT_ONCE 256
#define USUAL_INLINE 64

static struct pool datagram_pool = {.size = sizeof(struct datagram)};

/* False if the UDP socket has nothing more. */
static bool take_from_udp(struct datagram *datagram)
{
	union socket_address from;
	socklen_t length = sizeof(from);
	struct udp_header header;
	long size = sys_call(SYS_recvfrom, datagram->fd, datagram->packet, PACKET_BYTES,
			     MSG_DONTWAIT | MSG_TRUNC, &from, &length);

	if (size < 0) {
		if (size != -EAGAIN)
			datagram->error = (int)-size;
		return false;
	}
	if (size > PACKET_BYTES || !address_from_socket(&datagram->sender, &from.any, length))
		return true;
	datagram->start = udp_header_decode(datagram->packet, size,
					    address_is_v4(&datagram->sender), &header);
	if (!datagram->start)
		return true;
	peers_hear(datagram, &datagram->sender, header);
	datagram->size = size - datagram->start;
	datagram->staged = header.operation == UDP_DATA;
	return true;
}

static bool take_from_queue(struct datagram *datagram, struct queue *queue)
{
	const struct address *sender = &datagram->sender, *remote = &datagram->remote;
	ssize_t size = queue_recv(queue, datagram->packet, &datagram->sender);

	if (size < 0)
		return false;
	datagram->start = 0;
	datagram->size = size;
	if (datagram->connected)
		datagram->staged =
			sender->port == remote->port && address_same_host(sender, remote);
	else
		datagram->staged = address_is_v4(sender) == address_is_v4(&queue->address);
	return true;
}

/* UDP comes first, since a peer's earliest datagrams came that way. */
static bool stage(struct datagram *datagram)
{
	if (datagram->staged)
		return true;
	for (int i = 0; i < PACKETS_AT_ONCE && !datagram->staged && take_from_udp(datagram); i++)
		;
	list_each(queue, &datagram->queues, struct queue, link)
		while (!datagram->staged && take_from_queue(datagram, queue))
			;
	datagram->arrivals += datagram->staged;
	return datagram->staged;
}

static int take_error(struct datagram *datagram)
{
	int error = datagram->error;

	datagram->error = 0;
	return error;
}

static void poll_datagram(struct endpoint *endpoint, uint32_t wanted, bool arm,
			  struct readiness *ready)
{
	struct datagram *datagram = datagram_of(endpoint);
	bool reads = wanted & (POLLIN | POLLRDNORM);

	lock_acquire(&datagram->lock);
	if (reads && arm)
		list_each(queue, &datagram->queues, struct queue, link)
			queue_arm(queue);
	/* A datagram that is staged no longer wakes the others who sleep on the UDP socket. */
	bool was_staged = datagram->staged;
	if (reads && stage(datagram))
		ready->events |= POLLIN | POLLRDNORM;
	if (datagram->staged && !was_staged)
		endpoint_notify(endpoint);
	if (wanted & (POLLOUT | POLLWRNORM))
		ready->events |= sys_poll_now(datagram->fd, POLLOUT | POLLWRNORM);
	if (datagram->reads_ended)
		ready->events |= POLLIN | POLLRDNORM | POLLRDHUP;
	if (datagram->reads_ended && datagram->writes_ended)
		ready->events |= POLLHUP;
	if (datagram->error)
		ready->events |= POLLERR;
	ready->kernel_events = (reads ? POLLIN : 0) | (wanted & ~ready->events & POLLOUT);
	ready->has_kernel_fd = true;
	ready->kernel_fd = datagram->fd;
	ready->input_edge = datagram->arrivals;
	ready->output_edge = datagram->refusals;
	lock_release(&datagram->lock);
}

static ssize_t send_locked(struct datagram *datagram, struct io *io, const struct address *to)
{
	if (!to && !datagram->connected)
		return -EDESTADDRREQ;
	if (!to)
		to = &datagram->remote;
	if (io->left > PACKET_BYTES - udp_header_length(address_is_v4(to)))
		return -EMSGSIZE;
	if (datagram->error)
		return -take_error(datagram);
	if (datagram->writes_ended)
		return -EPIPE;

	struct peer *peer = peers_find(datagram, to);
	if (peer && peer_send(peer, io))
		return (ssize_t)io->left;
	/* A program that only sends must still hear the replies. */
	if (peer && peer->queue && !datagram->staged && stage(datagram))
		endpoint_notify(&datagram->endpoint);
	return peer_send_by_udp(datagram, peer, to, UDP_DATA, *io);
}

static ssize_t send_to(struct datagram *datagram, struct io *io, int flags,
		       const struct address *to)
{
	if (flags & MSG_OOB)
		return -EOPNOTSUPP;
	lock_acquire(&datagram->lock);
	ssize_t result = send_locked(datagram, io, to);
	datagram->refusals += result == -EAGAIN;
	lock_release(&datagram->lock);
	if (result > 0)
		io_skip(io, result);
	return result;
}

/* For sendfile() and the like. */
static ssize_t send_to_remote(struct endpoint *endpoint, struct io *io, int flags)
{
	return send_to(datagram_of(endpoint), io, flags, NULL);
}

ssize_t datagram_send(struct endpoint *endpoint, int fd, const struct msghdr *message, int flags)
{
	struct datagram *datagram = datagram_of(endpoint);
	const struct sockaddr *given = message->msg_namelen ? message->msg_name : NULL;
	uint64_t deadline = FOREVER;
	struct name to;
	struct io io;
	ssize_t result = io_init(&io, message->msg_iov, message->msg_iovlen);

	if (!result && given) {
		result = name_take(&to, AF_INET, given, message->msg_namelen);
		/* An IPv6 socket takes either family. */
		if (result == -EAFNOSUPPORT)
			result = name_take(&to, datagram->family, given, message->msg_namelen);
	}
	while (!result &&
	       (result = send_to(datagram, &io, flags, given ? &to.ip : NULL)) == -EAGAIN)
		result = wait_to_retry(endpoint, fd, POLLOUT, flags, &deadline);
	return result;
}

static ssize_t recv_locked(struct datagram *datagram, struct io *io, struct msghdr *message,
			   int flags)
{
	if (!stage(datagram)) {
		if (datagram->error || !datagram->reads_ended)
			return datagram->error ? -take_error(datagram) : -EAGAIN;
		message->msg_namelen = message->msg_controllen = message->msg_flags = 0;
		return 0;
	}
	size_t size = size_min(datagram->size, io->left);
	struct name sender = {.ip = datagram->sender};
	int error = 0;

	/* As in UDP, a datagram that meets a fault is lost. */
	datagram->staged = flags & MSG_PEEK;
	if (!io_give_scattered(io, datagram->packet + datagram->start, size))
		return -EFAULT;
	if (message->msg_name)
		error = name_give(&sender, datagram->family, message->msg_name,
				  &message->msg_namelen);
	message->msg_controllen = 0;
	message->msg_flags = size < datagram->size ? MSG_TRUNC : 0;
	return error ? error : (ssize_t)(flags & MSG_TRUNC ? datagram->size : size);
}

ssize_t datagram_recv(struct endpoint *endpoint, int fd, struct msghdr *message, int flags)
{
	struct datagram *datagram = datagram_of(endpoint);
	uint64_t deadline = FOREVER;
	struct io io;
	ssize_t result = io_init(&io, message->msg_iov, message->msg_iovlen);

	if (result || flags & MSG_ERRQUEUE)
		return result ? result : -EAGAIN;
	do {
		lock_acquire(&datagram->lock);
		result = recv_locked(datagram, &io, message, flags);
		lock_release(&datagram->lock);
	} while (result == -EAGAIN &&
		 !(result = wait_to_retry(endpoint, fd, POLLIN, flags, &deadline)));
	return result;
}

int datagram_next_size(struct endpoint *endpoint)
{
	struct datagram *datagram = datagram_of(endpoint);

	lock_acquire(&datagram->lock);
	int size = stage(datagram) ? (int)datagram->size : 0;
	lock_release(&datagram->lock);
	if (size)
		endpoint_notify(endpoint);
	return size;
}

int datagram_connect(struct endpoint *endpoint, int fd, const struct sockaddr *address,
		     socklen_t length)
{
	struct datagram *datagram = datagram_of(endpoint);

	lock_acquire(&datagram->lock);
	int error = (int)sys_call(SYS_connect, fd, address, length);
	datagram->connected = address_of_peer(&datagram->remote, fd);
	lock_release(&datagram->lock);
	return error;
}

/* The kernel shuts an unconnected socket down too, though it answers ENOTCONN. */
int datagram_shutdown(struct endpoint *endpoint, int fd, int how)
{
	struct datagram *datagram = datagram_of(endpoint);
	int error = (int)sys_call(SYS_shutdown, fd, how);

	if (error && error != -ENOTCONN)
		return error;
	lock_acquire(&datagram->lock);
	datagram->reads_ended |= how != SHUT_WR;
	datagram->writes_ended |= how != SHUT_RD;
	datagram->arrivals++;
	lock_release(&datagram->lock);
	endpoint_notify(endpoint);
	return error;
}

int datagram_set_option(struct endpoint *endpoint, int fd, int level, int name, const void *value,
			socklen_t length)
{
	struct datagram *datagram = datagram_of(endpoint);
	struct address local = {0};
	int error = level == SOL_RDMA ? 0 : sys_setsockopt(fd, level, name, value, length);

	endpoint_load_settings(endpoint, fd);
	if (error || !option_is_size(level, name))
		return error;
	address_of_local_end(&local, fd);
	lock_acquire(&datagram->lock);
	error = option_set_size(&datagram->sizes, local.port, level, name, value, length);
	lock_release(&datagram->lock);
	return error;
}

int datagram_get_option(struct endpoint *endpoint, int fd, int level, int name, void *value,
			socklen_t *length)
{
	struct datagram *datagram = datagram_of(endpoint);
	int error;

	lock_acquire(&datagram->lock);
	if (level == SOL_RDMA)
		error = option_get_size(datagram->sizes, level, name, value, length);
	else if (level == SOL_SOCKET && name == SO_ERROR && datagram->error)
		error = option_give_number(take_error(datagram), value, length);
	else
		error = (int)sys_call(SYS_getsockopt, fd, level, name, value, length);
	lock_release(&datagram->lock);
	return error;
}

static void forget_fd(struct endpoint *endpoint, int fd)
{
	struct datagram *datagram = datagram_of(endpoint);

	lock_acquire(&datagram->lock);
	if (datagram->fd == fd) {
		int other = descriptor_next(0, endpoint);

		datagram->owns_fd = other < 0;
		datagram->fd = other < 0 ? own_fd_duplicate(fd) : other;
	}
	lock_release(&datagram->lock);
}

static void close_datagram(struct endpoint *endpoint)
{
	struct datagram *datagram = datagram_of(endpoint);

	lock_acquire(&datagram->lock);
	if (datagram->owns_fd)
		own_fd_close(datagram->fd);
	datagram->fd = -1;
	datagram->closed = datagram->udp_only = true;
	if (datagram->holds_service)
		service_post(&datagram->job);
	lock_release(&datagram->lock);
}

static void free_datagram(struct endpoint *endpoint)
{
	pool_give(&datagram_pool, datagram_of(endpoint));
}

static const struct endpoint_ops datagram_ops = {
	.kind = ENDPOINT_DATAGRAM,
	.poll = poll_datagram,
	.send = send_to_remote,
	.forget_fd = forget_fd,
	.close = close_datagram,
	.free = free_datagram,
};

int datagram_install(int fd, int family, const struct rsocket_settings *settings)
{
	struct datagram *datagram = pool_take(&datagram_pool);

	if (!datagram)
		return -ENOMEM;
	datagram->fd = fd;
	datagram->family = family;
	datagram->sizes = settings->sizes;
	if (!datagram->sizes.inline_bytes)
		datagram->sizes.inline_bytes = USUAL_INLINE;
	datagram->udp_only = settings->via == RSOCKET_VIA_SHM;
	datagram->job.run = peers_run;
	endpoint_init(&datagram->endpoint, &datagram_ops, true);
	endpoint_load_settings(&datagram->endpoint, fd);
	datagram->endpoint.spin = settings->spin;

	int error = descriptor_install(fd, &datagram->endpoint);
	endpoint_put(&datagram->endpoint);
	return error;
}

/* The queues are the parent's, and the UDP socket goes on working. */
static void keep_only_udp(struct endpoint *endpoint, int fd)
{
	struct datagram *datagram = datagram_of(endpoint);

	if (endpoint->ops != &datagram_ops)
		return;
	datagram->lock = (struct lock){0};
	datagram->queues = (struct list){0};
	datagram->fd = fd;
	datagram->udp_only |= datagram->holds_service;
	datagram->owns_fd = datagram->staged = datagram->holds_service = false;
}

static void disown_in_child(void)
{
	descriptor_visit(keep_only_udp);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_DATAGRAMS, (struct fork_hooks){.child = disown_in_child});
}
