/*
 * Keeps a worker's counts after it has ended. A process that forks shares one struct table_totals
 * with its children, in a memfd of its own: they may lose its rights, and must not reach its status
 * table. Only status/table.c calls these, with its lock.
 */
#pragma once

#include "core/status/format.h"

/* Before fork(), in a process whose status table is published. */
void workers_expect(void);
void workers_start_in_child(void);

/* If `fd` is the memfd's descriptor, frees that number. */
void workers_vacate(int fd, bool may_move);

/* Gives the parent the bytes of the closed connections. No system call. */
void workers_report_closed(struct table_header *header);

/* The same for `own` and all that our workers gave us. Connections are counted only `at_exit`. */
void workers_report(struct table_header *header, struct table_totals *own, bool at_exit);
