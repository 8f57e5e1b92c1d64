/* Requests on an io_uring reach a socket without any call that we see. */
#pragma once

#include <stdbool.h>

struct stream;

/* False if the operator has said that the program's rings touch no socket. */
bool io_uring_matters(void);

/*
 * For the service thread, before it pairs `stream`. If the process shows a sign of io_uring, that
 * stream stays on TCP, and those with lanes go back.
 */
void io_uring_avoid(struct stream *stream);
