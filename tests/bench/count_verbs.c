/* A preload that counts a program's send work requests and completions, and prints them at exit. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>

static struct ibv_context_ops providers;
static _Atomic long requests, completions;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	for (const struct ibv_send_wr *request = first; request; request = request->next)
		requests++;
	return providers.post_send(qp, first, refused);
}

static int poll_cq(struct ibv_cq *cq, int limit, struct ibv_wc *found)
{
	int count = providers.poll_cq(cq, limit, found);

	if (count > 0)
		completions += count;
	return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(ibv_open_device) *next = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context = next(device);

	if (context) {
		providers = context->ops;
		context->ops.post_send = post_send;
		context->ops.poll_cq = poll_cq;
	}
	return context;
}

__attribute__((destructor)) static void print_counts(void)
{
	printf("work requests: %ld\ncompletions: %ld\n", (long)requests, (long)completions);
}
