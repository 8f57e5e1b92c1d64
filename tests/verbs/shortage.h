/* Makes one call for a resource fail on the service thread. The linker's --wrap sends them here. */
#pragma once

#include <stdbool.h>

enum resource {
	RESOURCE_HEAP,
	RESOURCE_PAGES,
	RESOURCE_CHANNEL,
	RESOURCE_COMPLETION_QUEUE,
	RESOURCE_DOMAIN,
	RESOURCE_QUEUE_PAIR,
	RESOURCE_REGISTRATION,
};

/* After `granted` more calls for the resource, all are refused. */
void shortage_begin(enum resource resource, int granted);
bool shortage_has_refused(void);
void shortage_end(void);
