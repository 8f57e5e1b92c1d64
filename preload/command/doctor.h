/* The parts of `rspreload doctor`. */
#pragma once

#include "command/devices.h"
#include "command/rules.h"

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,	 /* limits what is possible, and may be meant */
	VERDICT_PROBLEM, /* defeats the rules */
};

/* `remedy` may be NULL. */
void finding(enum verdict verdict, const char *remedy, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* `lack` is the verdict if verbs cannot work. */
void examine_devices(enum verdict lack);

void examine_socket_lookup(void);

/* These two look through the eyes of a process, which may be this one. */
void examine_directory(pid_t pid);
void examine_way_to_device(pid_t pid, enum verdict lack);

void examine_tree(struct process_tree *tree);
