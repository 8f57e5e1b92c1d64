#include "core/process.h"

static const struct rules *rules;
static _Atomic bool released;

const struct rules *process_rules(void)
{
	return released ? NULL : rules;
}

void process_mark_released(void)
{
	released = true;
}

bool process_is_released(void)
{
	return released;
}

void process_load_rules(void)
{
	rules = rules_load_for_process();
	if (!rules)
		process_mark_released();
}
