/* rspreload survey: which of the host's services would gain from lanes, by the library's policy. */
#include "command/survey.h"

#include "command/rules.h"

#define USUAL_DURATION (10 * SECOND)
/* A service gains if lanes would save more than this part of a core. */
#define NOTABLE_GAIN 100

struct survey survey;

/* A server goes by its first process, unless that only listens for another, as systemd may. */
static const struct program *program_of(const struct service *service)
{
	const struct program *worker = socket_holder(service->busiest_inode, true);
	const struct program *first = socket_holder(service->listener_inode, false);

	if (!first || !worker)
		return first ?: worker;
	const char *first_file = process_link(first->pid, "exe");
	const char *worker_file = process_link(worker->pid, "exe");
	return first_file[0] && worker_file[0] && strcmp(first_file, worker_file) != 0 ? worker
										       : first;
}

static int compare_owners(const void *first, const void *second)
{
	const struct prospect *a = *(struct prospect *const *)first;
	const struct prospect *b = *(struct prospect *const *)second;

	return ORDER(a->service.netns, b->service.netns) ?:
	       ORDER(a->service.address.port, b->service.address.port) ?:
	       ORDER(a->program, b->program) ?: ORDER(a->service.user, b->service.user);
}

/* A server often listens once for IPv4 and once for IPv6. */
static void merge_listeners(prospect_list all)
{
	struct index owners = {compare_owners, sizeof(struct prospect *), NULL};

	entries_each(each, all) {
		if (each->service.role != ROLE_LISTEN)
			continue;
		struct prospect *first = *(struct prospect **)index_add(&owners, &each);
		if (first == each)
			continue;
		each->merged_into = first;
		if (compare_addresses(&each->service.address, &first->service.address) > 0)
			first->service.address = each->service.address;
		load_add(&first->service.all, &each->service.all);
		for (int place = 0; place < PLACE_COUNT; place++)
			load_add(&first->service.loads[place], &each->service.loads[place]);
	}
	index_clear(&owners);
}

static int compare_clients(const void *first, const void *second)
{
	const struct open_end *a = first, *b = second;

	return ORDER(a->loopback_of, b->loopback_of) ?: compare_addresses(&a->client, &b->client);
}

static void add_client(struct prospect *server, const struct program *client, uint64_t gain)
{
	if (!client)
		return;
	server->barred_gain += client->is_barred ? gain : 0;
	entries_each(known, server->clients)
		if (strcmp(known->name, client->name) == 0 &&
		    known->obstacles.count == client->obstacles.count)
			return;
	APPEND(server->clients, *client);
}

/* The two ends of a connection agree on the client's address, even through a published port. */
static void find_clients(prospect_list all)
{
	SORT(survey.watch.ends, compare_clients);
	for (size_t i = 1; i < survey.watch.ends.count; i++) {
		const struct open_end *a = &survey.watch.ends.items[i - 1], *b = a + 1;

		if (compare_clients(a, b) != 0 || a->service->role == b->service->role)
			continue;
		const struct open_end *serving = a->service->role == ROLE_LISTEN ? a : b;
		const struct open_end *asking = serving == a ? b : a;
		struct prospect *server = &all.items[serving->service->number];

		all.items[asking->service->number].is_seen_from_server = true;
		add_client(server->merged_into ?: server, socket_holder(asking->inode, true),
			   serving->gain);
	}
}

/* A client's side is shown only if it had traffic, and its server is out of sight. */
static bool is_shown(const struct prospect *prospect)
{
	const struct service *service = &prospect->service;
	const struct netns *owner = networks_owner(&survey.watch.networks, &service->address);

	if (service->role == ROLE_LISTEN)
		return !prospect->merged_into;
	return service->all.bytes && !prospect->is_seen_from_server &&
	       !service->loads[PLACE_HERE].connections && (!owner || owner->error);
}

/* Returns whether a tcp rule keeps it off lanes. */
static bool consult_rules(struct prospect *prospect, const struct load *load)
{
	struct rules_reader reader = {.program = prospect->program ? prospect->program->name : "",
				      .report = ignore_problem};
	struct rules *rules = read_rules(&reader, NULL);
	enum rule_role role = prospect->service.role;
	const struct rule *rule =
		reader.errors || strcmp(rules->source, BUILT_IN_SOURCE) == 0
			? NULL
			: rules_find(rules, role, role == ROLE_LISTEN ? &load->local : &load->peer,
				     &load->peer);
	bool is_kept = rule && rule->route.action == RULE_TCP;

	if (rule)
		prospect->rule = formatted("%s:%u: %s", rules->source, rule->line, rule->text);
	rules_free(rules);
	return is_kept;
}

static enum outlook judge(struct prospect *prospect)
{
	const struct program *program = prospect->program;
	const struct load *all = &prospect->service.all;
	struct load near = {0};

	for (int place = 0; place < PLACE_ELSEWHERE; place++)
		load_add(&near, &prospect->service.loads[place]);
	if (program && program->has_preload && !near.gain)
		return OUTLOOK_PRELOADED;
	if (!all->bytes)
		return OUTLOOK_IDLE;
	if (program && program->is_barred)
		return OUTLOOK_BARRED;
	if (!near.gain && (all->gain || !near.bytes))
		return OUTLOOK_ELSEWHERE;
	if (!near.gain)
		return 2 * near.closed > near.connections ? OUTLOOK_SHORT : OUTLOOK_NOT_BUSY;
	if (consult_rules(prospect, &near))
		return OUTLOOK_TCP_RULE;
	prospect->gain = near.gain - MIN(near.gain, prospect->barred_gain);
	if (!prospect->gain)
		return OUTLOOK_CLIENTS_BARRED;
	return prospect->gain >= survey.watch.elapsed / NOTABLE_GAIN ? OUTLOOK_GAIN
								     : OUTLOOK_LITTLE;
}

static int compare_ranks(const void *first, const void *second)
{
	const struct prospect *a = first, *b = second;
	const struct service *x = &a->service, *y = &b->service;

	return ORDER(a->outlook, b->outlook) ?: ORDER(b->gain, a->gain) ?:
	       ORDER(y->all.calls, x->all.calls) ?: ORDER(y->all.connections, x->all.connections) ?:
	       ORDER(x->address.port, y->address.port) ?: ORDER(x->number, y->number);
}

static void rank(void)
{
	static bool has_rule[UINT16_MAX + 1];
	prospect_list all = {zeroed(survey.watch.services.count, sizeof(struct prospect)), 0};

	list_each(service, &survey.watch.services, struct service, link)
		all.items[all.count++] =
			(struct prospect){*service, .program = program_of(service)};
	merge_listeners(all);
	find_clients(all);
	entries_each(each, all)
		if (is_shown(each)) {
			each->outlook = judge(each);
			APPEND(survey.ranking, *each);
		}
	SORT(survey.ranking, compare_ranks);
	/* One rule serves both ends, and all services on the port. */
	entries_each(each, survey.ranking) {
		uint16_t port = each->service.address.port;

		if (each->outlook == OUTLOOK_GAIN && !each->rule && !has_rule[port]) {
			each->new_rule = formatted("auto any *:%u", port);
			has_rule[port] = true;
		}
	}
}

static void require_own_sockets(void)
{
	int error = survey.watch.networks.count ? survey.watch.networks.items->error : -ENOENT;

	if (error)
		fail("cannot list the sockets: %s; run `modprobe tcp_diag`, and allow AF_NETLINK",
		     strerror(-error));
}

static int take_survey(void)
{
	struct rules_reader reader = {.report = ignore_problem};
	uint64_t duration = duration_option(USUAL_DURATION);

	operands(0, 0);
	const struct rules *rules = read_rules(&reader, NULL);
	if (reader.errors)
		complain("warning: %s has an error, and is left out; see `rspreload check`",
			 rules->source);
	/* Each network namespace takes two. */
	raise_descriptor_limit();
	survey.watch = (struct watch){networks_of_host(), .shows_progress = true};
	require_own_sockets();
	watch_traffic(&survey.watch, duration);
	require_own_sockets();
	entries_each(netns, survey.watch.networks)
		survey.unseen_networks += netns->error != 0;
	survey.unseen_processes = programs_read();
	erase_progress();
	rank();
	(option("json") ? survey_print_json : survey_print_text)();
	return EXIT_SUCCESS;
}

const struct command survey_command = {
	"survey",
	"[--seconds N] [--json]",
	"Find the services that would gain, before any has the preload",
	"It watches the kernel's counts of TCP traffic, changes nothing, and offers rules.\n"
	"Users see all traffic of their own network, and root also sees containers and programs.\n"
	"  --seconds N  watch for this long, and not for 10\n"
	"  --json       print one JSON object, on one line\n",
	take_survey,
	.options = {"seconds=", "json"}};
