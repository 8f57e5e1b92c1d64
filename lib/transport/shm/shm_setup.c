/* The two messages that set a shared-memory lane up. */
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "base/own_fd.h"
#include "base/private_table.h"
#include "transport/budget.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_lane.h"
#include "transport/shm/shm_region.h"

#define GREETING_MAGIC 0x6d687372 /* "rshm" */
#define REQUIRED_SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define WRITE_SEALS (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)

/* The offer carries the memfd, and the answer nothing. */
struct greeting {
	uint32_t magic, version;
	uint64_t ring_bytes;
	struct bell_address bell;
};

static int destroy_lane(void *argument)
{
	struct lane *lane = argument;

	lane->ops->destroy(lane);
	return 0;
}

void shm_lane_discard(struct lane *lane)
{
	in_programs_table(destroy_lane, lane);
}

static int send_greeting(int socket, enum shm_kind kind, struct lane *lane, size_t ring_bytes,
			 int memfd)
{
	struct greeting greeting = {GREETING_MAGIC, kind, ring_bytes, shm_lane_bell(lane)->own};
	int error = meeting_send(socket, &greeting, sizeof(greeting), memfd);

	if (error)
		shm_lane_discard(lane);
	return error;
}

/* Every version's greeting starts with the magic and the version, whatever its size. */
static int receive_greeting(int socket, enum shm_kind kind, struct greeting *greeting, int *memfd)
{
	int error = meeting_receive(socket, greeting, sizeof(*greeting), memfd);

	if (error && error != -EPROTO)
		return error;
	if (greeting->magic == GREETING_MAGIC && greeting->version != kind)
		return -EPROTO;
	return error || greeting->magic != GREETING_MAGIC || (memfd && *memfd < 0) ? -EBADMSG : 0;
}

static size_t usable_ring_bytes(size_t wanted)
{
	size_t bytes = SHM_RING_MIN;

	while (bytes < (wanted ? wanted : SHM_RING_DEFAULT) && bytes < SHM_RING_MAX)
		bytes *= 2;
	return bytes;
}

/* Growing a file past RLIMIT_FSIZE raises SIGXFSZ, which this thread blocks. */
static int size_and_seal(int memfd, size_t ring_bytes)
{
	int error = (int)sys_call(SYS_ftruncate, memfd, shm_region_bytes(ring_bytes));

	return error ? error : sys_fcntl(memfd, F_ADD_SEALS, REQUIRED_SEALS);
}

int shm_lane_offer(int socket, enum shm_kind kind, size_t ring_bytes, lane_notify_fn *notify,
		   void *owner, struct lane **lane)
{
	int memfd =
		(int)sys_call(SYS_memfd_create, "rspreload-lane", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (memfd < 0)
		return memfd;
	if (!ring_bytes && kind == SHM_RECOVERABLE)
		ring_bytes = budget_is_tight() ? SHM_RING_TIGHT : SHM_RING_RECOVERABLE;
	ring_bytes = usable_ring_bytes(ring_bytes);
	int error = size_and_seal(memfd, ring_bytes);
	if (!error)
		error = shm_lane_map(memfd, kind, ring_bytes, 0, notify, owner, lane);
	if (!error)
		error = send_greeting(socket, kind, *lane, ring_bytes, memfd);
	sys_close(memfd);
	if (error)
		*lane = NULL;
	return error;
}

/* Memory that can shrink, or run out of huge pages, would let the peer send us SIGBUS. */
static bool is_safe_to_map(int memfd, uint64_t ring_bytes)
{
	int seals = sys_fcntl(memfd, F_GET_SEALS, 0);
	struct statfs filesystem = {0};
	struct stat file = {0};

	return ring_bytes == usable_ring_bytes(ring_bytes) && seals >= 0 &&
	       (seals & (REQUIRED_SEALS | WRITE_SEALS)) == REQUIRED_SEALS &&
	       (sys_fcntl(memfd, F_GETFL, 0) & O_ACCMODE) == O_RDWR &&
	       sys_call(SYS_fstat, memfd, &file) == 0 &&
	       (uint64_t)file.st_size == shm_region_bytes(ring_bytes) &&
	       !sys_call(SYS_fstatfs, memfd, &filesystem) && filesystem.f_type == TMPFS_MAGIC;
}

int shm_lane_accept(int socket, enum shm_kind kind, lane_notify_fn *notify, void *owner,
		    struct lane **lane)
{
	struct greeting offer = {0};
	int memfd = -1;
	int error = receive_greeting(socket, kind, &offer, &memfd);

	/* Our own version is the refusal, so that the other end can say why. */
	if (error == -EPROTO) {
		struct greeting refusal = {.magic = GREETING_MAGIC, .version = kind};

		IGNORE_RESULT(meeting_send(socket, &refusal, sizeof(refusal), -1));
	}
	if (!error && !is_safe_to_map(memfd, offer.ring_bytes))
		error = -EBADMSG;
	if (!error)
		error = shm_lane_map(memfd, kind, offer.ring_bytes, 1, notify, owner, lane);
	if (memfd >= 0 && sys_fcntl(memfd, F_GET_SEALS, 0) < 0)
		foreign_close(own_fd(memfd));
	else if (memfd >= 0)
		sys_close(memfd);
	if (!error) {
		shm_lane_bell(*lane)->peer = offer.bell;
		error = send_greeting(socket, kind, *lane, offer.ring_bytes, -1);
	}
	if (error)
		*lane = NULL;
	return error;
}

int shm_lane_confirm(int socket, enum shm_kind kind, struct lane *lane)
{
	struct greeting answer = {0};
	int error = receive_greeting(socket, kind, &answer, NULL);

	if (!error)
		shm_lane_bell(lane)->peer = answer.bell;
	return error;
}
