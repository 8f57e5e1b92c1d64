#include "calls/lookup.h"

#include "base/fork.h"

/* The child runs on its parent's thread, whose next call finds this set and clears it. */
static _Thread_local bool borrowed __attribute__((tls_model("initial-exec")));

bool table_is_borrowed(void)
{
	return borrowed = fork_memory_is_borrowed();
}

bool table_was_borrowed(void)
{
	return unlikely(borrowed) && table_is_borrowed();
}

struct endpoint *lookup_begin(int fd)
{
	if (likely(!descriptor_peek(fd)))
		return NULL;
	guard_enter();
	struct endpoint *endpoint = descriptor_get(fd);
	if (!endpoint)
		guard_leave();
	return endpoint;
}

void lookup_end(struct endpoint *endpoint)
{
	int saved_errno = errno;

	endpoint_put(endpoint);
	guard_leave();
	errno = saved_errno;
}

void pin_descriptor(int fd, enum reason reason)
{
	int saved_errno = errno;
	struct endpoint *endpoint = lookup_begin(fd);

	if (!endpoint)
		return;
	if (stream_of(endpoint))
		stream_pin(stream_of(endpoint), reason);
	lookup_end(endpoint);
	errno = saved_errno;
}
