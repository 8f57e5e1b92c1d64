#include "common.h"

#include <limits.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#define CASE_TIMEOUT_SECONDS (verbs_expected() ? 120 : 60)
#define ATTEMPTS 10
#define HIGH_DESCRIPTORS_FROM 256
#define HIGH_DESCRIPTORS_TO 4200

struct pair pair;
static uint64_t leg_bytes_at_start;

/* Where this attempt first missed the lane. All of its processes share it. */
static struct miss {
	const char *file;
	int line;
} * miss;

void check_result(const char *file, int line, const char *call, long result, long value, int error)
{
	int found = result == -1 ? errno : 0;

	if (result != value || (error && found != error))
		ck_abort_msg("%s:%d: %s gave %ld (%s), not %ld (%s)", file, line, call, result,
			     strerror(found), value, strerror(error));
}

void check_lane(const char *file, int line, bool was_on_lane)
{
	if (lanes_expected() && !was_on_lane && !miss->file)
		*miss = (struct miss){file, line};
}

/* Returns in a child, which runs the test. Only a missed lane earns it another attempt. */
static void attempt_until_on_lane(void)
{
	miss = mmap(NULL, sizeof(*miss), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	expect_true(miss != MAP_FAILED);
	for (int i = 0; i < ATTEMPTS; i++) {
		int status;

		*miss = (struct miss){0};
		pid_t child = fork();
		if (!child)
			return;
		expect(waitpid(child, &status, 0), child);
		if (WIFSIGNALED(status))
			raise(WTERMSIG(status));
		if (status || !miss->file)
			_exit(status ? EXIT_FAILURE : EXIT_SUCCESS);
	}
	ck_abort_msg("%s:%d: TCP carried bytes in each of %d attempts", miss->file, miss->line,
		     ATTEMPTS);
}

static void open_pair(void)
{
	pair_open(&pair);
	leg_bytes_at_start = leg_bytes(SERVER);
}

static void check_pair(void)
{
	expect_lane_carried_all(SERVER, leg_bytes_at_start);
}

TCase *add_case(Suite *suite, const char *name, enum start start, const TTest *const tests[])
{
	TCase *added = tcase_create(name);

	tcase_set_timeout(added, CASE_TIMEOUT_SECONDS);
	if (lanes_expected())
		tcase_add_checked_fixture(added, attempt_until_on_lane, NULL);
	if (start != WITH_NOTHING)
		tcase_add_checked_fixture(added, open_pair,
					  start == STAYING_ON_A_LANE ? check_pair : NULL);
	for (; *tests; tests++)
		tcase_add_test(added, *tests);
	suite_add_tcase(suite, added);
	return added;
}

TCase *add_table(Suite *suite, const char *name, const TTest *test, int rows, int stride)
{
	TCase *added = ADD_CASE(suite, name, WITH_NOTHING, NULL);

	for (int row = 0; row < rows; row += getenv("TEST_SAMPLE") ? stride : 1)
		tcase_add_loop_test(added, test, row, row + 1);
	return added;
}

void put(int fd, const char *text)
{
	expect(write(fd, text, strlen(text)), strlen(text));
}

void get(int fd, const char *text)
{
	char found[256] = "";

	expect(recv(fd, found, strlen(text), MSG_WAITALL), strlen(text));
	if (strcmp(found, text) != 0)
		ck_abort_msg("read \"%s\", not \"%s\"", found, text);
}

size_t send_until_refused(struct end *end)
{
	uint64_t start = end->out.offset;
	char piece[32 * KIB];
	ssize_t size;

	do {
		seeded_fill(end->out, piece, sizeof(piece));
		size = send(end->fd, piece, sizeof(piece), MSG_DONTWAIT);
		end->out.offset += size > 0 ? (size_t)size : 0;
	} while (size > 0);
	expect_error(size, EAGAIN);
	return end->out.offset - start;
}

/* Room comes back for a while, as the bytes move on to the receiver's buffer. */
size_t fill(struct end *end)
{
	struct pollfd room = {.fd = end->fd, .events = POLLOUT};
	uint64_t start = end->out.offset;

	do
		send_until_refused(end);
	while (poll(&room, 1, 3 * MOMENT_MS) || send_until_refused(end));
	return end->out.offset - start;
}

int drain(struct end *end)
{
	char piece[32 * KIB];
	ssize_t size;

	while ((size = read(end->fd, piece, sizeof(piece))) > 0) {
		expect(seeded_match(end->in, piece, (size_t)size), size);
		end->in.offset += (size_t)size;
	}
	return size ? errno : 0;
}

int events_now(int fd)
{
	struct pollfd entry = {.fd = fd, .events = POLLIN | POLLOUT | POLLRDHUP | POLLPRI};

	expect_true(poll(&entry, 1, 0) >= 0);
	return entry.revents;
}

static void pause_until(int64_t deadline, const char *awaited)
{
	if (now_ms() > deadline)
		ck_abort_msg("waited in vain for %s", awaited);
	usleep(1000);
}

void await_events(int fd, int events)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; (events_now(fd) & events) != events;)
		pause_until(deadline, "events");
}

void await_unread(int fd, size_t size)
{
	int64_t deadline = now_ms() + PATIENCE_MS;
	int unread = 0;

	while (ioctl(fd, FIONREAD, &unread) == 0 && (size_t)unread < size)
		pause_until(deadline, "bytes");
	expect(unread, size);
}

void set_option(int fd, int level, int name, int value)
{
	expect(setsockopt(fd, level, name, &value, sizeof(value)), 0);
}

int get_option(int fd, int level, int name)
{
	int value = -1;

	expect(getsockopt(fd, level, name, &value, &(socklen_t){sizeof(value)}), 0);
	return value;
}

void set_timeout(int fd, int name, int milliseconds)
{
	struct timeval time = {milliseconds / 1000, milliseconds % 1000 * 1000};

	expect(setsockopt(fd, SOL_SOCKET, name, &time, sizeof(time)), 0);
}

void set_nonblocking(int fd, bool on)
{
	expect(fcntl(fd, F_SETFL, on ? O_NONBLOCK : 0), 0);
}

int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void *run_task(void *argument)
{
	struct task *task = argument;

	task->id = gettid();
	task->body();
	return NULL;
}

void task_start(struct task *task, void (*body)(void))
{
	task->id = 0;
	task->body = body;
	expect(pthread_create(&task->thread, NULL, run_task, task), 0);
}

void task_start_blocked(struct task *task, void (*body)(void))
{
	task_start(task, body);
	while (!task->id)
		usleep(100);
	await_state(task->id, 'S');
}

void task_join(struct task *task)
{
	expect(pthread_join(task->thread, NULL), 0);
}

static char state_of(pid_t id)
{
	char text[512] = "";

	snprintf(text, sizeof(text), "/proc/%d/stat", id);
	int fd = open(text, O_RDONLY | O_CLOEXEC);
	expect_true(read(fd, text, sizeof(text) - 1) > 0);
	close(fd);
	const char *after_name = strrchr(text, ')');
	return after_name ? after_name[2] : '?';
}

void await_state(pid_t id, char state)
{
	int64_t deadline = now_ms() + PATIENCE_MS;

	for (int seen = 0; seen < 3; seen = state_of(id) == state ? seen + 1 : 0)
		pause_until(deadline, "a thread's state");
}

size_t address_space(void)
{
	char text[64] = "";
	int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);

	expect_true(read(fd, text, sizeof(text) - 1) > 0);
	close(fd);
	return strtoul(text, NULL, 10) * (size_t)getpagesize();
}

int next_high_descriptor(int fd)
{
	for (fd = fd < HIGH_DESCRIPTORS_FROM ? HIGH_DESCRIPTORS_FROM : fd; fd < HIGH_DESCRIPTORS_TO;
	     fd++)
		if (fcntl(fd, F_GETFD) >= 0)
			return fd;
	return -1;
}

char *sibling_path(const char *name)
{
	static char path[PATH_MAX];
	ssize_t length = readlink("/proc/self/exe", path, sizeof(path) - NAME_MAX - 1);
	char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;

	expect_true(slash);
	snprintf(slash + 1, NAME_MAX, "%s", name);
	return path;
}
