#include "shortage.h"

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "wait/service.h"

#define NOTHING (-1)

static _Atomic int scarce = NOTHING, left;

void shortage_begin(enum resource resource, int granted)
{
	left = granted;
	scarce = (int)resource;
}

bool shortage_has_refused(void)
{
	return left < 0;
}

void shortage_end(void)
{
	scarce = NOTHING;
}

static bool refuses(enum resource resource)
{
	if (!service_is_current() || scarce != (int)resource || left-- > 0)
		return false;
	errno = resource == RESOURCE_CHANNEL ? EMFILE : ENOMEM;
	return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses,cert-dcl*) */
#define WRAP(name, resource, failure, parameters, arguments)                                       \
	void *__real_##name parameters;                                                            \
	void *__wrap_##name parameters;                                                            \
	void *__wrap_##name parameters                                                             \
	{                                                                                          \
		return refuses(resource) ? (failure) : __real_##name arguments;                    \
	}

WRAP(calloc, RESOURCE_HEAP, NULL, (size_t count, size_t size), (count, size))
WRAP(heap_take, RESOURCE_HEAP, NULL, (size_t size), (size))
WRAP(mmap64, RESOURCE_PAGES, MAP_FAILED,
     (void *at, size_t size, int access, int flags, int fd, off_t offset),
     (at, size, access, flags, fd, offset))
WRAP(ibv_create_comp_channel, RESOURCE_CHANNEL, NULL, (void *context), (context))
WRAP(ibv_create_cq, RESOURCE_COMPLETION_QUEUE, NULL,
     (void *context, int entries, void *owner, void *channel, int vector),
     (context, entries, owner, channel, vector))
WRAP(ibv_alloc_pd, RESOURCE_DOMAIN, NULL, (void *context), (context))
WRAP(ibv_create_qp, RESOURCE_QUEUE_PAIR, NULL, (void *domain, void *attributes),
     (domain, attributes))
WRAP(ibv_reg_mr, RESOURCE_REGISTRATION, NULL, (void *domain, void *at, size_t size, int access),
     (domain, at, size, access))
WRAP(ibv_reg_mr_iova2, RESOURCE_REGISTRATION, NULL,
     (void *domain, void *at, size_t size, uint64_t iova, unsigned access),
     (domain, at, size, iova, access))
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses,cert-dcl*) */
