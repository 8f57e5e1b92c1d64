/* The parts of `rspreload doctor`. */
#pragma once

#include <stdbool.h>

#include "command/process_tree.h"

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

bool any_file_matches(const char *pattern);

void examine_socket_lookup(void);

/* These two look through the eyes of a process, which may be this one. */
void examine_directory(pid_t pid);
void examine_way_to_device(pid_t pid, enum verdict lack);

void examine_tree(const struct process_tree *tree, bool has_devices);
