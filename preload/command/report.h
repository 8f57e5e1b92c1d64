/* The three forms of `status`. */
#pragma once

#include "command/process.h"

typedef void report_fn(const struct process *processes, size_t count);

report_fn report_table, report_json, report_prometheus;
