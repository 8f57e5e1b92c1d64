#include "rsocket/common/sizes.h"

#include <rdma/rsocket.h>

/* What is reported for a size that is left to the transport. */
#define USUAL_QUEUE 384
#define USUAL_INLINE 64
#define USUAL_BUFFER 131072

int option_give_bytes(const void *from, size_t size, void *value, socklen_t *length)
{
	if (!length || (!value && *length))
		return -EFAULT;
	if ((int)*length < 0)
		return -EINVAL;
	*length = size_min(*length, size);
	if (value && from)
		memcpy(value, from, *length);
	return 0;
}

int option_give_number(int number, void *value, socklen_t *length)
{
	return option_give_bytes(&number, sizeof(number), value, length);
}

bool option_is_size(int level, int name)
{
	return level == SOL_RDMA ||
	       (level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_RCVBUF));
}

static uint32_t doubled_buffer(uint32_t bytes)
{
	return bytes < BUFFER_SIZE_MIN / 2 ? BUFFER_SIZE_MIN
					   : size_min(bytes, BUFFER_SIZE_LIMIT / 2) * 2;
}

int option_set_size(struct verbs_settings *sizes, bool fixed, int level, int name,
		    const void *value, socklen_t length)
{
	uint32_t number;

	if (level == SOL_RDMA && (unsigned)name > RDMA_IOMAPSIZE)
		return -ENOPROTOOPT;
	if ((int)length < (int)sizeof(number) || (level == SOL_RDMA && fixed))
		return -EINVAL;
	if (!value)
		return -EFAULT;
	memcpy(&number, value, sizeof(number));
	if (level == SOL_SOCKET)
		*(name == SO_SNDBUF ? &sizes->send_buffer : &sizes->recv_buffer) =
			doubled_buffer(number);
	else if (name == RDMA_IOMAPSIZE)
		sizes->iomap_entries = rsocket_round_iomap_size(number);
	else if (name == RDMA_INLINE)
		sizes->inline_bytes = number ? size_min(number, QUEUE_SIZE_LIMIT) : 1;
	else
		*(name == RDMA_SQSIZE ? &sizes->send_queue : &sizes->recv_queue) =
			size_min(number, QUEUE_SIZE_LIMIT);
	return 0;
}

static int give_size(uint32_t size, int usual, void *value, socklen_t *length)
{
	return option_give_number(size ? (int)size : usual, value, length);
}

int option_get_size(const struct verbs_settings *sizes, int level, int name, void *value,
		    socklen_t *length)
{
	if (level == SOL_SOCKET)
		return give_size(name == SO_SNDBUF ? sizes->send_buffer : sizes->recv_buffer,
				 USUAL_BUFFER, value, length);
	switch (name) {
	case RDMA_SQSIZE:
		return give_size(sizes->send_queue, USUAL_QUEUE, value, length);
	case RDMA_RQSIZE:
		return give_size(sizes->recv_queue, USUAL_QUEUE, value, length);
	case RDMA_INLINE:
		return give_size(sizes->inline_bytes, USUAL_INLINE, value, length);
	case RDMA_IOMAPSIZE:
		return give_size(sizes->iomap_entries, 0, value, length);
	default:
		return -ENOPROTOOPT;
	}
}
