#include "peer/verbs_hosts.h"

#include "base/clock.h"

#define HOST_COUNT 256
/* One silence may be a lost packet. */
#define SILENCES_TO_SHUN 2
#define SILENCE_MEMORY (30 * SECOND)
/*
 * A host may run some programs with rspreload and some without, so it is never given up for good.
 */
#define REJECTIONS_TO_DOUBT 2
#define REJECTIONS_TO_DOUBT_A_PEER 16
#define FIRST_PAUSE (250 * MILLISECOND)
#define PAUSE_DOUBLINGS 6
#define MTU_MEMORY (600 * SECOND)
/* What fits standard Ethernet. A path that drops even this is not worth a lane. */
#define SAFE_MTU IBV_MTU_1024

static struct verbs_host hosts[HOST_COUNT];

struct verbs_host *verbs_host(const struct address *address)
{
	struct verbs_host *host = hosts, *stalest = hosts;

	for (; host < hosts + HOST_COUNT && !address_same_host(&host->address, address); host++)
		if (host->last_use < stalest->last_use)
			stalest = host;
	if (host == hosts + HOST_COUNT) {
		host = stalest;
		*host = (struct verbs_host){.address = *address};
	}
	host->last_use = clock_now();
	return host;
}

enum reason verbs_host_refusal(const struct verbs_host *host)
{
	return clock_until(host->shunned_until) ? host->shunned_for : REASON_NONE;
}

static unsigned rejections_to_doubt(const struct verbs_host *host)
{
	return host->has_paired ? REJECTIONS_TO_DOUBT_A_PEER : REJECTIONS_TO_DOUBT;
}

bool verbs_host_seems_plain(const struct verbs_host *host)
{
	return host->rejections >= rejections_to_doubt(host);
}

enum ibv_mtu verbs_host_mtu(const struct verbs_host *host)
{
	return clock_until(host->mtu_until) ? host->mtu : 0;
}

static void shun(struct verbs_host *host, enum reason reason, uint64_t duration)
{
	host->shunned_for = reason;
	host->shunned_until = clock_after(duration);
}

void addresses_add(struct addresses *list, const struct in6_addr *host)
{
	size_t at = 0;

	if (IN6_IS_ADDR_UNSPECIFIED(host))
		return;
	while (at < ADDRESS_COUNT - 1 && !IN6_ARE_ADDR_EQUAL(&list->hosts[at], host))
		at++;
	memmove(list->hosts + 1, list->hosts, at * sizeof(*host));
	list->hosts[0] = *host;
}

/* An address that a reply leaves out is kept, since its device may be back when it is needed. */
void verbs_host_paired(struct verbs_host *host, const struct addresses *others)
{
	host->has_paired = true;
	host->silences = host->rejections = 0;
	host->shunned_until = 0;
	for (size_t i = ADDRESS_COUNT; others && i--;)
		addresses_add(&host->others, &others->hosts[i]);
}

/* One that has paired has a device, so its link may be back at any moment. */
void verbs_host_was_silent(struct verbs_host *host)
{
	if (++host->silences >= SILENCES_TO_SHUN && !host->has_paired)
		shun(host, REASON_PEER_SILENT, SILENCE_MEMORY);
}

void verbs_host_only_rejected(struct verbs_host *host)
{
	host->silences = 0;
	if (++host->rejections > rejections_to_doubt(host))
		shun(host, REASON_PEER_SILENT,
		     FIRST_PAUSE << size_min(host->rejections - rejections_to_doubt(host) - 1,
					     PAUSE_DOUBLINGS));
}

/* An adapter may resend later than a trial ends, so one failure may be a lost packet. */
void verbs_host_dropped(struct verbs_host *host, enum ibv_mtu mtu)
{
	bool is_repeated = host->dropped_mtu == mtu;

	host->dropped_mtu = mtu;
	host->mtu = SAFE_MTU;
	host->mtu_until = clock_after(is_repeated ? MTU_MEMORY : SILENCE_MEMORY);
	if (is_repeated && mtu <= SAFE_MTU)
		shun(host, REASON_LARGE_PACKETS, MTU_MEMORY);
}

void verbs_host_carried(struct verbs_host *host, enum ibv_mtu mtu)
{
	if (mtu >= host->dropped_mtu)
		host->dropped_mtu = 0;
}
