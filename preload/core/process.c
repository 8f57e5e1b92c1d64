#include "core/process.h"

#include "base/sys.h"
#include "core/sandbox/sandbox.h"

static const struct rules *rules;
static _Atomic bool released;

/* rsockets choose their transport themselves. */
static unsigned needs_of_rules(void)
{
	bool is_direct = rules_use(rules, RULE_DIRECT);

	return is_direct ? NEED_BASICS | NEED_SHM | NEED_VERBS : NEED_BASICS;
}

const struct rules *process_rules(void)
{
	if (released || !rules || !sandbox_examine())
		return NULL;
	if (unlikely(!sandbox_allows(needs_of_rules()))) {
		process_mark_released();
		return NULL;
	}
	return rules;
}

bool process_routes_datagrams(int domain, int protocol)
{
	return rules_want_datagram(rules, domain, protocol) && process_rules() &&
	       sandbox_allows(NEED_VERBS);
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
