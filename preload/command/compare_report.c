/*
 * The verdict of `rspreload compare`, and the forms in which it prints.
 *
 * Each pair of rounds gives a ratio of on to off, and the median of those is the change. If lanes
 * make no difference, each ratio is as likely above 1 as below, since chance ordered the pair. All
 * but one of twelve then fall on one side in under 1% of runs, as do all of eight.
 */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/compare.h"
#include "command/report.h"

#define LEAST_PAIRS 8
/* A pair counts if one of its rounds has either. */
#define LEAST_REQUESTS 20
#define LEAST_BYTES (1 << 20)
#define NOTABLE_CHANGE 1.05
/* Below this share of the bytes, lanes cannot be what made the service faster. */
#define LEAST_LANE_SHARE 0.001
#define WIDE_RANGE 1.5
#define MIB (1 << 20)
#define CELL_BYTES 80
#define ROW "%-25s %-27s %-27s %s"

enum figure {
	FIGURE_RATE,
	FIGURE_CPU,
	FIGURE_HOST_CPU,
	FIGURES,
};

struct range {
	double median, low, high;
};

struct analysis {
	size_t pairs; /* with enough traffic */
	const char *unit;
	struct range sides[FIGURES][SIDES], ratios[FIGURES];
	double lane_shares[SIDES];
	const char *verdict; /* or NULL */
	enum figure decider;
	enum reason reason; /* the main one for staying on TCP with lanes on */
	/* Each `on` makes lasting connections ask their plain peers again, as they otherwise do
	 * rarely. */
	bool retries_in_vain;
};

static const char *const side_names[SIDES] = {"off", "on"};

static double figure_of(enum figure figure, const struct reading *round, double unit_bytes)
{
	double units = (double)MAX(round->bytes, 1) / unit_bytes;

	if (figure == FIGURE_RATE)
		return units * SECOND / (double)round->time;
	return (double)MAX(figure == FIGURE_CPU ? round->cpu : round->host_cpu, 1) / MICROSECOND /
	       units;
}

static int compare_values(const void *a, const void *b)
{
	return ORDER(*(const double *)a, *(const double *)b);
}

static struct range range_of(double *values, size_t count, size_t outliers)
{
	qsort(values, count, sizeof(*values), compare_values);
	return (struct range){(values[(count - 1) / 2] + values[count / 2]) / 2, values[outliers],
			      values[count - 1 - outliers]};
}

/* 1 for a rise, -1 for a fall, and 0 if it is small or the pairs disagree. */
static int direction_of(struct range ratio)
{
	return (ratio.low > 1 && ratio.median >= NOTABLE_CHANGE) -
	       (ratio.high < 1 && ratio.median <= 1 / NOTABLE_CHANGE);
}

static bool uses_lanes(const struct analysis *analysis)
{
	return analysis->lane_shares[SIDE_ON] >= LEAST_LANE_SHARE;
}

/* Where the clients set the rate, it cannot change, and CPU decides. */
static void decide(struct analysis *analysis)
{
	int rate = direction_of(analysis->ratios[FIGURE_RATE]);
	int benefit = rate ? rate : -direction_of(analysis->ratios[FIGURE_CPU]);

	analysis->decider = rate ? FIGURE_RATE : FIGURE_CPU;
	if (benefit > 0 && uses_lanes(analysis))
		analysis->verdict = "gain";
	else
		analysis->verdict = benefit < 0 && !analysis->retries_in_vain ? "loss" : "tie";
}

static bool has_enough(const struct comparison *comparison, const struct reading pair[SIDES])
{
	double bytes = (double)MAX(pair[SIDE_OFF].bytes, pair[SIDE_ON].bytes);

	return bytes >= LEAST_BYTES || (comparison->bytes_per_request > 0 &&
					bytes >= LEAST_REQUESTS * comparison->bytes_per_request);
}

static struct analysis analyse(const struct comparison *comparison)
{
	bool has_requests = comparison->bytes_per_request > 0;
	struct analysis analysis = {.unit = has_requests ? "request" : "MiB"};
	double unit_bytes = has_requests ? comparison->bytes_per_request : MIB;
	const struct reading *pairs[PAIRS];
	uint64_t new_connections = 0;

	for (size_t i = 0; i < comparison->pairs; i++)
		if (has_enough(comparison, comparison->rounds[i]))
			pairs[analysis.pairs++] = comparison->rounds[i];
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (comparison->reasons[reason] > comparison->reasons[analysis.reason])
			analysis.reason = reason;
	if (analysis.pairs < LEAST_PAIRS)
		return analysis;
	for (int side = 0; side < SIDES; side++) {
		double shares[PAIRS];

		for (size_t i = 0; i < analysis.pairs; i++) {
			shares[i] = lane_share(&pairs[i][side]);
			new_connections += pairs[i][side].connections;
		}
		analysis.lane_shares[side] = range_of(shares, analysis.pairs, 0).median;
	}
	/* Short rounds may never show more than the attempt. */
	if (!uses_lanes(&analysis) && analysis.reason == REASON_PAIRING)
		analysis.reason = REASON_PEER_SILENT;
	analysis.retries_in_vain = !uses_lanes(&analysis) &&
				   analysis.reason == REASON_PEER_SILENT &&
				   new_connections < SIDES * analysis.pairs;
	for (int figure = 0; figure < FIGURES; figure++) {
		double values[SIDES][PAIRS], ratios[PAIRS];

		for (size_t i = 0; i < analysis.pairs; i++) {
			for (int side = 0; side < SIDES; side++)
				values[side][i] = figure_of(figure, &pairs[i][side], unit_bytes);
			ratios[i] = values[SIDE_ON][i] / values[SIDE_OFF][i];
		}
		for (int side = 0; side < SIDES; side++)
			analysis.sides[figure][side] = range_of(values[side], analysis.pairs, 0);
		analysis.ratios[figure] = range_of(ratios, analysis.pairs, analysis.pairs == PAIRS);
	}
	decide(&analysis);
	return analysis;
}

static bool stays_on_tcp(const struct analysis *analysis)
{
	return analysis->verdict && analysis->lane_shares[SIDE_ON] < 0.5;
}

static char *explain_verdict(const struct comparison *comparison, const struct analysis *analysis)
{
	const struct range *ratios = analysis->ratios;

	if (!comparison->pairs)
		return formatted("the service has no traffic; compare it under load");
	if (!analysis->verdict)
		return formatted("too little traffic: %zu of %d pairs of rounds had %d requests or "
				 "1 MiB, and %d must; add load, or raise --seconds",
				 analysis->pairs, PAIRS, LEAST_REQUESTS, LEAST_PAIRS);
	if (strcmp(analysis->verdict, "tie") != 0 && analysis->decider == FIGURE_RATE)
		return formatted("with lanes, the rate is %.2f times TCP's, at %.2f times the CPU "
				 "for a %s",
				 ratios[FIGURE_RATE].median, ratios[FIGURE_CPU].median,
				 analysis->unit);
	if (strcmp(analysis->verdict, "tie") != 0)
		return formatted(
			"with lanes, a %s takes %.2f times TCP's CPU, and the rate shows no "
			"clear change",
			analysis->unit, ratios[FIGURE_CPU].median);
	if (!uses_lanes(analysis))
		return formatted("its traffic stays on TCP either way");
	if (ratios[FIGURE_RATE].high > WIDE_RANGE * ratios[FIGURE_RATE].low ||
	    ratios[FIGURE_CPU].high > WIDE_RANGE * ratios[FIGURE_CPU].low)
		return formatted("the rounds vary too much to show a difference; raise --seconds");
	return formatted("neither the rate nor the CPU clearly differs by 5%%");
}

static int decimals_for(double value)
{
	return (value < 100) + (value < 10);
}

static const char *format_range(struct range range, const char *suffix, char text[CELL_BYTES])
{
	int decimals = decimals_for(range.median);

	snprintf(text, CELL_BYTES, "%.*f%s (%.*f to %.*f)", decimals, range.median, suffix,
		 decimals, range.low, decimals, range.high);
	return text;
}

static void print_figures(const struct analysis *analysis)
{
	bool has_requests = strcmp(analysis->unit, "request") == 0;
	const char *const labels[FIGURES] = {
		has_requests ? "requests/s" : "MiB/s",
		has_requests ? "its CPU, us/request" : "its CPU, us/MiB",
		has_requests ? "host's CPU, us/request" : "host's CPU, us/MiB"};
	char cells[3][CELL_BYTES];

	printf("\n" ROW "\n", "", "LANES OFF", "LANES ON", "ON / OFF");
	for (int figure = 0; figure < FIGURES; figure++)
		printf(ROW "\n", labels[figure],
		       format_range(analysis->sides[figure][SIDE_OFF], "", cells[0]),
		       format_range(analysis->sides[figure][SIDE_ON], "", cells[1]),
		       format_range(analysis->ratios[figure], "x", cells[2]));
	for (int side = 0; side < SIDES; side++)
		snprintf(cells[side], CELL_BYTES, "%.0f%%", 100 * analysis->lane_shares[side]);
	printf("%-25s %-27s %s\n\n", "bytes on lanes", cells[SIDE_OFF], cells[SIDE_ON]);
	if (stays_on_tcp(analysis) && analysis->reason)
		printf("Why it is on TCP: %s (%s).\n", reason_text(analysis->reason),
		       reason_name(analysis->reason));
	if (analysis->retries_in_vain)
		puts("Each round with lanes on includes new attempts to pair, which are otherwise "
		     "rare.");
	if (analysis->lane_shares[SIDE_OFF] > 0.5)
		puts("Most bytes stayed on lanes while they were off, as a direct rule's do.");
}

bool compare_print_text(const struct comparison *comparison)
{
	struct analysis analysis = analyse(comparison);
	FREED char *text = explain_verdict(comparison, &analysis);

	if (analysis.verdict) {
		say(stdout,
		    "%s (%d), %zu process%s: the median of %zu rounds each way, and the spread",
		    comparison->name, comparison->pid, comparison->processes,
		    comparison->processes == 1 ? "" : "es", analysis.pairs);
		print_figures(&analysis);
	}
	printf("%s: %s\n", analysis.verdict ? analysis.verdict : "no verdict", text);
	return analysis.verdict;
}

static void print_json_range(const char *before, const char *name, struct range range)
{
	printf("%s\"%s\":{\"median\":%.6g,\"low\":%.6g,\"high\":%.6g}", before, name, range.median,
	       range.low, range.high);
}

static void print_json_figures(const struct analysis *analysis)
{
	static const char *const names[FIGURES] = {"rate", "cpu_us", "host_cpu_us"};

	for (int figure = 0; figure < FIGURES; figure++) {
		printf(",\"%s\":%s", names[figure], analysis->verdict ? "{" : "null");
		if (!analysis->verdict)
			continue;
		for (int side = 0; side < SIDES; side++)
			print_json_range(side ? "," : "", side_names[side],
					 analysis->sides[figure][side]);
		print_json_range(",", "ratio", analysis->ratios[figure]);
		putchar('}');
	}
	printf(analysis->verdict ? ",\"lane_share\":{\"off\":%.4f,\"on\":%.4f}"
				 : ",\"lane_share\":null",
	       analysis->lane_shares[SIDE_OFF], analysis->lane_shares[SIDE_ON]);
}

bool compare_print_json(const struct comparison *comparison)
{
	struct analysis analysis = analyse(comparison);
	FREED char *text = explain_verdict(comparison, &analysis);

	printf("{\"pid\":%d,\"processes\":%zu", comparison->pid, comparison->processes);
	print_member("program", comparison->name);
	print_member("verdict", analysis.verdict);
	print_member("text", text);
	print_member("reason", stays_on_tcp(&analysis) && analysis.reason
				       ? reason_name(analysis.reason)
				       : NULL);
	print_member("unit", analysis.unit);
	printf(",\"bytes_per_unit\":%.1f",
	       comparison->bytes_per_request > 0 ? comparison->bytes_per_request : MIB);
	print_json_figures(&analysis);
	fputs(",\"rounds\":[", stdout);
	for (size_t i = 0; i < comparison->pairs * SIDES; i++) {
		const struct reading *round = &comparison->rounds[i / SIDES][i % SIDES];

		printf("%s{\"lanes\":\"%s\",\"seconds\":%.6f,\"bytes\":%" PRIu64
		       ",\"lane_bytes\":%" PRIu64 ",\"cpu_seconds\":%.6f}",
		       i ? "," : "", side_names[i % SIDES], (double)round->time / SECOND,
		       round->bytes, round->lane_bytes, (double)round->cpu / SECOND);
	}
	puts("]}");
	return analysis.verdict;
}
