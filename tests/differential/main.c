/* The differential tester: random socket calls on the kernel's TCP and on lanes, compared. */
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "forced.h"
#include "round.h"
#include "stage.h"

/* A run of this many rounds fails unless so much of its prompt reading was from a lane. */
#define TELLING_ROUNDS 20
#define LEAST_PERCENT_OFF_TCP 25

static const char usage[] =
	"usage: differential --preload LIBRARY [OPTION...]\n"
	"  --preload none compare the kernel with itself, which checks the tester\n"
	"  --verbs        use the device at $TEST_RDMA_ADDRESS, not shared memory\n"
	"  --defaults     use only default settings, not a mix of rules\n"
	"  --seed N       of the first round; each later one adds 1 (1)\n"
	"  --rounds N     connections to try (100)\n"
	"  --seconds N    stop early after this long\n"
	"  --patience MS  how long to wait for what must happen (15000)\n"
	"  --verbose      print each call as it is made";

static uint64_t seed = 1, rounds = 100, deadline = FOREVER;

static uint64_t number(void)
{
	char *end;
	uint64_t value = strtoull(optarg, &end, 10);

	if (end == optarg || *end)
		errx(2, "'%s' is not a number", optarg);
	return value;
}

static void read_options(int count, char **words)
{
	static const struct option options[] = {
		{"preload", required_argument, NULL, 'l'},
		{"verbs", no_argument, NULL, 'r'},
		{"defaults", no_argument, NULL, 'd'},
		{"seed", required_argument, NULL, 's'},
		{"rounds", required_argument, NULL, 'n'},
		{"seconds", required_argument, NULL, 't'},
		{"patience", required_argument, NULL, 'p'},
		{"verbose", no_argument, NULL, 'v'},
		{0},
	};

	const char *preload = NULL;

	for (int option; (option = getopt_long(count, words, "", options, NULL)) >= 0;) {
		switch (option) {
		case 'l':
			preload = optarg;
			break;
		case 'r':
			stage.verbs_address = getenv("TEST_RDMA_ADDRESS");
			if (!stage.verbs_address)
				errx(2, "--verbs needs TEST_RDMA_ADDRESS");
			break;
		case 'd':
			stage.only_defaults = true;
			break;
		case 's':
			seed = number();
			break;
		case 'n':
			rounds = number();
			break;
		case 't':
			deadline = clock_after(number() * SECOND);
			break;
		case 'p':
			stage.patience = (int)number();
			break;
		case 'v':
			stage.verbose = true;
			break;
		default:
			errx(2, "%s", usage);
		}
	}
	if (!preload || optind != count)
		errx(2, "%s", usage);
	stage.preload = strcmp(preload, "none") != 0 ? preload : NULL;
}

static void report(void)
{
	uint64_t percent = totals.bytes ? 100 * totals.bytes_off_tcp / totals.bytes : 0;

	printf("no difference in %" PRIu64 " rounds, %" PRIu64 " steps and %" PRIu64
	       " calls, with %" PRIu64 " deaths and %" PRIu64 " losses of packets\n",
	       totals.rounds, totals.steps, stage_call_count(), totals.deaths, totals.losses);
	if (!stage.preload)
		return;
	printf("%" PRIu64 " lanes of %" PRIu64 " sought, %" PRIu64 " of them returns; %" PRIu64
	       "%% of %" PRIu64 " promptly read bytes left TCP\n",
	       totals.lanes, totals.lanes_sought, totals.returns, percent, totals.bytes);
	forced_report();
	if (totals.rounds >= TELLING_ROUNDS &&
	    (percent < LEAST_PERCENT_OFF_TCP || 2 * totals.lanes < totals.rounds ||
	     !totals.returns))
		errx(EXIT_FAILURE, "too little went by a lane for that to mean anything");
}

int main(int count, char **words)
{
	if (count == 4 && !strcmp(words[1], "--actor"))
		return actor_main(words[0], (int)strtol(words[2], NULL, 10),
				  strtoul(words[3], NULL, 10));
	stage = (struct stage_settings){.program = words[0], .patience = 15000};
	read_options(count, words);

	int capacity = stage_open();
	while (totals.rounds < rounds && clock_until(deadline))
		play_round(seed + totals.rounds, capacity);
	stage_close();
	report();
	return EXIT_SUCCESS;
}
