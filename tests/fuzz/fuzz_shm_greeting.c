/* Either greeting, with any memory attached. A lane that comes of it must be safe to use. */
#include <sys/mman.h>
#include <unistd.h>

#include "script.h"
#include "transport/shm/shm_lane.h"
#include "transport/shm/shm_region.h"
#include "wait/service.h"

#define DESCRIPTOR_LIMIT 3

static void ignore(void *owner, enum lane_event event)
{
	(void)owner;
	(void)event;
}

static int make_memory(struct script *script)
{
	int fd = memfd_create("fuzz", MFD_ALLOW_SEALING);
	size_t ring_bytes = script_number(script, 1) * RING_PAGE;

	REQUIRE(ftruncate(fd, (off_t)shm_region_bytes(ring_bytes)) == 0);
	fcntl(fd, F_ADD_SEALS, (int)script_number(script, 1) & (2 * F_SEAL_FUTURE_WRITE - 1));
	return fd;
}

static void send_rest(int socket, const struct script *script, int memory, size_t copies)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(DESCRIPTOR_LIMIT * sizeof(int))];
	} control = {.bytes = {0}};
	struct iovec part = {(void *)script->bytes, size_min(script->left, RING_PAGE)};
	struct msghdr message = {.msg_iov = &part,
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = copies ? CMSG_LEN(copies * sizeof(int)) : 0};

	control.header = (struct cmsghdr){message.msg_controllen, SOL_SOCKET, SCM_RIGHTS};
	for (size_t i = 0; i < copies; i++)
		memcpy(control.bytes + CMSG_LEN(i * sizeof(int)), &memory, sizeof(int));
	REQUIRE(sendmsg(socket, &message, 0) >= 0);
}

static void use(struct lane *lane)
{
	static char bytes[2 * SHM_RING_MIN];
	struct iovec buffer = {bytes, sizeof(bytes)};
	struct io io;

	io_init(&io, &buffer, 1);
	REQUIRE(lane->ops->recv(lane, &io, 0) == -EAGAIN);
	REQUIRE(lane->ops->send(lane, &io) >= (ssize_t)SHM_RING_MIN);
	lane->ops->tell(lane, LANE_NOTE_END, 0);
}

static int lowest_free_descriptor(void)
{
	int fd = memfd_create("probe", 0);

	close(fd);
	return fd;
}

static int meet(void *argument)
{
	struct script *script = argument;
	uint64_t choice = script_number(script, 1);
	int memory = make_memory(script);
	struct lane *lane = NULL;
	int ends[2];

	REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
	int free_before = lowest_free_descriptor();
	bool offers = choice & 1;
	if (offers)
		REQUIRE(shm_lane_offer(ends[0], SHM_PLAIN, SHM_RING_MIN, ignore, NULL, &lane) == 0);
	send_rest(ends[1], script, memory, choice / 2 % (DESCRIPTOR_LIMIT + 1));
	int error = offers ? shm_lane_confirm(ends[0], SHM_PLAIN, lane)
			   : shm_lane_accept(ends[0], SHM_PLAIN, ignore, NULL, &lane);
	REQUIRE(!error || error == -EPROTO || error == -EBADMSG || error == -ECONNRESET);
	if (!error) {
		/* Its rings go to our own doorbell, and so stay in this process. */
		shm_lane_bell(lane)->peer.name = shm_lane_bell(lane)->own.name;
		REQUIRE(offers || ftruncate(memory, 0) != 0);
		use(lane);
	}
	if (lane)
		lane->ops->destroy(lane);
	REQUIRE(lowest_free_descriptor() == free_before);
	close(memory);
	close(ends[0]);
	close(ends[1]);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	REQUIRE(service_call(meet, &(struct script){data, size}) == 0);
	return 0;
}
