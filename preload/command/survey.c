/* rspreload survey: which of the host's services would gain from lanes, by the library's policy. */
#include "command/survey.h"

#include <inttypes.h>
#include <search.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "command/command.h"
#include "command/process_rules.h"
#include "core/policy.h"

#define USUAL_DURATION (10 * SECOND)
/* A service gains if lanes would save more than this part of a core. */
#define NOTABLE_GAIN 100

struct open_end {
	struct address client;
	const struct netns
		*loopback_of; /* NULL unless the address is one that each namespace has */
	struct service *service;
	uint32_t inode;
	uint64_t gain;
};

static struct survey *survey_of(struct watch *watch)
{
	return container_of(watch, struct survey, watch);
}

static int compare_keys(const void *first, const void *second)
{
	const struct service *a = first, *b = second;

	return ORDER(a->netns, b->netns)
		       ?: ORDER(a->role, b->role) ?: compare_addresses(&a->address, &b->address);
}

static struct service *service_at(struct survey *survey, const struct netns *netns,
				  enum rule_role role, struct address address)
{
	const struct service key = {.netns = netns, .role = role, .address = address};
	struct service **found = tfind(&key, &survey->index, compare_keys);

	if (found)
		return *found;
	struct service *service = allocated(malloc(sizeof(key)));
	*service = key;
	allocated(tsearch(service, &survey->index, compare_keys));
	APPEND(survey->services, survey->count, service);
	return service;
}

static void see_listener(struct watch *watch, const struct listener *listener)
{
	struct service *service =
		service_at(survey_of(watch), listener->netns, ROLE_LISTEN, listener->address);

	service->listener = listener;
	service->user = listener->user;
	service->knows_user = true;
}

/* A connection that outlives the watch is taken to go on as it did. */
static uint64_t gain_of(const struct watch *watch, const struct connection *connection)
{
	struct load load = connection->load;
	double spans =
		connection->sighting == SEEN_OPEN ? (double)watch->elapsed / (double)BUSY_SPAN : 1;
	uint64_t gain = policy_gain(load.calls, load.bytes);

	if ((double)load.calls < BUSY_CALLS * spans && (double)load.bytes < BUSY_BYTES * spans)
		return 0;
	/* Large calls with long pauses stay on TCP, whose buffers are warmer. */
	if (connection->pause > BURST_PAUSE &&
	    load.bytes > CALLS_OF_BURST * load.requests * BURST_BYTES)
		return 0;
	return connection->sighting == SEEN_WHOLE ? gain - MIN(gain, COST_OF_LEASE) : gain;
}

static void note_open_end(struct survey *survey, struct service *service,
			  const struct connection *connection, uint64_t gain)
{
	const struct address *client =
		connection->listener ? &connection->peer : &connection->local;
	struct open_end end = {*client, address_is_loopback(client) ? connection->netns : NULL,
			       service, connection->inode, gain};

	if (connection->load.bytes)
		APPEND(survey->ends, survey->end_count, end);
	if (connection->load.bytes < service->busiest_bytes)
		return;
	service->busiest_bytes = connection->load.bytes;
	service->busiest_inode = connection->inode;
	if (!connection->listener) {
		service->user = connection->user;
		service->knows_user = true;
	}
}

static void see(struct watch *watch, const struct connection *connection)
{
	struct survey *survey = survey_of(watch);
	const struct listener *listener = connection->listener;
	struct service *service =
		service_at(survey, connection->netns, listener ? ROLE_LISTEN : ROLE_CONNECT,
			   listener ? listener->address : connection->peer);
	struct share *share = &service->shares[networks_place(
		&survey->networks, connection->netns, &connection->local, &connection->peer)];

	if (connection->sighting == SEEN_IN_PASSING) {
		share->sightings++;
		return;
	}
	uint64_t gain = gain_of(watch, connection);
	if (gain || !share->connections) {
		share->local = connection->local;
		share->peer = connection->peer;
	}
	load_add(&share->load, connection->load);
	share->gain += gain;
	share->connections++;
	if (connection->sighting == SEEN_OPEN)
		note_open_end(survey, service, connection, gain);
	else
		share->closed++;
}

static bool goes_on(struct watch *watch, uint64_t left)
{
	show_progress("watching %zu ports: %" PRIu64 " s left", survey_of(watch)->count,
		      howmany(left, SECOND));
	return true;
}

static void share_add(struct share *sum, const struct share *more)
{
	if (more->gain > sum->gain || !sum->connections) {
		sum->local = more->local;
		sum->peer = more->peer;
	}
	load_add(&sum->load, more->load);
	sum->connections += more->connections;
	sum->closed += more->closed;
	sum->sightings += more->sightings;
	sum->gain += more->gain;
}

/* A server goes by its first process, unless that only listens for another, as systemd may. */
static const struct program *program_of(struct programs *programs, const struct service *service)
{
	const struct program *worker = programs_holder(programs, service->busiest_inode, true);
	const struct program *first =
		service->listener ? programs_holder(programs, service->listener->inode, false)
				  : NULL;

	if (!first || !worker)
		return first ? first : worker;
	FREED char *first_file = process_link(first->pid, "exe");
	FREED char *worker_file = process_link(worker->pid, "exe");
	return first_file && worker_file && strcmp(first_file, worker_file) != 0 ? worker : first;
}

static int compare_owners(const void *first, const void *second)
{
	const struct service *a = *(struct service *const *)first;
	const struct service *b = *(struct service *const *)second;

	return ORDER(a->netns, b->netns)		    ?:
	       ORDER(a->role, b->role)			    ?:
	       ORDER(a->address.port, b->address.port) ?:
	       ORDER(a->program, b->program)		    ?: ORDER(a->user, b->user);
}

static int compare_owners_and_addresses(const void *a, const void *b)
{
	return compare_owners(a, b)
		       ?: compare_keys(*(struct service *const *)b, *(struct service *const *)a);
}

/* A server often listens once for IPv4 and once for IPv6. */
static void merge_listeners(struct survey *survey)
{
	struct service **services = survey->services;

	SORT(services, survey->count, compare_owners_and_addresses);
	for (size_t i = 1, kept = 0; i < survey->count; i++) {
		if (services[i]->role != ROLE_LISTEN ||
		    compare_owners(&services[kept], &services[i]) != 0) {
			kept = i;
			continue;
		}
		services[i]->merged_into = services[kept];
		for (int place = 0; place < PLACE_COUNT; place++)
			share_add(&services[kept]->shares[place], &services[i]->shares[place]);
	}
}

static int compare_clients(const void *first, const void *second)
{
	const struct open_end *a = first, *b = second;

	return ORDER(a->loopback_of, b->loopback_of) ?: compare_addresses(&a->client, &b->client);
}

static void add_client(struct service *service, const struct program *client, uint64_t gain)
{
	if (!client)
		return;
	service->barred_gain += program_is_barred(client) ? gain : 0;
	for (size_t i = 0; i < service->client_count; i++)
		if (strcmp(service->clients[i]->name, client->name) == 0 &&
		    service->clients[i]->obstacle_count == client->obstacle_count)
			return;
	APPEND(service->clients, service->client_count, client);
}

/* The two ends of a connection agree on the client's address, even through a published port. */
static void find_clients(struct survey *survey)
{
	SORT(survey->ends, survey->end_count, compare_clients);
	for (size_t i = 1; i < survey->end_count; i++) {
		const struct open_end *a = &survey->ends[i - 1], *b = &survey->ends[i];

		if (compare_clients(a, b) != 0 || a->service->role == b->service->role)
			continue;
		const struct open_end *server = a->service->role == ROLE_LISTEN ? a : b;
		const struct open_end *client = server == a ? b : a;
		client->service->is_seen_from_server = true;
		add_client(server->service->merged_into ?: server->service,
			   programs_holder(&survey->programs, client->inode, true), server->gain);
	}
}

/* A client's side is shown only if it had traffic, and its server is out of sight. */
static bool is_shown(const struct survey *survey, const struct service *service)
{
	if (service->role == ROLE_LISTEN)
		return !service->merged_into;
	const struct netns *owner = networks_owner(&survey->networks, &service->address);
	return service->all.load.bytes && !service->is_seen_from_server &&
	       !service->shares[PLACE_HERE].connections && (!owner || owner->inside.error);
}

/* Returns whether a tcp rule keeps it off lanes. */
static bool consult_rules(struct service *service, const struct share *share)
{
	struct rules_reader reader = {.program = service->program ? service->program->name : "",
				      .report = ignore_problem};
	struct rules *rules = read_rules(&reader, NULL);
	const struct address *target = service->role == ROLE_LISTEN ? &share->local : &share->peer;
	const struct rule *rule = reader.errors || strcmp(rules->source, BUILT_IN_SOURCE) == 0
					  ? NULL
					  : rules_find(rules, service->role, target, &share->peer);
	bool is_kept = rule && rule->route.action == RULE_TCP;

	if (rule)
		service->rule = formatted("%s:%u: %s", rules->source, rule->line, rule->text);
	rules_free(rules);
	return is_kept;
}

static enum outlook judge(const struct survey *survey, struct service *service)
{
	const struct share *all = &service->all;
	struct share near = {0};

	for (int place = 0; place < PLACE_ELSEWHERE; place++)
		share_add(&near, &service->shares[place]);
	if (service->program && service->program->has_preload && !near.gain)
		return OUTLOOK_PRELOADED;
	if (!all->load.bytes)
		return OUTLOOK_IDLE;
	if (program_is_barred(service->program))
		return OUTLOOK_BARRED;
	if (!near.gain && (all->gain || !near.load.bytes))
		return OUTLOOK_ELSEWHERE;
	if (!near.gain)
		return 2 * near.closed > near.connections ? OUTLOOK_SHORT : OUTLOOK_NOT_BUSY;
	if (consult_rules(service, &near))
		return OUTLOOK_TCP_RULE;
	service->gain = near.gain - MIN(near.gain, service->barred_gain);
	if (!service->gain)
		return OUTLOOK_CLIENTS_BARRED;
	return service->gain >= survey->watch.elapsed / NOTABLE_GAIN ? OUTLOOK_GAIN
								     : OUTLOOK_LITTLE;
}

static int compare_ranks(const void *first, const void *second)
{
	const struct service *a = *(struct service *const *)first;
	const struct service *b = *(struct service *const *)second;

	return ORDER(a->outlook, b->outlook)		      ?:
	       ORDER(b->gain, a->gain)			      ?:
	       ORDER(b->all.load.calls, a->all.load.calls) ?:
	       ORDER(b->all.connections, a->all.connections) ?:
	       ORDER(a->address.port, b->address.port)     ?: compare_keys(a, b);
}

static void rank(struct survey *survey)
{
	size_t shown = 0;

	for (size_t i = 0; i < survey->count; i++) {
		struct service *service = survey->services[i];

		for (int place = 0; place < PLACE_COUNT; place++)
			share_add(&service->all, &service->shares[place]);
		if (!is_shown(survey, service))
			continue;
		service->outlook = judge(survey, service);
		service->needs_rule = service->outlook == OUTLOOK_GAIN && !service->rule;
		survey->services[shown++] = service;
	}
	survey->count = shown;
	SORT(survey->services, survey->count, compare_ranks);
}

static void free_service(void *service)
{
	free(((struct service *)service)->clients);
	free(((struct service *)service)->rule);
	free(service);
}

static void release(struct survey *survey)
{
	tdestroy(survey->index, free_service);
	free(survey->services);
	free(survey->ends);
	programs_release(&survey->programs);
	watch_release(&survey->watch);
	networks_release(&survey->networks);
}

static void warn_of_bad_rules(void)
{
	struct rules_reader reader = {.report = ignore_problem};
	struct rules *rules = read_rules(&reader, NULL);

	if (reader.errors)
		complain("warning: %s has an error, and is left out; see `rspreload check`",
			 rules->source);
	rules_free(rules);
}

static void take_survey(struct survey *survey, uint64_t duration)
{
	survey->watch = (struct watch){.networks = &survey->networks,
				       .see = see,
				       .see_listener = see_listener,
				       .goes_on = goes_on};
	watch_traffic(&survey->watch, duration);
	programs_read(&survey->programs);
	erase_progress();
	for (size_t i = 0; i < survey->count; i++)
		survey->services[i]->program = program_of(&survey->programs, survey->services[i]);
	merge_listeners(survey);
	find_clients(survey);
	rank(survey);
}

static int survey(int argc, char **argv)
{
	static const struct option options[] = {
		{"seconds", required_argument, NULL, 's'}, {"json", no_argument, NULL, 'j'}, {0}};
	uint64_t duration = USUAL_DURATION;
	struct survey found = {0};
	struct rlimit files;
	bool json = false;

	for (int option; (option = next_option(argc, argv, options, false)) != -1;) {
		json |= option == 'j';
		if (option == 's')
			duration = seconds_operand(optarg);
	}
	expect_operands(argc, argv, 0, 0);
	warn_of_bad_rules();
	/* Each network namespace takes two. */
	if (!getrlimit(RLIMIT_NOFILE, &files))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
	networks_of_host(&found.networks);
	int error = found.networks.count ? found.networks.list[0].inside.error : ENOENT;
	if (!error) {
		take_survey(&found, duration);
		error = found.networks.list[0].inside.error;
	}
	if (error)
		complain("cannot list the sockets: %s; run `modprobe tcp_diag`, and allow "
			 "AF_NETLINK",
			 strerror(error));
	else
		(json ? survey_print_json : survey_print_text)(&found);
	release(&found);
	return error ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command survey_command = {
	"survey", "[--seconds N] [--json]",
	"Find the services that would gain, before any has the preload",
	"It watches the kernel's counts of TCP traffic, changes nothing, and offers rules.\n"
	"Users see all traffic of their own network, and root also sees containers and programs.\n"
	"  --seconds N  watch for this long, and not for 10\n"
	"  --json       print one JSON object, on one line\n",
	survey};
