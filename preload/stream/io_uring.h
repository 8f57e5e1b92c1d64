/* Requests on an io_uring reach a socket without any call that we see. */
#pragma once

#include <stdbool.h>

struct stream;

/* False if the operator has said that the program's rings touch no socket. */
bool io_uring_matters(void);

/* The address of io_uring_queue_exit() if the program was linked with liburing, or NULL. */
const void *io_uring_linked_function(void);

/* For a constructor: from now on, requests that pass the linked liburing are read first. */
void io_uring_note_watched(void);

/* Before that library maps a ring; and after it has unmapped one, or failed to map it. */
void io_uring_count_made(void);
void io_uring_count_gone(void);

/* Whether io_uring_avoid() has seen a sign of it. Safe from any thread. */
bool io_uring_was_found(void);

/*
 * For the service thread, before it pairs `stream`. If the process shows a sign of unwatched rings,
 * that stream stays on TCP, and those with lanes go back.
 */
void io_uring_avoid(struct stream *stream);
