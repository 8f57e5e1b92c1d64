/* The preload's state in this process. */
#pragma once

#include "core/rules/rules.h"

/* Call it once, before there are threads. */
void process_load_rules(void);

/* NULL while no new socket is to be followed: before start-up, after an error, or once released. */
const struct rules *process_rules(void);

/* After this, nothing new is followed. */
void process_mark_released(void);
bool process_is_released(void);
