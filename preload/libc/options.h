#pragma once

#include "wait/endpoint.h"

/* The program has changed O_NONBLOCK or a timeout. Call it in a guard. */
void options_changed(struct endpoint *endpoint, int fd);
