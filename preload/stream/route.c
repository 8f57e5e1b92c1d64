/*
 * Fitting a stream to its rule and to `rspreload off`. Either can change while it is open, so what
 * they forbid is a suspension.
 */
#include <string.h>

#include "cm/internal.h"
#include "core/process.h"
#include "stream/internal.h"

#define BIT(reason) (UINT64_C(1) << (reason))
#define AGAINST_ANY_LANE (BIT(REASON_NO_RULE) | BIT(REASON_TCP_RULE) | BIT(REASON_RELOADED))
#define FOUND_BY_PAIRING (BIT(REASON_NO_KEY) | BIT(REASON_OFF_SUBNET) | BIT(REASON_NOT_LOCAL))

bool route_is_to_blame(enum reason reason)
{
	return BIT(reason) & FOUND_BY_PAIRING;
}

enum reason route_reason_to_show(const struct stream *stream, enum reason otherwise)
{
	uint64_t standing = stream->fallback.suspensions & AGAINST_ANY_LANE;

	if (standing)
		return (enum reason)__builtin_ctzll(standing);
	/* It ended the last lease, and has been lifted. */
	if (BIT(otherwise) & (AGAINST_ANY_LANE | FOUND_BY_PAIRING | BIT(REASON_OFF)) &&
	    !fallback_reason(stream))
		return REASON_NOT_BUSY;
	return otherwise;
}

/* On iWARP a direct connection begins on TCP, since its peer's port may be a TCP program's. */
static bool pairs(const struct route *route)
{
	return route->action == RULE_AUTO ||
	       (route->action == RULE_DIRECT && !route->handshake && cm_saw_iwarp());
}

/* An open connection cannot become an rsocket. */
static uint64_t suspension_for(const struct route *route)
{
	if (!route)
		return BIT(REASON_NO_RULE);
	if (pairs(route))
		return 0;
	return route->action == RULE_TCP ? BIT(REASON_TCP_RULE) : BIT(REASON_RELOADED);
}

/* Among the reasons in `all`, exactly those in `wanted` are to hold. New ones come first. */
static void set_suspensions(struct stream *stream, uint64_t all, uint64_t wanted)
{
	if (likely((stream->fallback.suspensions & all) == wanted))
		return;
	for (uint64_t bits = wanted & ~stream->fallback.suspensions; bits; bits &= bits - 1)
		fallback_suspend(stream, (enum reason)__builtin_ctzll(bits));
	for (uint64_t bits = all & ~wanted & stream->fallback.suspensions; bits; bits &= bits - 1)
		fallback_resume(stream, (enum reason)__builtin_ctzll(bits));
}

static void heed_switch(struct stream *stream)
{
	set_suspensions(stream, BIT(REASON_OFF), process_is_off() ? BIT(REASON_OFF) : 0);
	/* A process that is off keeps nothing of another's or of a device's, so CRIU can dump it.
	 */
	if (process_is_off() && stream->lane_job)
		fallback_drop_lane(stream, REASON_OFF);
}

void route_take_first(struct stream *stream, const struct route *route)
{
	stream->route = route;
	if (route && route->action == RULE_DIRECT && !pairs(route)) {
		fallback_for_good(stream, process_is_off() ? REASON_OFF : REASON_DIRECT_REFUSED);
		return;
	}
	set_suspensions(stream, AGAINST_ANY_LANE | FOUND_BY_PAIRING, suspension_for(route));
	heed_switch(stream);
	if (!suspension_for(route))
		schedule_first_attempt(stream);
}

static bool agree_on_verbs(const struct route *old, const struct route *next)
{
	return next->names_class == old->names_class && next->traffic_class == old->traffic_class &&
	       next->names_peers >= old->names_peers && next->cleartext >= old->cleartext &&
	       next->key_kind == old->key_kind && memcmp(next->key, old->key, KEY_BYTES) == 0;
}

/* Whether a lane that was made under `old`, or with NULL is being made, may serve under `next`. */
static bool still_fits(const struct lane *lane, const struct route *old, const struct route *next)
{
	if (old->buffer != next->buffer)
		return false;
	if (lane && lane->ops->transport == LANE_SHM)
		return next->via != VIA_VERBS;
	return (lane ? next->via != VIA_SHM : next->via == old->via) && agree_on_verbs(old, next);
}

static void take_another(struct stream *stream, const struct route *route)
{
	const struct route *old = stream->route;

	if (route == old)
		return;
	/* A lane job goes on reading the route, so one that forbids lanes does not replace it. */
	if (!suspension_for(route)) {
		stream->route = route;
		if (stream->lane_job && !still_fits(lane_job_lane(stream), old, route))
			fallback_drop_lane(stream, REASON_RELOADED);
		else if (!stream->lane_job)
			schedule_first_attempt(stream);
		if (stream->lease)
			stream->endpoint.spin =
				route->spin == RULE_UNSET ? DEFAULT_SPIN : route->spin;
	}
	set_suspensions(stream, FOUND_BY_PAIRING, 0);
}

void stream_heed_orders(struct stream *stream)
{
	struct address local, peer;

	stream_lock(stream);
	if (stream->stage == STAGE_NEW || stream->stage == STAGE_PINNED ||
	    stream->requests.closed) {
		stream_unlock(stream);
		return;
	}
	heed_switch(stream);
	if (address_of_peer(&peer, stream->leg.fd) &&
	    address_of_local_end(&local, stream->leg.fd)) {
		const struct rules *rules = process_rules_in_force();
		const struct route *route =
			stream->leg.connected_here ? rules_match(rules, ROLE_CONNECT, &peer, &peer)
						   : rules_match(rules, ROLE_LISTEN, &local, &peer);

		take_another(stream, route);
		set_suspensions(stream, AGAINST_ANY_LANE, suspension_for(route));
	}
	/* The order may have been to its peer, which is about to try too. */
	if (stream->stage == STAGE_TCP && stream->schedule.failing_since)
		schedule_at_next_call(stream);
	stream_unlock(stream);
}
