/*
 * The verdict of `rspreload compare`, and the forms in which it prints.
 *
 * Each pair of rounds gives a ratio of on to off, and the median of those is the change. If lanes
 * make no difference, each ratio is as likely above 1 as below, since chance ordered the pair. All
 * but one of twelve then fall on one side in under 1% of runs, as do all of eight.
 */
#include "command/compare.h"

#define LEAST_PAIRS 8
/* A pair counts if one of its rounds has so many, or a MiB. */
#define LEAST_REQUESTS 20
#define NOTABLE_CHANGE 1.05
/* Below this share of the bytes, lanes cannot be what made the service faster. */
#define LEAST_LANE_SHARE 0.001
#define WIDE_RANGE 1.5
#define MIB (1 << 20)
#define ROW "%-25s %-27s %-27s %s\n"

enum figure {
	RATE,
	CPU,
	HOST_CPU,
	LANE_SHARE,
	FIGURES,
};

/* A figure has a range for each side, and then one for the pairs' ratios of on to off. */
#define RATIO SIDES
static const char *const columns[] = {"off", "on", "ratio"};

static struct range {
	double median, low, high;
} ranges[FIGURES][RATIO + 1];

static ARRAY_OF(const struct reading *) pairs; /* those with enough traffic */
static const char *unit, *verdict;
static double unit_bytes;
static enum reason reason; /* for staying on TCP with lanes on, if most bytes did */
/* Each `on` makes lasting connections ask their plain peers again, which is otherwise rare. */
static bool retries_in_vain;

static double figure_of(enum figure figure, const struct reading *round)
{
	double units = (double)MAX(round->bytes, 1) / unit_bytes;

	if (figure == LANE_SHARE)
		return lane_share(round);
	if (figure == RATE)
		return units * SECOND / (double)round->time;
	return (double)MAX(figure == CPU ? round->cpu : round->host_cpu, 1) / MICROSECOND / units;
}

static int compare_values(const void *a, const void *b)
{
	return ORDER(*(const double *)a, *(const double *)b);
}

static struct range range_of(enum figure figure, int column)
{
	size_t count = pairs.count, outliers = column == RATIO && count == PAIRS;
	double values[PAIRS] = {0};

	for (size_t i = 0; i < count; i++)
		values[i] = column == RATIO ? figure_of(figure, &pairs.items[i][SIDE_ON]) /
						      figure_of(figure, &pairs.items[i][SIDE_OFF])
					    : figure_of(figure, &pairs.items[i][column]);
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

static bool uses_lanes(void)
{
	return ranges[LANE_SHARE][SIDE_ON].median >= LEAST_LANE_SHARE;
}

static void find_reason(void)
{
	uint64_t new_connections = 0;

	for (unsigned each = 0; each < TABLE_REASONS; each++)
		if (comparison.reasons[each] > comparison.reasons[reason])
			reason = each;
	/* Short rounds may never show more than the attempt. */
	if (!uses_lanes() && reason == REASON_PAIRING)
		reason = REASON_PEER_SILENT;
	entries_each(pair, pairs)
		new_connections += (*pair)[SIDE_OFF].connections + (*pair)[SIDE_ON].connections;
	retries_in_vain = !uses_lanes() && reason == REASON_PEER_SILENT &&
			  new_connections < SIDES * pairs.count;
}

/* Sets the verdict, and returns its grounds. Where the clients set the rate, CPU decides. */
static const char *decide(void)
{
	struct range rate = ranges[RATE][RATIO], cpu = ranges[CPU][RATIO];
	int benefit = direction_of(rate) ?: -direction_of(cpu);
	bool is_clear = benefit > 0 ? uses_lanes() : benefit < 0 && !retries_in_vain;

	verdict = !is_clear ? "tie" : benefit > 0 ? "gain" : "loss";
	if (is_clear && direction_of(rate))
		return formatted(
			"with lanes, the rate is %.2f times TCP's, at %.2f times the CPU for a %s",
			rate.median, cpu.median, unit);
	if (is_clear)
		return formatted(
			"with lanes, a %s takes %.2f times TCP's CPU, and the rate shows no "
			"clear change",
			unit, cpu.median);
	if (!uses_lanes())
		return "its traffic stays on TCP either way";
	if (rate.high > WIDE_RANGE * rate.low || cpu.high > WIDE_RANGE * cpu.low)
		return "the rounds vary too much to show a difference; raise --seconds";
	return "neither the rate nor the CPU clearly differs by 5%";
}

/* Returns the grounds for the verdict, or for its lack. */
static const char *analyse(void)
{
	bool has_requests = comparison.bytes_per_request > 0;

	unit = has_requests ? "request" : "MiB";
	unit_bytes = has_requests ? comparison.bytes_per_request : MIB;
	if (!comparison.pairs)
		return "the service has no traffic; compare it under load";
	for (size_t i = 0; i < PAIRS; i++) {
		const struct reading *pair = comparison.rounds[i];

		if ((double)MAX(pair[SIDE_OFF].bytes, pair[SIDE_ON].bytes) >=
		    MIN(MIB, LEAST_REQUESTS * unit_bytes))
			APPEND(pairs, pair);
	}
	if (pairs.count < LEAST_PAIRS)
		return formatted("too little traffic: %zu of %d pairs of rounds had %d requests or "
				 "1 MiB, and %d must; add load, or raise --seconds",
				 pairs.count, PAIRS, LEAST_REQUESTS, LEAST_PAIRS);
	for (int figure = 0; figure < FIGURES; figure++)
		for (int column = 0; column < SIDES + (figure != LANE_SHARE); column++)
			ranges[figure][column] = range_of(figure, column);
	if (ranges[LANE_SHARE][SIDE_ON].median < 0.5)
		find_reason();
	return decide();
}

static const char *range_text(struct range range, const char *suffix)
{
	int decimals = (range.median < 100) + (range.median < 10);

	return formatted("%.*f%s (%.*f to %.*f)", decimals, range.median, suffix, decimals,
			 range.low, decimals, range.high);
}

static void print_figures(void)
{
	const struct range *shares = ranges[LANE_SHARE];
	const char *const labels[] = {comparison.bytes_per_request > 0 ? "requests/s" : "MiB/s",
				      formatted("its CPU, us/%s", unit),
				      formatted("host's CPU, us/%s", unit)};

	say(stdout, "%s (%d), %s: the median of %zu rounds each way, and the spread",
	    comparison.name, comparison.pid, counted(comparison.processes, "process"), pairs.count);
	printf("\n" ROW, "", "LANES OFF", "LANES ON", "ON / OFF");
	for (int figure = 0; figure < LANE_SHARE; figure++)
		printf(ROW, labels[figure], range_text(ranges[figure][SIDE_OFF], ""),
		       range_text(ranges[figure][SIDE_ON], ""),
		       range_text(ranges[figure][RATIO], "x"));
	printf("%-25s %-27s %.0f%%\n\n", "bytes on lanes",
	       formatted("%.0f%%", 100 * shares[SIDE_OFF].median), 100 * shares[SIDE_ON].median);
	if (reason)
		printf("Why it is on TCP: %s (%s).\n", reason_text(reason), reason_name(reason));
	if (retries_in_vain)
		puts("Each round with lanes on includes new attempts to pair, which are otherwise "
		     "rare.");
	if (shares[SIDE_OFF].median > 0.5)
		puts("Most bytes stayed on lanes while they were off, as a direct rule's do.");
}

static void json_figure(const char *name, enum figure figure)
{
	const struct range *range = ranges[figure];

	if (!verdict) {
		json_text(name, NULL);
		return;
	}
	json_open(name, '{');
	for (int i = 0; figure == LANE_SHARE && i < SIDES; i++)
		json_number(columns[i], range[i].median, 4);
	for (int i = 0; figure != LANE_SHARE && i <= RATIO; i++)
		json_literal(columns[i], formatted("{\"median\":%.6g,\"low\":%.6g,\"high\":%.6g}",
						   range[i].median, range[i].low, range[i].high));
	json_close('}');
}

static void print_json(const char *grounds)
{
	json_open(NULL, '{');
	json_number("pid", comparison.pid, 0);
	json_number("processes", comparison.processes, 0);
	json_text("program", comparison.name);
	json_text("verdict", verdict);
	json_text("text", grounds);
	json_text("reason", reason ? reason_name(reason) : NULL);
	json_text("unit", unit);
	json_number("bytes_per_unit", unit_bytes, 1);
	json_figure("rate", RATE);
	json_figure("cpu_us", CPU);
	json_figure("host_cpu_us", HOST_CPU);
	json_figure("lane_share", LANE_SHARE);
	json_open("rounds", '[');
	for (size_t i = 0; i < comparison.pairs * SIDES; i++) {
		const struct reading *round = &comparison.rounds[i / SIDES][i % SIDES];

		json_open(NULL, '{');
		json_text("lanes", columns[i % SIDES]);
		json_number("seconds", (double)round->time / SECOND, 6);
		json_number("bytes", round->bytes, 0);
		json_number("lane_bytes", round->lane_bytes, 0);
		json_number("cpu_seconds", (double)round->cpu / SECOND, 6);
		json_close('}');
	}
	json_close(']');
	json_close('}');
}

bool comparison_print(bool as_json)
{
	const char *grounds = analyse();

	if (verdict && !as_json)
		print_figures();
	if (as_json)
		print_json(grounds);
	else
		printf("%s: %s\n", verdict ?: "no verdict", grounds);
	return verdict;
}
