/* The one-value files. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rsocket/common/settings.h"
#include "support/suite.h"

static struct rsocket_settings read_with(const char *name, const char *text)
{
	char folder[] = "/tmp/rsocket-settings-XXXXXX", path[128];

	ck_assert_ptr_nonnull(mkdtemp(folder));
	(void)snprintf(path, sizeof(path), "%s/%s", folder, name);
	FILE *file = fopen(path, "w");
	ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);

	struct rsocket_settings settings = rsocket_settings_read(folder);
	unlink(path);
	rmdir(folder);
	return settings;
}

START_TEST(each_file_sets_its_value)
{
	ck_assert_uint_eq(read_with("sqsize_default", "100\n").sizes.send_queue, 100);
	ck_assert_uint_eq(read_with("rqsize_default", " 200").sizes.recv_queue, 200);
	ck_assert_uint_eq(read_with("inline_default", "32\n").sizes.inline_bytes, 32);
	ck_assert_uint_eq(read_with("wmem_default", "65536\n").sizes.send_buffer, 65536);
	ck_assert_uint_eq(read_with("mem_default", "32768\n").sizes.recv_buffer, 32768);
	ck_assert_uint_eq(read_with("iomap_size", "8\n").sizes.iomap_entries, 8);
	ck_assert_uint_eq(read_with("polling_time", "0\n").spin, 0);
	ck_assert_uint_eq(read_with("polling_time", "25\n").spin, 25 * MICROSECOND);
}

START_TEST(odd_values_are_clamped_or_ignored)
{
	ck_assert_uint_eq(read_with("sqsize_default", "99999999999999999999").sizes.send_queue,
			  65534);
	ck_assert_uint_eq(read_with("wmem_default", "1").sizes.send_buffer, 4096);
	ck_assert_uint_eq(read_with("iomap_size", "200").sizes.iomap_entries, 128);
	ck_assert_uint_eq(read_with("iomap_size", "1000000").sizes.iomap_entries, 32512);
	ck_assert_uint_eq(read_with("rqsize_default", "many").sizes.recv_queue, 0);
	ck_assert_uint_eq(read_with("rqsize_default", "-4").sizes.recv_queue, 0);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("rsocket settings");
	TCase *tests = tcase_create("files");

	tcase_add_test(tests, each_file_sets_its_value);
	tcase_add_test(tests, odd_values_are_clamped_or_ignored);
	suite_add_tcase(suite, tests);
	return suite;
}
