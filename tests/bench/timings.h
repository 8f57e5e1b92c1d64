/* Round trips, kept as a histogram so that a run of any length takes the same memory. */
#pragma once

#include <math.h>
#include <stdio.h>

/* Each bucket is 1% wider than the last, from 10 ns to about a minute. */
#define TIMING_BUCKETS 2300
#define TIMING_GROWTH 1.01
#define SHORTEST_TIMING 1e-8

struct timings {
	long count, buckets[TIMING_BUCKETS];
};

static inline void timings_add(struct timings *timings, double seconds)
{
	double bucket = logf((float)(fmax(seconds, SHORTEST_TIMING) / SHORTEST_TIMING)) /
			log(TIMING_GROWTH);

	timings->buckets[(int)fmin(bucket, TIMING_BUCKETS - 1)]++;
	timings->count++;
}

static inline void timings_merge(struct timings *all, const struct timings *part)
{
	for (int i = 0; i < TIMING_BUCKETS; i++)
		all->buckets[i] += part->buckets[i];
	all->count += part->count;
}

static inline double timings_quantile(const struct timings *timings, double share)
{
	int bucket = 0;

	for (long left = (long)(share * (double)timings->count);
	     (left -= timings->buckets[bucket]) > 0;)
		bucket++;
	return SHORTEST_TIMING * pow(TIMING_GROWTH, bucket + 0.5);
}

/* One line of JSON. */
static inline void timings_print(const struct timings *timings, double seconds, double cpu_seconds)
{
	printf("{\"requests\": %ld, \"seconds\": %g, \"cpu\": %g, \"median\": %g, \"p99\": %g}\n",
	       timings->count, seconds, cpu_seconds, timings_quantile(timings, 0.5),
	       timings_quantile(timings, 0.99));
}
