/* A preload that counts what a program asks of its device, and prints that at exit. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* A write of more carries the stream. */
#define CONTROL_BYTES 32

static struct ibv_context_ops providers;
static _Atomic long doorbells, requests, completions, messages, inlined, first_bytes;

/* librspreload looks for libibverbs' functions in the handle that it gets here. */
void *dlopen(const char *file, int mode)
{
	__typeof__(dlopen) *next = dlsym(RTLD_NEXT, "dlopen");

	if (!file || mode & RTLD_NOLOAD || strcmp(file, "libibverbs.so.1") != 0)
		return next(file, mode);
	return next(file, RTLD_NOW | RTLD_GLOBAL) ? next(NULL, mode) : NULL;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	doorbells++;
	for (const struct ibv_send_wr *request = first; request; request = request->next) {
		requests++;
		if (!request->num_sge || request->sg_list->length <= CONTROL_BYTES)
			continue;
		if (!messages++)
			first_bytes = request->sg_list->length;
		inlined += (request->send_flags & IBV_SEND_INLINE) != 0;
	}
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

void count_verbs_report(const char *stage);

/* Prints the counts since the last call. */
void count_verbs_report(const char *stage)
{
	printf("%s doorbells: %ld\n", stage, atomic_exchange(&doorbells, 0));
	printf("%s work requests: %ld\n", stage, atomic_exchange(&requests, 0));
	printf("%s completions: %ld\n", stage, atomic_exchange(&completions, 0));
	printf("%s messages: %ld\n", stage, atomic_exchange(&messages, 0));
	printf("%s inline: %ld\n", stage, atomic_exchange(&inlined, 0));
	printf("%s first bytes: %ld\n", stage, atomic_exchange(&first_bytes, 0));
}

__attribute__((destructor)) static void print_counts(void)
{
	count_verbs_report("last");
}
