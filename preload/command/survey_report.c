/* The forms in which `rspreload survey` prints. */
#include <ctype.h>

#include "command/devices.h"
#include "command/survey.h"
#include "core/directory.h"

#define ROW "%-15s %7s %-*s %8s %7s %6s %7s %-16s %s"
#define MOST_ROWS_WITHOUT_GAIN 20

static const char *const place_names[PLACE_COUNT] = {"here", "container", "rdma", "elsewhere"};

static const struct {
	const char *name, *text;
} outlooks[] = {
	[OUTLOOK_GAIN] = {"gain", "it would gain"},
	[OUTLOOK_LITTLE] = {"little", "lanes would save under 1% of a core"},
	[OUTLOOK_PRELOADED] = {"preloaded", "it has the preload: see status and compare"},
	[OUTLOOK_BARRED] = {"obstacle", "it cannot load the preload"},
	[OUTLOOK_CLIENTS_BARRED] = {"client-obstacle", "its clients cannot load the preload"},
	[OUTLOOK_TCP_RULE] = {"tcp-rule", "a tcp rule names it"},
	[OUTLOOK_ELSEWHERE] = {"elsewhere", "no lane reaches its peers"},
	[OUTLOOK_SHORT] = {"short", "its connections end too soon"},
	[OUTLOOK_NOT_BUSY] = {"not-busy", "no connection carries enough"},
	[OUTLOOK_IDLE] = {"idle", "it had no traffic"},
};

static double seconds(void)
{
	return (double)survey.watch.elapsed / SECOND;
}

static double per_second(uint64_t count)
{
	return (double)count / seconds();
}

static double per_sample(uint64_t count)
{
	return (double)count / survey.watch.samples;
}

static double cores_saved(const struct prospect *prospect)
{
	return per_second(prospect->gain) / SECOND;
}

/* In seconds, by Little's law. If no sample caught a connection open, this is an upper bound. */
static double lifetime(const struct load *load)
{
	return per_sample(MAX(load->sightings, 1)) / per_second(load->closed);
}

static void each_obstacle(const struct prospect *prospect,
			  void (*visit)(const struct program *program, bool is_client,
					const struct program_obstacle *obstacle))
{
	static const struct program_obstacle no_devices = {
		"no-devices", "cannot see " DEVICE_DIR,
		"add the systemd drop-in, or pass the devices into its container"};
	const struct program *server = prospect->program;

	if (server)
		entries_each(each, server->obstacles)
			visit(server, false, each);
	entries_each(client, prospect->clients)
		entries_each(each, client->obstacles)
			visit(client, true, each);
	if (server && prospect->service.loads[PLACE_RDMA].gain &&
	    !process_sees_devices(server->pid))
		visit(server, false, &no_devices);
}

static const char *lifetime_text(const struct load *load)
{
	double time = load->closed ? lifetime(load) : seconds();
	const char *sign = !load->closed ? ">" : load->sightings ? "" : "<";

	if (!load->connections)
		return "-";
	return time < 1 ? formatted("%s%.*fms", sign, time < 0.01 ? 2 : 0, time * 1000)
			: formatted("%s%.0fs", sign, time);
}

static const char *places_text(const struct service *service)
{
	strings names = {0};

	for (int place = 0; place < PLACE_COUNT; place++)
		if (service->loads[place].connections)
			APPEND(names, place_names[place]);
	return names.count ? joined(names, ",") : "-";
}

static const char *service_text(const struct service *service)
{
	return formatted("%s%s", service->role == ROLE_CONNECT ? "to " : "",
			 address_text(&service->address));
}

static void print_obstacle(const struct program *program, bool is_client,
			   const struct program_obstacle *obstacle)
{
	say(stdout, "    %s%s %s%s%s", is_client ? "its client " : "", program->name,
	    obstacle->text, obstacle->remedy ? ": " : "", obstacle->remedy ?: "");
}

static void print_details(const struct prospect *prospect)
{
	const struct netns *netns = prospect->service.netns;
	strings clients = {0};

	if (!netns->is_ours)
		printf("    in a container: the network namespace of process %d\n", netns->pid);
	entries_each(each, prospect->clients)
		APPEND(clients, each->name);
	if (prospect->gain && clients.count)
		say(stdout, "    its clients need the preload too: %s", joined(clients, ", "));
	if (prospect->gain && prospect->program && prospect->program->has_preload)
		puts("    it has the preload, yet this traffic is on TCP: see `rspreload status`");
	if (prospect->rule)
		say(stdout, "    its rule is %s", prospect->rule);
	if (prospect->gain || prospect->outlook == OUTLOOK_BARRED ||
	    prospect->outlook == OUTLOOK_CLIENTS_BARRED)
		each_obstacle(prospect, print_obstacle);
}

static void print_table(prospect_list rows, const char *title, const char *last_column)
{
	int width = (int)strlen("SERVICE");

	entries_each(row, rows)
		width = MAX(width, (int)strlen(service_text(&row->service)));
	if (rows.count)
		printf("\n%s\n" ROW "\n", title, "PROGRAM", "PID", width, "SERVICE", "REQ/S",
		       "BYTES/S", "OPEN", "LASTS", "PEERS", last_column);
	entries_each(row, rows) {
		const struct service *service = &row->service;
		const char *user =
			service->knows_user ? formatted("(user %u)", service->user) : "?";

		say(stdout, ROW, row->program ? row->program->name : user,
		    row->program ? formatted("%d", row->program->pid) : "?", width,
		    service_text(service), formatted("%.0f", per_second(service->all.requests)),
		    size_text((uint64_t)per_second(service->all.bytes)),
		    formatted("%.0f", per_sample(service->all.sightings)),
		    lifetime_text(&service->all), places_text(service),
		    row->outlook == OUTLOOK_GAIN ? formatted("%.0f%%", 100 * cores_saved(row))
						 : outlooks[row->outlook].text);
		print_details(row);
	}
}

/* The comment is pasted into a rules file or a shell, so it keeps only harmless characters. */
static const char *commented_rule(const struct prospect *prospect)
{
	char *name = formatted("%s", prospect->program ? prospect->program->name : "unknown");

	for (char *at = name; *at; at++)
		if (!(isascii(*at) && isalnum(*at)) && !strchr("-._", *at))
			*at = '_';
	return formatted("%-20s # %s", prospect->new_rule, name);
}

static void print_rules(prospect_list gainers)
{
	bool needs_directory = false, needs_key = false;
	strings rules = {0};

	entries_each(each, gainers) {
		if (each->new_rule)
			APPEND(rules, commented_rule(each));
		needs_directory |= each->service.loads[PLACE_CONTAINER].gain != 0;
		needs_key |= each->service.loads[PLACE_RDMA].gain != 0;
	}
	if (rules.count)
		printf("\nRules for " SETTINGS_DIR "/rules.conf, at both ends:\n\n%s\n",
		       joined(rules, "\n"));
	if (needs_directory)
		puts("\nPeers in containers need the shared directory, " DIRECTORY_DEFAULT
		     ": see `rspreload doctor`.");
	if (needs_key)
		puts("\nPeers on an RDMA subnet need a key: see `rspreload keygen` and `rspreload "
		     "probe`.");
}

static void print_unseen(void)
{
	const struct watch *watch = &survey.watch;

	if (survey.unseen_networks || survey.unseen_processes || watch->missed_closings ||
	    watch->misses_all_closings)
		puts("\nNot seen:");
	if (survey.unseen_networks)
		printf("  the traffic in %s, which only root may enter\n",
		       counted(survey.unseen_networks, "other network namespace"));
	if (survey.unseen_processes)
		printf("  the sockets and obstacles of %s, which only root may look into\n",
		       counted(survey.unseen_processes, "process"));
	if (watch->misses_all_closings)
		puts("  connections that closed during the survey, of which the kernel gives no "
		     "notice");
	if (watch->missed_closings)
		printf("  %" PRIu64
		       " connections that closed too fast to count, so rates are low\n",
		       watch->missed_closings);
}

void survey_print_text(void)
{
	prospect_list gainers = {0}, others = {0};

	entries_each(each, survey.ranking)
		if (each->outlook == OUTLOOK_GAIN)
			APPEND(gainers, *each);
		else if (others.count < MOST_ROWS_WITHOUT_GAIN)
			APPEND(others, *each);
	printf("Watched %s in %s for %.0f s.\n", counted(survey.ranking.count, "service"),
	       counted(survey.watch.networks.count - survey.unseen_networks, "network namespace"),
	       seconds());
	if (!gainers.count)
		puts("\nNone would gain at this load.");
	print_table(gainers,
		    "Would gain, best first. SAVES is a rough guess, in percent of a core at both "
		    "ends.",
		    "SAVES");
	print_table(others, "Would gain little or nothing:", "WHY");
	size_t left = survey.ranking.count - gainers.count - others.count;
	if (left)
		printf("and %zu more, which --json lists\n", left);
	print_rules(gainers);
	print_unseen();
}

static void json_obstacle(const struct program *program, bool is_client,
			  const struct program_obstacle *obstacle)
{
	json_open(NULL, '{');
	json_number("pid", program->pid, 0);
	json_text("program", program->name);
	json_text("end", is_client ? "client" : "service");
	json_text("obstacle", obstacle->name);
	json_text("text", obstacle->text);
	json_text("remedy", obstacle->remedy);
	json_close('}');
}

static void json_service(const struct prospect *prospect)
{
	const struct service *service = &prospect->service;
	const struct program *program = prospect->program;
	const struct load *all = &service->all;

	json_open(NULL, '{');
	json_number("port", service->address.port, 0);
	json_text("address", address_text(&service->address));
	json_text("role", service->role == ROLE_LISTEN ? "listen" : "connect");
	json_text("program", program ? program->name : NULL);
	json_number("pid", program ? program->pid : UNKNOWN, 0);
	json_number("user", service->knows_user ? service->user : UNKNOWN, 0);
	json_number("container_pid", service->netns->is_ours ? UNKNOWN : service->netns->pid, 0);
	json_text("outlook", outlooks[prospect->outlook].name);
	json_text("outlook_text", outlooks[prospect->outlook].text);
	json_number("cores_saved", cores_saved(prospect), 4);
	json_number("requests_per_second", per_second(all->requests), 1);
	json_number("bytes_per_second", per_second(all->bytes), 0);
	json_number("closed_per_second", per_second(all->closed), 1);
	json_number("open", per_sample(all->sightings), 1);
	json_number("lifetime_seconds", all->closed ? lifetime(all) : UNKNOWN, 6);
	json_text("rule", prospect->rule);
	json_open("peers", '{');
	for (int place = 0; place < PLACE_COUNT; place++)
		json_number(place_names[place], service->loads[place].connections, 0);
	json_close('}');
	json_open("clients", '[');
	entries_each(client, prospect->clients) {
		json_open(NULL, '{');
		json_number("pid", client->pid, 0);
		json_text("program", client->name);
		json_close('}');
	}
	json_close(']');
	json_open("obstacles", '[');
	each_obstacle(prospect, json_obstacle);
	json_close(']');
	json_close('}');
}

void survey_print_json(void)
{
	json_open(NULL, '{');
	json_number("seconds", seconds(), 3);
	json_open("services", '[');
	entries_each(each, survey.ranking)
		json_service(each);
	json_close(']');
	json_open("rules", '[');
	entries_each(each, survey.ranking)
		if (each->new_rule)
			json_text(NULL, each->new_rule);
	json_close(']');
	json_number("unseen_networks", survey.unseen_networks, 0);
	json_number("unseen_processes", survey.unseen_processes, 0);
	json_number("missed_closings",
		    survey.watch.misses_all_closings ? UNKNOWN : survey.watch.missed_closings, 0);
	json_close('}');
}
