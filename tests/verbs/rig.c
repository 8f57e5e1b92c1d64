#include "rig.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define LARGEST_CALL (512 * KIB)
/* A prime, so that no ring's size is a multiple of it. */
#define PATTERN_PERIOD 65521
#define TEST_SECONDS 90

const struct verbs_settings plain = {0}, recoverable = {.recoverable = true};

void rig_pause(uint64_t duration)
{
	struct timespec pause = clock_to_timespec(duration);

	nanosleep(&pause, NULL);
}

void rig_check_deadline(uint64_t deadline, const char *condition)
{
	if (!clock_until(deadline))
		ck_abort_msg("never true: %s", condition);
}

struct address rig_parse_address(const char *text)
{
	union socket_address name = {.v4.sin_family = AF_INET};
	struct address address;

	if (inet_pton(AF_INET, text, &name.v4.sin_addr) != 1) {
		name.v6.sin6_family = AF_INET6;
		ck_assert_int_eq(inet_pton(AF_INET6, text, &name.v6.sin6_addr), 1);
	}
	ck_assert(address_from_socket(&address, &name.any, sizeof(name)));
	return address;
}

struct address rig_address(const char *variable)
{
	const char *text = getenv(variable);

	ck_assert_msg(text, "%s is not set", variable);
	return rig_parse_address(text);
}

bool rig_device_is(const char *kind)
{
	const char *found = getenv("TEST_RDMA_KIND");

	return found && strcmp(found, kind) == 0;
}

size_t rig_pinned_memory(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	size_t pinned = SIZE_MAX;
	char line[256];

	ck_assert_ptr_nonnull(status);
	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "VmPin:", strlen("VmPin:")))
			pinned = strtoul(line + strlen("VmPin:"), NULL, 10);
	fclose(status);
	return pinned;
}

size_t rig_descriptor_count(void)
{
	DIR *folder = opendir("/proc/self/fd");
	size_t count = 0;

	ck_assert_ptr_nonnull(folder);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

TCase *rig_add_case(Suite *suite, const char *name)
{
	TCase *added = tcase_create(name);

	tcase_set_timeout(added, TEST_SECONDS);
	suite_add_tcase(suite, added);
	return added;
}

void rig_notify(void *owner, enum lane_event event)
{
	struct end *end = owner;

	atomic_fetch_add(event == LANE_EVENT_NEWS ? &end->news_events : &end->io_events, 1);
}

static void set_up(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct end *end = setup->owner;

	end->lane = lane;
	end->error = error;
	end->done = true;
}

static void prepare(struct end *end, const struct verbs_settings *settings)
{
	*end = (struct end){.setup = {.settings = *settings,
				      .timeout = PATIENCE,
				      .notify = rig_notify,
				      .owner = end,
				      .done = set_up}};
}

static void answer(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct rig_listener *listener = container_of(id, struct rig_listener, id);

	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		verbs_id_close(id);
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST || listener->next == listener->limit)
		return;
	prepare(listener->next, &listener->settings);
	int error = verbs_accept(&listener->next->setup, event);
	listener->next += !error;
	listener->refusal = error;
}

static int start_listening(void *argument)
{
	struct rig_listener *listener = argument;
	union socket_address name;
	int error = verbs_id_open(&listener->id, RDMA_PS_TCP, answer);

	address_to_socket(&listener->address, &name);
	if (error)
		return error;
	if (rdma_bind_addr(listener->id.cm, &name.any) || rdma_listen(listener->id.cm, 16))
		return -errno;
	listener->address.port = ntohs(rdma_get_src_port(listener->id.cm));
	return 0;
}

void rig_listen(struct rig_listener *listener, struct address address,
		const struct verbs_settings *settings, struct end *ends, size_t count)
{
	memset(ends, 0, count * sizeof(*ends));
	*listener = (struct rig_listener){
		.address = address, .settings = *settings, .next = ends, .limit = ends + count};
	ck_assert_int_eq(service_call(start_listening, listener), 0);
}

static int close_id(void *id)
{
	verbs_id_close(id);
	return 0;
}

void rig_stop_listening(struct rig_listener *listener)
{
	service_call(close_id, &listener->id);
}

static int start_connecting(void *argument)
{
	struct verbs_setup *setup = argument;
	struct sockaddr_storage destination = setup->peer;

	return verbs_connect(setup, NULL, (struct sockaddr *)&destination);
}

int rig_connect(struct end *end, const struct address *to, const struct verbs_settings *settings)
{
	prepare(end, settings);
	address_to_socket(to, (union socket_address *)&end->setup.peer);
	int error = service_call(start_connecting, &end->setup);
	if (error)
		return error;
	await(end->done);
	return end->error;
}

void rig_pair_at(struct address address, struct end *active, struct end *passive,
		 const struct verbs_settings *active_settings,
		 const struct verbs_settings *passive_settings)
{
	struct rig_listener listener;

	rig_listen(&listener, address, passive_settings, passive, 1);
	ck_assert_int_eq(rig_connect(active, &listener.address, active_settings), 0);
	await(passive->done);
	ck_assert_int_eq(passive->error, 0);
	rig_stop_listening(&listener);
}

void rig_pair(struct end *active, struct end *passive, const struct verbs_settings *settings)
{
	rig_pair_at(rig_address("TEST_RDMA_ADDRESS"), active, passive, settings, settings);
}

static int destroy_lane(void *argument)
{
	struct lane *lane = argument;

	lane->ops->destroy(lane);
	return 0;
}

void rig_destroy(struct end *end)
{
	if (end->lane)
		service_call(destroy_lane, end->lane);
	end->lane = NULL;
}

static uint8_t pattern[PATTERN_PERIOD + LARGEST_CALL];

static void make_pattern(void)
{
	for (size_t i = 0; i < PATTERN_PERIOD; i++)
		pattern[i] = (uint8_t)(i * i * 2654435761U >> 13);
	for (size_t i = PATTERN_PERIOD; i < sizeof(pattern); i += PATTERN_PERIOD)
		memcpy(pattern + i, pattern, size_min(PATTERN_PERIOD, sizeof(pattern) - i));
}

static const uint8_t *pattern_at(uint64_t position)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, make_pattern);
	return pattern + position % PATTERN_PERIOD;
}

void pattern_fill(void *bytes, size_t size, uint64_t position)
{
	memcpy(bytes, pattern_at(position), size);
}

void pattern_check(const void *bytes, size_t size, uint64_t position)
{
	if (memcmp(bytes, pattern_at(position), size) != 0)
		ck_abort_msg("wrong bytes among the %zu at %lu", size, position);
}

ssize_t end_send(struct end *end, size_t size)
{
	struct iovec part = {(void *)pattern_at(end->sent), size_min(size, LARGEST_CALL)};
	struct io io;

	io_init(&io, &part, 1);
	ssize_t result = end->lane->ops->send(end->lane, &io);
	end->sent += result > 0 ? result : 0;
	return result;
}

ssize_t end_recv(struct end *end, size_t size, int flags)
{
	static _Thread_local uint8_t bytes[LARGEST_CALL];
	struct iovec part = {bytes, size_min(size, LARGEST_CALL)};
	struct io io;

	io_init(&io, &part, 1);
	ssize_t result = end->lane->ops->recv(end->lane, &io, flags);
	if (result > 0 && !(flags & MSG_TRUNC))
		pattern_check(bytes, result, end->received);
	if (result > 0 && !(flags & MSG_PEEK))
		end->received += result;
	return result;
}

void end_send_all(struct end *end, size_t size)
{
	for (uint64_t goal = end->sent + size; end->sent < goal;) {
		unsigned events = end->io_events + end->news_events;
		ssize_t result = end_send(end, goal - end->sent);

		if (result == -EAGAIN)
			await(end->io_events + end->news_events != events);
		else if (result <= 0)
			ck_abort_msg("send gave %zd", result);
	}
}

void end_recv_all(struct end *end, size_t size)
{
	for (uint64_t goal = end->received + size; end->received < goal;) {
		unsigned events = end->io_events + end->news_events;

		end_status(end, POLLIN, true);
		if (end_recv(end, goal - end->received, 0) == -EAGAIN)
			await(end->io_events + end->news_events != events);
	}
}

static size_t mixed_size(unsigned *seed)
{
	return 1 + rand_r(seed) % ((size_t)1 << rand_r(seed) % 18);
}

static bool move_some(struct end *from, struct end *to, uint64_t goal, unsigned *seed)
{
	bool sent = from->sent < goal &&
		    end_send(from, size_min(mixed_size(seed), goal - from->sent)) > 0;

	return end_recv(to, mixed_size(seed), 0) > 0 || sent;
}

void rig_exchange(struct end *a, struct end *b, size_t size)
{
	uint64_t a_goal = a->sent + size, b_goal = b->sent + size;
	unsigned seed = 1;

	while (b->received < a_goal || a->received < b_goal)
		await(move_some(a, b, a_goal, &seed) + move_some(b, a, b_goal, &seed));
}

uint32_t end_news(struct end *end)
{
	return end->lane->ops->news(end->lane);
}

struct lane_status end_status(struct end *end, uint32_t wanted, bool arm)
{
	struct lane_status status;

	end->lane->ops->status(end->lane, wanted, arm, &status);
	return status;
}

uint64_t end_released(struct end *end)
{
	uint64_t sent, released;

	end->lane->ops->sent(end->lane, &sent, &released);
	return released;
}
