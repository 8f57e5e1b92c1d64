/* The parts of `rspreload doctor`. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define DEVICE_DIR "/dev/infiniband"

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,	 /* limits what is possible, and may be meant */
	VERDICT_PROBLEM, /* defeats the rules */
};

/* `remedy` may be NULL. */
void finding(enum verdict verdict, const char *remedy, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* Returns whether the kernel has an RDMA device. `lack` is the verdict if verbs cannot work. */
bool examine_devices(enum verdict lack);

void examine_socket_lookup(void);

/* Takes on the process's RSPRELOAD_RULES and RSPRELOAD_CONFIG. Returns its name, from malloc(). */
char *adopt_settings(pid_t pid);

void examine_process(pid_t pid, bool has_devices);
