/* Two programs talk, with the preload at both ends, one or neither. */
#include "common.h"

struct setting {
	bool client_is_preloaded, server_is_preloaded;
	int listener_family, client_family; /* AF_UNSPEC is IPv4 on an IPv6 socket */
	const char *ports, *options;
	bool expects_lane;
};

static const int families[][2] = {
	{AF_INET, AF_INET},
	{AF_INET6, AF_INET6},
	{AF_UNSPEC, AF_INET},
	{AF_INET, AF_UNSPEC},
};
static const char *const thresholds[] = {"", "after=0"};
#define VARIANTS (COUNT(families) * COUNT(thresholds))

static pid_t start_talker(const struct setting *setting, bool is_preloaded, const char *first,
			  const char *second, const char *third)
{
	char rules[128];
	pid_t child = fork();

	if (child)
		return child;
	snprintf(rules, sizeof(rules), "auto any *:%s timeout=10s %s %s", setting->ports,
		 setting->options, verbs_expected() ? "via=verbs key=none" : "");
	setenv("RSPRELOAD_RULES", rules, true);
	if (!is_preloaded)
		unsetenv("LD_PRELOAD");
	_exit(execl(sibling_path("talker"), "talker", first, second, third, NULL));
}

static void talk(const struct setting *setting)
{
	int listener = listener_open(setting->listener_family);
	bool is_mapped = setting->client_family == AF_UNSPEC;
	char number[16], port[16], host[64];

	fcntl(listener, F_SETFD, 0);
	snprintf(number, sizeof(number), "%d", listener);
	snprintf(port, sizeof(port), "%u", local_port(listener));
	snprintf(host, sizeof(host), "%s%s", is_mapped ? "::ffff:" : "",
		 test_host(is_mapped ? AF_INET : setting->client_family));
	pid_t server = start_talker(setting, setting->server_is_preloaded, number, NULL, NULL);
	close(listener);
	child_await(start_talker(setting, setting->client_is_preloaded, host, port,
				 setting->expects_lane && lanes_expected() ? "lane" : "tcp"));
	child_await(server);
}

static void talk_in_mix(int variant, bool client_is_preloaded, bool server_is_preloaded)
{
	const int *family = families[variant / COUNT(thresholds)];

	talk(&(struct setting){client_is_preloaded, server_is_preloaded, family[0], family[1], "*",
			       thresholds[variant % COUNT(thresholds)],
			       client_is_preloaded && server_is_preloaded});
}

START_TEST(two_preloaded_ends_leave_tcp)
{
	talk_in_mix(_i, true, true);
}
END_TEST

START_TEST(a_plain_end_sees_plain_tcp)
{
	talk_in_mix(_i % VARIANTS, _i % 3 == 0, _i % 3 == 1);
}
END_TEST

START_TEST(a_port_that_no_rule_names_stays_on_tcp)
{
	talk(&(struct setting){true, true, AF_INET, AF_INET, "1", "after=0", false});
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("mixes");

	tcase_add_loop_test(ADD_CASE(suite, "lanes", WITH_NOTHING, NULL),
			    two_preloaded_ends_leave_tcp, 0, VARIANTS);
	/* Three mixes and eight variants meet in every way, or each at least once in a sample. */
	tcase_add_loop_test(
		ADD_CASE(suite, "plain", WITH_NOTHING, a_port_that_no_rule_names_stays_on_tcp),
		a_plain_end_sees_plain_tcp, 0, getenv("TEST_SAMPLE") ? VARIANTS : 3 * VARIANTS);
	return suite;
}
