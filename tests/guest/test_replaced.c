/* A program with one thread replaces the allocator and the clock. No other thread may call them. */
#include <time.h>

#include "behaviour/common.h"

#define EXPORTED __attribute__((visibility("default")))

void *libcs_malloc(size_t size) __asm__("__libc_malloc");
void *libcs_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *libcs_realloc(void *block, size_t size) __asm__("__libc_realloc");
void libcs_free(void *block) __asm__("__libc_free");

static _Atomic int foreign_calls;

static void note_call(void)
{
	foreign_calls += gettid() != getpid();
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
EXPORTED void *malloc(size_t size)
{
	note_call();
	return libcs_malloc(size);
}

EXPORTED void *calloc(size_t count, size_t size)
{
	note_call();
	return libcs_calloc(count, size);
}

EXPORTED void *realloc(void *block, size_t size)
{
	note_call();
	return libcs_realloc(block, size);
}

/* glibc frees NULL as any thread ends. */
EXPORTED void free(void *block)
{
	if (block)
		note_call();
	libcs_free(block);
}

EXPORTED int clock_gettime(clockid_t clock, struct timespec *time)
{
	note_call();
	return (int)syscall(SYS_clock_gettime, clock, time);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

START_TEST(only_the_programs_thread_calls_them)
{
	for (int round = 0; round < 3; round++) {
		struct peer peer;
		struct end end = peer_connect(&peer);

		/* libibverbs could not do without malloc(), so that connection stays on TCP. */
		for (int i = 0; verbs_expected() && i < 100; i++, usleep(5000))
			expect(peer_is_on_lane(&peer, &end), false);
		if (!verbs_expected())
			peer_reach_lane(&peer, &end);
		end_close(&end, 0);
		peer_finish(&peer);
	}
	/* Long enough for our threads to end. */
	usleep(1300 * 1000);
	expect(foreign_calls, 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("replaced");

	add_table(suite, "replaced", only_the_programs_thread_calls_them, 1, 1);
	return suite;
}
