#include "core/process.h"

#include <stdlib.h>
#include <string.h>

#include "base/sys.h"
#include "core/rules/reader.h"
#include "core/sandbox/sandbox.h"
#include "core/status/annex.h"

/* Connections point into the rules that they met, so each version is kept, but only once. */
struct version {
	struct rules *rules;
	struct bundle shown; /* without the keys */
	struct version *older;
};

static struct version *newest; /* our thread's alone, after start-up */

/* Its store and load also carry what it points to. The two flags carry nothing. */
static const struct version *_Atomic in_force;
static _Atomic bool released, is_off;

const struct rules *process_rules_in_force(void)
{
	const struct version *version = in_force;

	return version ? version->rules : NULL;
}

bool process_may_follow(void)
{
	if (released || !sandbox_examine())
		return false;
	if (unlikely(!sandbox_allows(NEED_BASICS)))
		released = true;
	return !released;
}

const struct rules *process_rules(void)
{
	return in_force && process_may_follow() ? in_force->rules : NULL;
}

bool process_routes_datagrams(int domain, int protocol)
{
	return rules_want_datagram(process_rules_in_force(), domain, protocol) && process_rules() &&
	       process_allows_direct();
}

bool process_allows_direct(void)
{
	/* rsockets choose their transport themselves. */
	return !is_off && sandbox_allows(NEED_SHM | NEED_VERBS);
}

bool process_is_off(void)
{
	return is_off;
}

bool process_set_off(bool off)
{
	return atomic_exchange(&is_off, off) != off;
}

void process_mark_released(void)
{
	released = true;
}

bool process_is_released(void)
{
	return released;
}

/* NULL without memory. Either way it takes over `rules`. */
static const struct version *keep(struct rules *rules)
{
	struct version *version = newest;

	while (version && !bundle_equals(&version->rules->bundle, &rules->bundle))
		version = version->older;
	if (version || !(version = malloc(sizeof(*version) + rules->bundle.size))) {
		rules_free(rules);
		return version;
	}
	*version = (struct version){rules, {(char *)(version + 1), rules->bundle.size}, newest};
	memcpy(version->shown.bytes, rules->bundle.bytes, rules->bundle.size);
	bundle_hide_secrets(&version->shown);
	return newest = version;
}

void process_replace_rules(struct rules *rules, uint32_t stamp)
{
	const struct version *version = rules ? keep(rules) : NULL;

	if (version)
		in_force = version;
	if (in_force)
		ledger_show_rules(&(struct annex_copy){in_force->shown, stamp});
}

void process_load_rules(void)
{
	process_replace_rules(rules_load_for_process(), 0);
	if (!in_force)
		released = true;
}
