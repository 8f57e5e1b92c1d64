/*
 * Some verbs can wait long in the kernel: a connect on iWARP, for a silent peer or port mapper, and
 * the destruction of a queue pair, for as long as a dead link holds its packets. Such a call gets a
 * thread of its own, so that other lanes go on. Only the service thread touches the list and count.
 */
#include "base/thread.h"
#include "transport/verbs/state.h"

#define MOST_THREADS 16

static struct list waiting;
static unsigned running;

static void *make_call(void *argument)
{
	struct verbs_lane *lane = argument;

	if (!service_is_current())
		thread_settle("rspreload-verbs");
	lane->aside.result = lane->aside.call(lane);
	service_post(&lane->aside.job);
	return NULL;
}

static void start_next(void)
{
	if (!waiting.first || running == MOST_THREADS)
		return;
	struct verbs_lane *lane = list_first(&waiting, struct verbs_lane, aside.link);

	list_remove(&lane->aside.link);
	running++;
	if (thread_start(make_call, lane))
		make_call(lane);
}

static void come_back(struct job *job)
{
	struct verbs_lane *lane = container_of(job, struct verbs_lane, aside.job);

	running--;
	start_next();
	lane->aside.call = NULL;
	if (lane->is_destroyed)
		verbs_lane_destroy(&lane->base);
	else if (lane->started)
		service_post(&lane->chores);
	else if (lane->aside.result)
		verbs_give_up(lane->setup, lane->aside.result);
}

void verbs_call_aside(struct verbs_lane *lane, int (*call)(struct verbs_lane *lane))
{
	lane->aside = (struct aside){.call = call, .job.run = come_back};
	list_append(&waiting, &lane->aside.link);
	start_next();
}

void verbs_asides_forget(void)
{
	waiting = (struct list){0};
	running = 0;
}
