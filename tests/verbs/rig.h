/* Lanes on the device at $TEST_RDMA_ADDRESS, with both ends in the test's own process. */
#pragma once

#include <stdatomic.h>

#include "base/address.h"
#include "base/clock.h"
#include "support/suite.h"
#include "transport/verbs/verbs_lane.h"

#define KIB ((size_t)1024)
#define PATIENCE (20 * SECOND)

/* Looks without touching the device, so the service thread has to make the progress. */
#define await(condition)                                                                           \
	for (uint64_t await_deadline = clock_after(PATIENCE); !(condition);                        \
	     rig_pause(MILLISECOND))                                                               \
	rig_check_deadline(await_deadline, #condition)

struct end {
	struct verbs_setup setup;
	struct lane *lane;
	int error;
	_Atomic bool done;
	_Atomic unsigned io_events, news_events;
	uint64_t sent, received; /* positions in the test pattern */
};

struct rig_listener {
	struct verbs_id id;
	struct address address;
	struct verbs_settings settings;
	struct end *next, *limit; /* the ends that requests get, in turn */
	_Atomic int refusal;	  /* the last error of verbs_accept() */
};

extern const struct verbs_settings plain, recoverable;

void rig_pause(uint64_t duration);
void rig_check_deadline(uint64_t deadline, const char *condition);
/* The address in an environment variable. */
struct address rig_address(const char *variable);
struct address rig_parse_address(const char *text);
/* In KiB, as the kernel counts it against the limit on locked memory. */
size_t rig_pinned_memory(void);

/* Whether the lab's device is of this kind: rxe, siw or strict. */
bool rig_device_is(const char *kind);
size_t rig_descriptor_count(void);
TCase *rig_add_case(Suite *suite, const char *name);

void rig_listen(struct rig_listener *listener, struct address address,
		const struct verbs_settings *settings, struct end *ends, size_t count);
void rig_stop_listening(struct rig_listener *listener);
/* Waits for the outcome: 0 or the error. */
int rig_connect(struct end *end, const struct address *to, const struct verbs_settings *settings);
void rig_pair_at(struct address address, struct end *active, struct end *passive,
		 const struct verbs_settings *active_settings,
		 const struct verbs_settings *passive_settings);
void rig_pair(struct end *active, struct end *passive, const struct verbs_settings *settings);
void rig_destroy(struct end *end);
lane_notify_fn rig_notify;

void pattern_fill(void *bytes, size_t size, uint64_t position);
void pattern_check(const void *bytes, size_t size, uint64_t position);

/* One call on the lane, with the next bytes of the pattern, which end_recv() checks. */
ssize_t end_send(struct end *end, size_t size);
ssize_t end_recv(struct end *end, size_t size, int flags);
/* These wait, for a notification where they can. */
void end_send_all(struct end *end, size_t size);
void end_recv_all(struct end *end, size_t size);
/* Moves `size` bytes each way, in sends and receives of mixed sizes. */
void rig_exchange(struct end *a, struct end *b, size_t size);

uint32_t end_news(struct end *end);
struct lane_status end_status(struct end *end, uint32_t wanted, bool arm);
uint64_t end_released(struct end *end);
