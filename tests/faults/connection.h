/*
 * One connection of the workload, with a pattern each way. An end finishes its pattern when it has
 * sent its quota or has seen the other's end. The server then closes; the client reads to the end
 * of file. One thread may send while another receives.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "faults/pattern.h"

enum outcome {
	OUTCOME_OPEN,
	OUTCOME_WHOLE,
	OUTCOME_CUT,   /* end of file came early */
	OUTCOME_RESET, /* a call failed */
	OUTCOME_CORRUPT,
	OUTCOME_COUNT,
};

struct connection {
	int fd;
	bool is_client;
	uint16_t client_port; /* seeds both patterns */
	_Atomic uint64_t quota;
	_Atomic int64_t allowance; /* bytes that it may send for now */
	_Atomic bool is_deaf;
	_Atomic uint64_t received;
	_Atomic bool has_sent_all, has_received_all, saw_mark;
	_Atomic enum outcome failure;

	struct pattern out, in;
	bool has_threads;
	pthread_t sender, receiver;
};

void connection_start(struct connection *connection, int fd, bool is_client);

/* Each makes one call. False if there is nothing to do for now. */
bool connection_send(struct connection *connection);
bool connection_receive(struct connection *connection);

/* Serves it with blocking calls, on two threads. */
void connection_start_threads(struct connection *connection);

enum outcome connection_outcome(const struct connection *connection);
void connection_close(struct connection *connection);
