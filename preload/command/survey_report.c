/* The forms in which `rspreload survey` prints. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/doctor.h"
#include "command/report.h"
#include "command/survey.h"
#include "core/directory.h"

#define ROW "%-15s %7s %-*s %8s %7s %6s %7s %-16s %s"
#define MOST_ROWS_WITHOUT_GAIN 20
#define CELL_BYTES 64

static const char *const place_names[PLACE_COUNT] = {"here", "container", "rdma", "elsewhere"};

static const struct {
	const char *name, *text;
} outlooks[OUTLOOK_COUNT] = {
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

static double per_second(const struct survey *survey, uint64_t count)
{
	return (double)count * SECOND / (double)survey->watch.elapsed;
}

static double cores_saved(const struct survey *survey, const struct service *service)
{
	return (double)service->gain / (double)survey->watch.elapsed;
}

static double mean_open(const struct survey *survey, const struct service *service)
{
	return (double)service->all.sightings / survey->watch.samples;
}

/* In seconds, by Little's law. If no sample caught a connection open, this is an upper bound. */
static double lifetime(const struct survey *survey, const struct service *service)
{
	return (double)MAX(service->all.sightings, 1) / survey->watch.samples /
	       per_second(survey, service->all.closed);
}

static const char *format_program(const struct service *service, char text[CELL_BYTES])
{
	if (service->program)
		return service->program->name;
	snprintf(text, CELL_BYTES, service->knows_user ? "(user %u)" : "?", service->user);
	return text;
}

typedef void note_fn(const struct program *program, bool is_client,
		     const struct obstacle *obstacle);

static void each_obstacle(const struct service *service, note_fn *note)
{
	static const struct obstacle no_devices = {
		"no-devices", "cannot see " DEVICE_DIR,
		"add the systemd drop-in, or pass the devices into its container"};

	for (size_t i = 0; i <= service->client_count; i++) {
		const struct program *program = i ? service->clients[i - 1] : service->program;

		for (size_t j = 0; program && j < program->obstacle_count; j++)
			note(program, i, &program->obstacles[j]);
	}
	if (service->program && service->program->sees_no_devices &&
	    service->shares[PLACE_RDMA].gain)
		note(service->program, false, &no_devices);
}

/* One rule serves both ends, and all services on the port. NULL if it needs none of its own. */
static char *rule_for(const struct survey *survey, size_t index)
{
	const struct service *service = survey->services[index];

	for (size_t i = 0; service->needs_rule && i < index; i++)
		if (survey->services[i]->needs_rule &&
		    survey->services[i]->address.port == service->address.port)
			return NULL;
	return service->needs_rule ? formatted("auto any *:%u", service->address.port) : NULL;
}

static size_t unseen_networks(const struct survey *survey)
{
	size_t unseen = 0;

	for (size_t i = 0; i < survey->networks.count; i++)
		unseen += survey->networks.list[i].inside.error != 0;
	return unseen;
}

static const char *format_lifetime(const struct survey *survey, const struct service *service,
				   char text[CELL_BYTES])
{
	const struct share *all = &service->all;

	if (!all->connections)
		return "-";
	double time =
		all->closed ? lifetime(survey, service) : (double)survey->watch.elapsed / SECOND;
	const char *sign = !all->closed ? ">" : all->sightings ? "" : "<";
	if (time < 1)
		snprintf(text, CELL_BYTES, "%s%.*fms", sign, time < 0.01 ? 2 : 0, time * 1000);
	else
		snprintf(text, CELL_BYTES, "%s%.0fs", sign, time);
	return text;
}

static const char *format_places(const struct service *service, char text[CELL_BYTES])
{
	int length = 0;

	for (int place = 0; place < PLACE_COUNT; place++)
		if (service->shares[place].connections)
			length += sprintf(text + length, "%s%s", length ? "," : "",
					  place_names[place]);
	return length ? text : "-";
}

static const char *format_service(const struct service *service, char text[CELL_BYTES])
{
	char address[ADDRESS_TEXT_BYTES];

	snprintf(text, CELL_BYTES, "%s%s", service->role == ROLE_CONNECT ? "to " : "",
		 address_format(&service->address, address));
	return text;
}

static void print_obstacle(const struct program *program, bool is_client,
			   const struct obstacle *obstacle)
{
	say(stdout, "    %s%s %s%s%s", is_client ? "its client " : "", program->name,
	    obstacle->text, obstacle->remedy ? ": " : "", obstacle->remedy ? obstacle->remedy : "");
}

static void print_details(const struct service *service)
{
	FREED char *clients = NULL;

	if (!service->netns->is_ours)
		printf("    in a container: the network namespace of process %d\n",
		       service->netns->pid);
	for (size_t i = 0; service->gain && i < service->client_count; i++) {
		FREED char *before = clients;

		clients = formatted("%s%s%s", i ? before : "", i ? ", " : "",
				    service->clients[i]->name);
	}
	if (clients)
		say(stdout, "    its clients need the preload too: %s", clients);
	if (service->gain && service->program && service->program->has_preload)
		puts("    it has the preload, yet this traffic is on TCP: see `rspreload status`");
	if (service->rule)
		say(stdout, "    its rule is %s", service->rule);
	if (service->gain || service->outlook == OUTLOOK_BARRED ||
	    service->outlook == OUTLOOK_CLIENTS_BARRED)
		each_obstacle(service, print_obstacle);
}

static void print_row(const struct survey *survey, const struct service *service, int width)
{
	char name[CELL_BYTES], pid[CELL_BYTES] = "?", rate[CELL_BYTES], open[CELL_BYTES],
			       gain[CELL_BYTES];
	char address[CELL_BYTES], lasts[CELL_BYTES], places[CELL_BYTES], bytes[SIZE_TEXT_BYTES];

	if (service->program)
		snprintf(pid, sizeof(pid), "%d", service->program->pid);
	snprintf(rate, sizeof(rate), "%.0f", per_second(survey, service->all.load.requests));
	snprintf(open, sizeof(open), "%.0f", mean_open(survey, service));
	snprintf(gain, sizeof(gain), "%.0f%%", 100 * cores_saved(survey, service));
	say(stdout, ROW, format_program(service, name), pid, width,
	    format_service(service, address), rate,
	    format_size((uint64_t)per_second(survey, service->all.load.bytes), bytes), open,
	    format_lifetime(survey, service, lasts), format_places(service, places),
	    service->outlook == OUTLOOK_GAIN ? gain : outlooks[service->outlook].text);
	print_details(service);
}

static void print_table(const struct survey *survey, size_t first, size_t end, const char *title,
			const char *last_column)
{
	int width = (int)strlen("SERVICE");
	char text[CELL_BYTES];

	if (first == end)
		return;
	for (size_t i = first; i < end; i++)
		width = MAX(width, (int)strlen(format_service(survey->services[i], text)));
	printf("\n%s\n" ROW "\n", title, "PROGRAM", "PID", width, "SERVICE", "REQ/S", "BYTES/S",
	       "OPEN", "LASTS", "PEERS", last_column);
	for (size_t i = first; i < end; i++)
		print_row(survey, survey->services[i], width);
}

/* The comment is pasted into a rules file or a shell, so it keeps only harmless characters. */
static void print_rule(const char *rule, const struct program *program)
{
	printf("%-20s # ", rule);
	for (const char *at = program ? program->name : "unknown"; *at; at++)
		putchar((isascii(*at) && isalnum(*at)) || strchr("-._", *at) ? *at : '_');
	putchar('\n');
}

static void print_rules(const struct survey *survey, size_t gainers)
{
	bool has_title = false, needs[PLACE_COUNT] = {0};

	for (size_t i = 0; i < gainers; i++) {
		FREED char *rule = rule_for(survey, i);

		if (rule && !has_title)
			puts("\nRules for " SETTINGS_DIR "/rules.conf, at both ends:\n");
		if (rule)
			print_rule(rule, survey->services[i]->program);
		has_title |= rule != NULL;
		for (int place = 0; place < PLACE_COUNT; place++)
			needs[place] |= survey->services[i]->shares[place].gain != 0;
	}
	if (needs[PLACE_CONTAINER])
		puts("\nPeers in containers need the shared directory, " DIRECTORY_DEFAULT
		     ": see `rspreload doctor`.");
	if (needs[PLACE_RDMA])
		puts("\nPeers on an RDMA subnet need a key: see `rspreload keygen` and `rspreload "
		     "probe`.");
}

static void print_blind_spots(const struct survey *survey)
{
	size_t networks = unseen_networks(survey), processes = survey->programs.unseen;

	if (networks || processes || survey->watch.missed_closings ||
	    survey->watch.misses_all_closings)
		puts("\nNot seen:");
	if (networks)
		printf("  the traffic in %zu other network namespace%s, which only root may "
		       "enter\n",
		       networks, networks == 1 ? "" : "s");
	if (processes)
		printf("  the sockets and obstacles of %zu process%s, which only root may look "
		       "into\n",
		       processes, processes == 1 ? "" : "es");
	if (survey->watch.misses_all_closings)
		puts("  connections that closed during the survey, of which the kernel gives no "
		     "notice");
	if (survey->watch.missed_closings)
		printf("  %" PRIu64
		       " connections that closed too fast to count, so rates are low\n",
		       survey->watch.missed_closings);
}

void survey_print_text(const struct survey *survey)
{
	size_t gainers = 0, networks = survey->networks.count - unseen_networks(survey);

	while (gainers < survey->count && survey->services[gainers]->outlook == OUTLOOK_GAIN)
		gainers++;
	size_t end = MIN(survey->count, gainers + MOST_ROWS_WITHOUT_GAIN);
	printf("Watched %zu service%s in %zu network namespace%s for %.0f s.\n", survey->count,
	       survey->count == 1 ? "" : "s", networks, networks == 1 ? "" : "s",
	       (double)survey->watch.elapsed / SECOND);
	if (!gainers)
		puts("\nNone would gain at this load.");
	print_table(survey, 0, gainers,
		    "Would gain, best first. SAVES is a rough guess, in percent of a core at both "
		    "ends.",
		    "SAVES");
	print_table(survey, gainers, end, "Would gain little or nothing:", "WHY");
	if (end < survey->count)
		printf("and %zu more, which --json lists\n", survey->count - end);
	print_rules(survey, gainers);
	print_blind_spots(survey);
}

static const char *separator;

static void print_json_obstacle(const struct program *program, bool is_client,
				const struct obstacle *obstacle)
{
	printf("%s{\"pid\":%d", separator, program->pid);
	print_member("program", program->name);
	print_member("end", is_client ? "client" : "service");
	print_member("obstacle", obstacle->name);
	print_member("text", obstacle->text);
	print_member("remedy", obstacle->remedy);
	putchar('}');
	separator = ",";
}

static void print_number(const char *name, bool is_known, double value, int decimals)
{
	printf(is_known ? ",\"%s\":%.*f" : ",\"%s\":null", name, decimals, value);
}

static void print_json_service(const struct survey *survey, const struct service *service)
{
	const struct program *program = service->program;
	const struct share *all = &service->all;
	char address[ADDRESS_TEXT_BYTES];

	printf("{\"port\":%u", service->address.port);
	print_member("address", address_format(&service->address, address));
	print_member("role", service->role == ROLE_LISTEN ? "listen" : "connect");
	print_member("program", program ? program->name : NULL);
	print_number("pid", program, program ? program->pid : 0, 0);
	print_number("user", service->knows_user, service->user, 0);
	print_number("container_pid", !service->netns->is_ours, service->netns->pid, 0);
	print_member("outlook", outlooks[service->outlook].name);
	print_member("outlook_text", outlooks[service->outlook].text);
	print_number("cores_saved", true, cores_saved(survey, service), 4);
	print_number("requests_per_second", true, per_second(survey, all->load.requests), 1);
	print_number("bytes_per_second", true, per_second(survey, all->load.bytes), 0);
	print_number("closed_per_second", true, per_second(survey, all->closed), 1);
	print_number("open", true, mean_open(survey, service), 1);
	print_number("lifetime_seconds", all->closed, all->closed ? lifetime(survey, service) : 0,
		     6);
	print_member("rule", service->rule);
	for (int place = 0; place < PLACE_COUNT; place++)
		printf("%s\"%s\":%" PRIu64, place ? "," : ",\"peers\":{", place_names[place],
		       service->shares[place].connections);
	fputs("},\"clients\":[", stdout);
	for (size_t i = 0; i < service->client_count; i++) {
		printf("%s{\"pid\":%d", i ? "," : "", service->clients[i]->pid);
		print_member("program", service->clients[i]->name);
		putchar('}');
	}
	fputs("],\"obstacles\":[", stdout);
	separator = "";
	each_obstacle(service, print_json_obstacle);
	fputs("]}", stdout);
}

void survey_print_json(const struct survey *survey)
{
	printf("{\"seconds\":%.3f,\"services\":[", (double)survey->watch.elapsed / SECOND);
	for (size_t i = 0; i < survey->count; i++) {
		fputs(i ? "," : "", stdout);
		print_json_service(survey, survey->services[i]);
	}
	fputs("],\"rules\":[", stdout);
	separator = "";
	for (size_t i = 0; i < survey->count; i++) {
		FREED char *rule = rule_for(survey, i);

		if (!rule)
			continue;
		printf("%s\"%s\"", separator, rule);
		separator = ",";
	}
	printf("],\"unseen_networks\":%zu,\"unseen_processes\":%zu", unseen_networks(survey),
	       survey->programs.unseen);
	print_number("missed_closings", !survey->watch.misses_all_closings,
		     (double)survey->watch.missed_closings, 0);
	puts("}");
}
