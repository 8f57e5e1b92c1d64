/* Four actors: both ends of a connection on the kernel's TCP, and both of one under the preload. */
#pragma once

#include "actor.h"

enum world {
	KERNEL,
	LANES,
};

enum {
	CLIENT,
	SERVER
};

/* The listeners under the preload differ in their rules' after= and buffer=. */
#define ROUTE_COUNT 6
#define DEFAULT_ROUTE (ROUTE_COUNT - 1)
#define KERNEL_LISTENER ROUTE_COUNT
/* So that in the kernel's world no byte waits at the sender. */
#define KERNEL_BUFFER (4 * 1024 * 1024)
/* Milliseconds after which something that must happen is taken not to. */
#define PATIENCE (stage.patience)

struct stage_settings {
	char *program;
	const char *preload;	   /* NULL to compare the kernel with itself */
	const char *verbs_address; /* NULL for shared memory */
	int patience;
	bool verbose;
	bool only_defaults;
};

extern struct stage_settings stage;

/* Returns how many unread bytes the reader in the kernel's world is sure to hold. */
int stage_open(void);
void stage_close(void);

/* Starts a new trace. */
void stage_begin_round(uint64_t seed);

void stage_start(enum world world, int end, struct request request);
bool stage_has_answered(enum world world, int end, int milliseconds);
struct reply stage_finish(enum world world, int end);
struct reply stage_ask(enum world world, int end, struct request request);
void stage_signal(enum world world, int end, int signal, int value);

/*
 * For an actor that has been killed or told to exit, in both worlds. Returns once it is gone, and
 * its parent or a new process has taken its place.
 */
void stage_replace(int end);

/* Loses all TCP packets of that listener's connections, until healed. False if it cannot here. */
bool stage_cut(int route);
void stage_heal(void);
bool stage_is_cut(void);

/* Stops that end in both worlds. Asking anything of it continues it too. */
void stage_stop(int end);
void stage_continue(int end);
bool stage_is_stopped(int end);

/* As of the last answer: what TCP has carried to that end of the connection under the preload. */
uint64_t stage_tcp_received(int end);
uint64_t stage_call_count(void);

__attribute__((format(printf, 1, 2))) void stage_note(const char *format, ...);

/* Prints the trace, the message and how to replay the round, and exits. */
__attribute__((format(printf, 1, 2), noreturn)) void stage_fail(const char *format, ...);
