#include "peer/peer.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <string.h>

#include "base/clock.h"
#include "base/private_table.h"
#include "rsocket/common/name.h"

#define PEER_COUNT 64
#define MEMORY (30 * SECOND)
/* One silence may be a lost packet. */
#define TELLING_SILENCES 2

struct peer {
	struct address address; /* its port is 0 for clients */
	uint64_t asked_at;
	struct {
		uint64_t proved_at, silent_at;
		unsigned silences; /* in a row */
	} ways[WAY_COUNT];
	bool has_other_version;
	bool has_user;
	uid_t user;
	bool link_is_known;
	enum peer_link link;
};

static struct peer peers[PEER_COUNT];

static bool is_recent(uint64_t time, uint64_t duration)
{
	return time && clock_until(clock_add(time, duration));
}

struct peer *peer_at(const struct address *address, bool is_server)
{
	struct address key = *address;
	struct peer *found = NULL, *oldest = peers;

	if (!is_server)
		key.port = 0;
	for (struct peer *peer = peers; !found && peer < peers + PEER_COUNT; peer++) {
		if (peer->address.port == key.port && address_same_host(&peer->address, &key))
			found = peer;
		if (peer->asked_at < oldest->asked_at)
			oldest = peer;
	}
	if (!found || !is_recent(found->asked_at, MEMORY)) {
		found = found ? found : oldest;
		*found = (struct peer){.address = key};
	}
	found->asked_at = clock_now();
	return found;
}

void peer_learn(struct peer *peer, enum peer_way way, enum reason outcome)
{
	if (outcome == REASON_PEER_SILENT) {
		if (!is_recent(peer->ways[way].silent_at, MEMORY))
			peer->ways[way].silences = 0;
		peer->ways[way].silences++;
		peer->ways[way].silent_at = clock_now();
	} else if (outcome == REASON_NONE || outcome == REASON_PEER_VERSION) {
		peer->ways[way].silences = 0;
		peer->ways[way].proved_at = outcome == REASON_NONE ? clock_now() : 0;
		peer->has_other_version = outcome == REASON_PEER_VERSION;
	}
}

bool peer_has_paired(const struct peer *peer, enum peer_way way, uint64_t duration)
{
	return is_recent(peer->ways[way].proved_at, duration) && !peer_is_silent(peer, way);
}

bool peer_is_silent(const struct peer *peer, enum peer_way way)
{
	return peer->ways[way].silences >= TELLING_SILENCES &&
	       is_recent(peer->ways[way].silent_at, MEMORY);
}

void peer_learn_user(struct peer *peer, uid_t user)
{
	peer->has_user = true;
	peer->user = user;
}

bool peer_had_user(const struct peer *peer, uid_t user)
{
	return peer->has_user && peer->user == user;
}

bool peer_has_other_version(const struct peer *peer)
{
	return peer->has_other_version;
}

static int find_link(void *index)
{
	static const char *const drivers[] = {"veth",	"bridge",  "netkit",
					      "ipvlan", "macvlan", "openvswitch"};
	struct ethtool_drvinfo answer = {.cmd = ETHTOOL_GDRVINFO};
	struct ifreq request = {.ifr_ifindex = *(int *)index};
	int fd = sys_socket(AF_UNIX, SOCK_DGRAM, 0);

	if (fd < 0)
		return LINK_UNKNOWN;
	sys_call(SYS_ioctl, fd, SIOCGIFNAME, &request);
	request.ifr_data = (void *)&answer;
	sys_call(SYS_ioctl, fd, SIOCETHTOOL, &request);
	sys_close(fd);
	for (size_t i = 0; i < ARRAY_SIZE(drivers); i++)
		if (strcmp(answer.driver, drivers[i]) == 0)
			return LINK_VIRTUAL;
	return answer.driver[0] ? LINK_TO_OTHER_HOSTS : LINK_UNKNOWN;
}

enum peer_link peer_link(struct peer *peer, struct address destination)
{
	struct address anywhere = {.host.s6_addr32[2] =
					   address_is_v4(&destination) ? htonl(0xffff) : 0};

	if (peer->link_is_known)
		return peer->link;
	int index = (int)address_interface(&anywhere, &destination);
	peer->link = in_private_table(find_link, &index);
	peer->link_is_known = true;
	return peer->link;
}
