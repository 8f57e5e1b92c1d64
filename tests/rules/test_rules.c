#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/sys.h"
#include "core/rules/reader.h"
#include "support/suite.h"

#define HEX "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
#define GOOD_KEY "rspreload-key-1 " HEX "\n"

static char folder[] = "/tmp/rules-XXXXXX";
static char first_error[LINE_MAX];
static struct rules_reader reader;
static struct rules *rules;

static void keep_first_error(struct rules_reader *from, const struct rule_problem *problem)
{
	if (problem->is_error && from->errors == 1)
		snprintf(first_error, sizeof(first_error), "%u: %s", problem->line, problem->cause);
}

static void set_up(void)
{
	ck_assert_ptr_nonnull(mkdtemp(folder));
	ck_assert_int_eq(chdir(folder), 0);
	unsetenv(RULES_VARIABLE);
	unsetenv(CONFIG_VARIABLE);
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
	(void)file, (void)type, (void)place;
	return remove(path);
}

static void tear_down(void)
{
	rules_free(rules);
	nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *path, const char *text, mode_t mode)
{
	FILE *file = fopen(path, "w");

	ck_assert_ptr_nonnull(file);
	fputs(text, file);
	fclose(file);
	chmod(path, mode);
}

static void load_usual(void)
{
	reader = (struct rules_reader){
		.program = "redis-server", .settings_dir = folder, .report = keep_first_error};
	first_error[0] = '\0';
	rules_free(rules);
	rules = rules_read_usual(&reader);
}

static void load(const char *text)
{
	put("rules.conf", text, 0644);
	load_usual();
}

static void expect_error(const char *part)
{
	ck_assert_msg(strstr(first_error, part), "expected '%s' in '%s'", part, first_error);
}

static struct address at(const char *host, uint16_t port)
{
	struct network network;

	ck_assert_ptr_null(network_parse(&network, host));
	return (struct address){.host = network.host, .port = port};
}

static const struct route *connecting(const char *host, uint16_t port)
{
	struct address service = at(host, port);

	ck_assert_str_eq(first_error, "");
	return rules_match(rules, ROLE_CONNECT, &service, &service);
}

static const struct route *accepting(const char *host, uint16_t port, const char *client)
{
	struct address service = at(host, port), peer = at(client ? client : "::", 40000);

	ck_assert_str_eq(first_error, "");
	return rules_match(rules, ROLE_LISTEN, &service, client ? &peer : NULL);
}

static const struct {
	const char *service, *host;
	uint16_t port;
	bool matches;
} services[] = {
	{"*:*", "::1", 65535, true},
	{"*:7000-7100", "10.0.0.1", 7000, true},
	{"*:7000-7100", "10.0.0.1", 7100, true},
	{"*:7000-7100", "10.0.0.1", 7101, false},
	{"*:7000-7100", "10.0.0.1", 6999, false},
	{"*:1,HTTPS,ftp-data", "10.0.0.1", 443, true},
	{"*:1,https,ftp-data", "10.0.0.1", 20, true},
	{"*:www", "10.0.0.1", 80, true},
	{"*:080", "10.0.0.1", 80, true},
	{"10.1.0.0/17:80", "10.1.127.255", 80, true},
	{"10.1.0.0/17:80", "10.1.128.0", 80, false},
	{"10.1.2.3/16:80", "::ffff:10.1.9.9", 80, true},
	{"10.1.2.3:80", "10.1.2.2", 80, false},
	{"[::ffff:10.1.2.3]:80", "10.1.2.3", 80, true},
	{"0.0.0.0:80", "10.1.2.3", 80, true},
	{"0.0.0.0/0:80", "::1", 80, false},
	{"[::]:80", "10.1.2.3", 80, true},
	{"[::/0]:80", "10.1.2.3", 80, false},
	{"[::/8]:80", "10.1.2.3", 80, false},
	{"[fd00::/8]:80", "fdff::1", 80, true},
	{"[FD00::]/8:80", "fe00::1", 80, false},
	{"[::1]:80", "::1", 80, true},
};

START_TEST(addresses_and_ports_match)
{
	char text[LINE_MAX];

	snprintf(text, sizeof(text), "auto any %s", services[_i].service);
	load(text);
	ck_assert_int_eq(!!connecting(services[_i].host, services[_i].port), services[_i].matches);
}
END_TEST

START_TEST(the_first_match_wins)
{
	load("direct any *:* program=nginx\n"
	     "tcp listen *:80 peer=10.0.0.5,fd00::/8\n"
	     "auto listen *:80 program=redis-*\n"
	     "auto connect *:81\n");
	ck_assert_int_eq(accepting("10.0.0.1", 80, "10.0.0.5")->action, RULE_TCP);
	ck_assert_int_eq(accepting("fd00::1", 80, "fd00::2")->action, RULE_TCP);
	ck_assert_int_eq(accepting("10.0.0.1", 80, "10.0.0.6")->action, RULE_AUTO);
	ck_assert_ptr_null(connecting("10.0.0.1", 80));
	ck_assert_ptr_null(accepting("10.0.0.1", 81, "10.0.0.6"));
	ck_assert(rules_use(rules, RULE_AUTO) && !rules_use(rules, RULE_DIRECT));
}
END_TEST

START_TEST(a_wildcard_listener_meets_rules_for_its_addresses)
{
	load("direct listen 10.0.0.1:80 peer=10.0.0.5\ndirect listen [::1]:81");
	ck_assert_ptr_nonnull(accepting("0.0.0.0", 80, NULL));
	ck_assert_ptr_nonnull(accepting("::", 80, NULL));
	ck_assert_ptr_null(accepting("10.0.0.2", 80, NULL));
	ck_assert_ptr_null(accepting("0.0.0.0", 81, NULL));
}
END_TEST

START_TEST(only_a_named_network_names_peers)
{
	load("auto any *:1\nauto any 10.1.0.0/16:2\nauto any *:3 peer=10.2.0.0/16\nauto any "
	     "0.0.0.0:4");
	ck_assert(!connecting("10.1.0.1", 1)->names_peers);
	ck_assert(connecting("10.1.0.1", 2)->names_peers);
	ck_assert(!accepting("10.1.0.1", 2, "10.2.0.1")->names_peers);
	ck_assert(accepting("10.1.0.1", 3, "10.2.0.1")->names_peers);
	ck_assert(!connecting("10.1.0.1", 4)->names_peers);
}
END_TEST

START_TEST(cleartext_is_only_for_those_who_ask)
{
	load("auto any *:1\nauto any *:2 cleartext=YES\nauto any *:3 cleartext=no");
	ck_assert(!connecting("10.1.0.1", 1)->cleartext);
	ck_assert(connecting("10.1.0.1", 2)->cleartext);
	ck_assert(!connecting("10.1.0.1", 3)->cleartext);
}
END_TEST

static const char *const spellings[] = {
	"auto any *:80 via=shm after=2048 buffer=1048576 spin=50000ns timeout=2s\n",
	"\xef\xbb\xbf#\r\nauto any *:80 via=shm after=2k buffer=1M spin=50us timeout=2s\r\n",
	"\tAUTO\tAny\t*:80\tVIA=SHM After=2KiB BUFFER=1mb Spin=50US timeout=2000ms",
	"#\rauto\xc2\xa0 any *:80 via=\"shm\" after=2K buffer=1M spin=50us timeout=2s# a; b\r",
};

START_TEST(spelling_changes_nothing)
{
	load(spellings[_i]);
	const struct route *route = connecting("::1", 80);
	ck_assert_int_eq(route->via, VIA_SHM);
	ck_assert_uint_eq(route->after, 2048);
	ck_assert_uint_eq(route->buffer, 1 << 20);
	ck_assert_uint_eq(route->spin, 50 * MICROSECOND);
	ck_assert_uint_eq(route->timeout, 2 * SECOND);
}
END_TEST

static const char *const ways_to_name_redis[] = {
	"auto any *:80 program=psql,redis-server",
	"auto any *:80 program=\"psql, redis-*\"",
	"auto any *:80 program='redis-*'",
	"auto any *:80 program='psql','redis-*' via='shm'",
	"auto any *:80 program=\u201credis-*\u201d",
	"auto any *:80 program=\u2018redis-*\u2019; # it's ours",
	"auto any *:80 program=redis-server;",
	"auto any '*:80' program=redis-server ;",
	"auto any *:80 program=redis[,-]server\u200b",
	"auto any *:80 program=caf\u00e9,redis-server",
};

START_TEST(programs_are_named_as_people_type_them)
{
	load(ways_to_name_redis[_i]);
	ck_assert_ptr_nonnull(connecting("::1", 80));
	load("auto any *:80 program=psql,'redis'");
	ck_assert_ptr_null(connecting("::1", 80));
}
END_TEST

static const char *const faults[][2] = {
	{"\r\n\r\nfast any *:*", "3: unknown action 'fast'"},
	{"auto", "role is missing"},
	{"auto server *:*", "unknown role 'server'"},
	{"auto any", "ADDRESS:PORTS is missing"},
	{"auto any 6379", "not ADDRESS:PORTS"},
	{"auto any [::1]", "not ADDRESS:PORTS"},
	{"auto any ::1:80", "more than one colon"},
	{"auto any localhost:80", "bad address 'localhost'"},
	{"auto any 10.0.0.256:80", "bad address"},
	{"auto any 10.0.0.0/33:80", "0 to 32"},
	{"auto any 10.0.0.0/:80", "0 to 32"},
	{"auto any [::/129]:80", "0 to 128"},
	{"auto any [::1:80", "brackets"},
	{"auto any *:0", "bad port '0'"},
	{"auto any *:65536", "bad port '65536'"},
	{"auto any *:18446744073709551696", "bad port"},
	{"auto any *:80,", "a port is missing"},
	{"auto any *:80-", "bad port"},
	{"auto any *:90-80", "ends before it starts"},
	{"auto any *:no-such", "bad port 'no-such'"},
	{"auto any *:* fast=1", "unknown option 'fast'"},
	{"auto any *:* via", "via= has no value"},
	{"auto any *:* via=rdma", "unknown transport"},
	{"auto any *:* via=shm via=shm", "twice"},
	{"auto any *:* peer=10.0.0.1,", "bad address"},
	{"auto any *:* program=/bin/x", "has a directory"},
	{"auto any *:* after=-1", "bad value"},
	{"auto any *:* after=1.5k", "bad value"},
	{"auto any *:* buffer=4095", "4K to 1G"},
	{"auto any *:* buffer=1025M", "4K to 1G"},
	{"auto any *:* spin=50", "with its unit"},
	{"auto any *:* tos=256", "0 to 255"},
	{"auto any *:* dscp=0x40", "0 to 63"},
	{"auto any *:* dscp=-1", "0 to 63"},
	{"auto any *:* tos=104 dscp=26", "the same thing"},
	{"auto any *:* cleartext=true", "takes yes or no"},
	{"direct any *:* cleartext=no", "always bypasses"},
	{"auto any *:* handshake=fork", "only direct"},
	{"direct any *:* handshake=spoon", "unknown handshake"},
	{"auto any *:* timeout=0", "1ms to"},
	{"auto any *:* program=\"a", "quotation mark"},
	{"auto any *:* program=a,", "is empty"},
	{"auto any *:* program=a;b", "other than a comma"},
	{"auto any *:* program=a; via=shm", "other than a comma"},
	{"auto any *:* program=a|b", "other than a comma"},
	{"auto any *:* program={a,b}", "brackets"},
	{"auto any *:* program=[a,b]", "one character"},
	{"auto any *:* program=a[", "not closed"},
	{"auto any *:* program=^pg", "regular expression"},
	{"auto any *:* program=.*", "regular expression"},
	{"auto any *:* program=$NAME", "variable"},
	{"auto any *:* program=!sshd", "negated"},
	{"auto any *:* program==a", "second ="},
	{"auto any *:* program=psql.", "punctuation"},
	{"auto any *:* program='a", "stray quotation mark"},
	{"auto any *:* program=`a`", "stray quotation mark"},
	{"auto any *:* program=redis\u2013server", "typographic"},
	{"auto any *:* program=\x93pg*\x94", "typographic"},
	{"; auto any *:*", "unknown action ';'"},
	{"auto any *:0 program=another", "bad port"},
	{"direct any *:* key=k", "direct cannot use a key"},
	{"auto any *:* via=verbs", "needs a key"},
	{"\nauto any *:* key=absent", "2: cannot use the key"},
};

START_TEST(a_fault_is_named)
{
	load(faults[_i][0]);
	expect_error(faults[_i][1]);
	ck_assert_uint_eq(reader.errors, 1);
}
END_TEST

static void load_repeated(const char *unit, size_t count)
{
	char *text = malloc(count * strlen(unit) + 1), *end = text;

	while (count--)
		end = stpcpy(end, unit);
	load(text);
	free(text);
}

START_TEST(limits_hold_exactly)
{
	load_repeated("tcp any *:1\n", RULES_MAX);
	ck_assert_uint_eq(rules->count, RULES_MAX);
	ck_assert_str_eq(first_error, "");
	load_repeated("tcp any *:1\n", RULES_MAX + 1);
	expect_error("10001: there are more than 10000 rules");
	load_repeated("\n", TEXT_MAX_BYTES);
	ck_assert_str_eq(first_error, "");
	load_repeated("\n", TEXT_MAX_BYTES + 1);
	expect_error("larger than 1 MiB");
	load_repeated("x", LINE_MAX_BYTES);
	expect_error("unknown action");
	load_repeated("x", LINE_MAX_BYTES + 1);
	expect_error("longer than 4096");
	load_repeated("x ", LINE_MAX_WORDS + 1);
	expect_error("more than 32 words");
}
END_TEST

START_TEST(only_text_files_are_read)
{
	ck_assert_int_eq(mkfifo("pipe", 0600), 0);
	load("auto any *:* key=pipe");
	expect_error("not a regular file");
	setenv(CONFIG_VARIABLE, "pipe", 1);
	load_usual();
	expect_error("not a regular file");
	setenv(CONFIG_VARIABLE, "absent", 1);
	load_usual();
	expect_error("No such file");
	put("wide", "\xff\xfet", 0644);
	ck_assert_int_eq(truncate("wide", 4), 0);
	setenv(CONFIG_VARIABLE, "wide", 1);
	load_usual();
	expect_error("UTF-16");
}
END_TEST

START_TEST(sources_have_an_order)
{
	load_usual();
	ck_assert_int_eq(connecting("::1", 1)->action, RULE_AUTO);
	ck_assert_uint_eq(connecting("::1", 1)->after, RULE_UNSET);
	put("preload_config", "", 0644);
	load_usual();
	ck_assert_int_eq(connecting("::1", 1)->action, RULE_DIRECT);
	load("");
	ck_assert_ptr_null(connecting("::1", 1));
	put("named", "auto any *:1 after=1", 0644);
	setenv(CONFIG_VARIABLE, "named", 1);
	setenv(RULES_VARIABLE, "", 1);
	load_usual();
	ck_assert_uint_eq(connecting("::1", 1)->after, 1);
	setenv(RULES_VARIABLE, "tcp any *:2 # note; auto any *:1 after=2;", 1);
	load_usual();
	ck_assert_uint_eq(connecting("::1", 1)->after, 2);
}
END_TEST

START_TEST(each_rule_gets_its_key)
{
	load("auto any *:1");
	ck_assert_int_eq(connecting("::1", 1)->key_kind, KEY_MISSING);
	put("key", GOOD_KEY, 0640);
	put("own key",
	    "rspreload-key-1 FF0102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\r\n",
	    0400);
	put("rules.conf",
	    "auto any *:1 via=verbs\nauto any *:2 key=\"own key\"\nauto any *:3 key=NONE\n"
	    "auto any *:4 key=absent program=another",
	    0644);
	ck_assert_int_eq(chdir("/"), 0);
	load_usual();
	ck_assert_int_eq(connecting("::1", 1)->key_kind, KEY_SECRET);
	ck_assert_int_eq(connecting("::1", 1)->key[KEY_BYTES - 1], 0x1f);
	ck_assert_int_eq(connecting("::1", 2)->key[0], 0xff);
	ck_assert_int_eq(connecting("::1", 3)->key_kind, KEY_NONE);
	ck_assert_mem_eq(connecting("::1", 3)->key, (uint8_t[KEY_BYTES]){0}, KEY_BYTES);
}
END_TEST

static const struct {
	const char *text, *error;
	mode_t mode;
} bad_keys[] = {
	{GOOD_KEY, "everyone can read it", 0604},
	{GOOD_KEY, "everyone can change it", 0602},
	{"", "not a key file", 0600},
	{HEX, "not a key file", 0600},
	{"rspreload-key-2 " HEX, "another version", 0600},
	{"rspreload-key-1 " HEX "0", "damaged", 0600},
	{GOOD_KEY GOOD_KEY, "damaged", 0600},
	{"rspreload-key-1 0000000000000000000000000000000000000000000000000000000000000000",
	 "zeros", 0600},
};

START_TEST(a_bad_key_is_refused_where_it_is_needed)
{
	put("key", bad_keys[_i].text, bad_keys[_i].mode);
	load("auto any *:*");
	expect_error(bad_keys[_i].error);
	load("auto any *:* via=shm\ndirect any *:*");
	ck_assert_str_eq(first_error, "");
}
END_TEST

START_TEST(a_path_keeps_its_apostrophes)
{
	put("o'brien's", GOOD_KEY, 0600);
	load("auto any *:1 key=o'brien's # isn't quoted");
	ck_assert_int_eq(connecting("::1", 1)->key_kind, KEY_SECRET);
}
END_TEST

START_TEST(an_unreadable_key_costs_only_verbs)
{
	put("key", GOOD_KEY, 0);
	chmod(folder, 0755);
	bool was_root = !geteuid() && !seteuid(1);
	load_usual();
	ck_assert_int_eq(connecting("::1", 1)->key_kind, KEY_MISSING);
	setenv(RULES_VARIABLE, "auto any *:1 key=key; auto any *:2 via=verbs", 1);
	load_usual();
	ck_assert_int_eq(connecting("::1", 2)->key_kind, KEY_MISSING);
	ck_assert(!was_root || !seteuid(0));
}
END_TEST

START_TEST(a_bundle_gives_the_same_rules_without_the_files)
{
	put("key", GOOD_KEY, 0600);
	load("auto any *:https program=redis-*\ntcp any *:* program=other");
	struct rules *first = rules;
	ck_assert(!remove("key") && !remove("rules.conf"));
	reader = (struct rules_reader){.report = keep_first_error, .files.instead = &first->bundle};
	rules = rules_read_again(&reader);
	ck_assert_int_eq(connecting("::1", 443)->key[KEY_BYTES - 1], 0x1f);
	ck_assert_uint_eq(rules->count, 1);
	ck_assert(bundle_equals(&first->bundle, &rules->bundle));

	bundle_hide_secrets(&first->bundle);
	ck_assert_ptr_null(memmem(first->bundle.bytes, first->bundle.size, HEX, strlen(HEX)));
	rules_free(rules_read_again(&reader));
	expect_error("cannot use the key");
	rules_free(first);
}
END_TEST

START_TEST(upstream_lines_choose_by_program_and_family)
{
	put("preload_config",
	    "# comment\nnginx * * *\nREDIS AF_INET sock_stream 0\nredis inet6 dgram IPPROTO_UDP\n"
	    "redis inet6 stream udp\nnonsense\n",
	    0644);
	load_usual();
	ck_assert_int_eq(connecting("10.0.0.1", 1)->action, RULE_DIRECT);
	ck_assert_ptr_null(connecting("::1", 1));
	ck_assert(rules_want_datagram(rules, AF_INET6, 0));
	ck_assert(!rules_want_datagram(rules, AF_INET6, IPPROTO_ICMPV6));
	ck_assert(!rules_want_datagram(rules, AF_INET, 0));
	put("preload_config", "nonsense\n", 0644);
	load_usual();
	ck_assert(connecting("::1", 1) && rules_want_datagram(rules, AF_INET, IPPROTO_UDP));
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("rules");
	TCase *all = tcase_create("rules");

	tcase_add_checked_fixture(all, set_up, tear_down);
	tcase_set_timeout(all, 30);
	tcase_add_loop_test(all, addresses_and_ports_match, 0, ARRAY_SIZE(services));
	tcase_add_test(all, the_first_match_wins);
	tcase_add_test(all, a_wildcard_listener_meets_rules_for_its_addresses);
	tcase_add_test(all, only_a_named_network_names_peers);
	tcase_add_test(all, cleartext_is_only_for_those_who_ask);
	tcase_add_loop_test(all, spelling_changes_nothing, 0, ARRAY_SIZE(spellings));
	tcase_add_loop_test(all, a_fault_is_named, 0, ARRAY_SIZE(faults));
	tcase_add_test(all, limits_hold_exactly);
	tcase_add_test(all, only_text_files_are_read);
	tcase_add_test(all, sources_have_an_order);
	tcase_add_test(all, each_rule_gets_its_key);
	tcase_add_loop_test(all, a_bad_key_is_refused_where_it_is_needed, 0, ARRAY_SIZE(bad_keys));
	tcase_add_loop_test(all, programs_are_named_as_people_type_them, 0,
			    ARRAY_SIZE(ways_to_name_redis));
	tcase_add_test(all, a_path_keeps_its_apostrophes);
	tcase_add_test(all, an_unreadable_key_costs_only_verbs);
	tcase_add_test(all, a_bundle_gives_the_same_rules_without_the_files);
	tcase_add_test(all, upstream_lines_choose_by_program_and_family);
	suite_add_tcase(suite, all);
	return suite;
}
