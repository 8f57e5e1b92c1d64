/*
 * Pairing between hosts. The offer listens on the RDMA port that has its TCP port's number, and the
 * claim connects to it, so workers that share a TCP listener need nothing in common.
 */
#include "peer/verbs.h"

#include <ifaddrs.h>

#include "base/clock.h"
#include "base/own_fd.h"

#define DESCRIPTORS_TO_FIND_A_DEVICE 8

static bool same_under_mask(const struct address *a, const struct address *b,
			    const struct address *mask)
{
	for (size_t i = 0; i < sizeof(mask->host.s6_addr); i++)
		if ((a->host.s6_addr[i] ^ b->host.s6_addr[i]) & mask->host.s6_addr[i])
			return false;
	return true;
}

static bool read_interface_address(struct address *address, const struct sockaddr *from)
{
	return from && address_from_socket(address, from, sizeof(union socket_address));
}

static enum reason check_subnet(const struct pairing *pairing)
{
	enum reason reason = REASON_OFF_SUBNET;
	struct address address, mask;
	struct ifaddrs *all;

	if (pairing->route->names_peers || address_same_host(&pairing->local, &pairing->peer))
		return REASON_NONE;
	if (getifaddrs(&all))
		return pairing_reason_for(verbs_last_error());
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (read_interface_address(&address, entry->ifa_addr) &&
		    read_interface_address(&mask, entry->ifa_netmask) &&
		    address_same_host(&address, &pairing->local) &&
		    same_under_mask(&address, &pairing->peer, &mask))
			reason = REASON_NONE;
	freeifaddrs(all);
	return reason;
}

static enum reason bind_to_device(const struct pairing *pairing, struct rdma_cm_id *cm,
				  uint16_t port)
{
	struct address address = pairing->local;
	union socket_address name;

	address.port = port;
	address_to_socket(&address, &name);
	if (rdma_bind_addr(cm, &name.any))
		return verbs_pairing_reason(verbs_last_error(), VERBS_SHORT_OF_NOTHING);
	/* iWARP's ports are TCP's own, and the connection has this one. */
	if (!cm->verbs || cm->verbs->device->transport_type != IBV_TRANSPORT_IB)
		return REASON_NO_DEVICE;
	return check_subnet(pairing);
}

/*
 * Short of descriptors, libibverbs finds no device. If that happens as it first loads its
 * providers, it complains on standard error and never tries again.
 */
static bool descriptors_are_scarce(void)
{
	int fds[DESCRIPTORS_TO_FIND_A_DEVICE];
	bool scarce = false;

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		fds[i] = own_fd(sys_open("/", O_PATH, 0));
		scarce |= fds[i] == -EMFILE || fds[i] == -ENFILE;
	}
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		own_fd_close(fds[i]);
	return scarce;
}

enum reason verbs_pairing_bind(struct pairing *pairing, struct verbs_id *id, uint16_t port,
			       verbs_event_fn *handle)
{
	static bool providers_are_loaded;
	uint64_t start = clock_now();

	if (!providers_are_loaded && descriptors_are_scarce())
		return REASON_NO_DESCRIPTORS;
	int error = verbs_id_open(id, RDMA_PS_TCP, handle);
	enum reason reason = error ? verbs_pairing_reason(error, VERBS_SHORT_OF_NOTHING)
				   : bind_to_device(pairing, id->cm, port);

	if (reason == REASON_NO_DEVICE && descriptors_are_scarce())
		reason = REASON_NO_DESCRIPTORS;
	if (reason) {
		verbs_id_close(id);
		return reason;
	}
	/* Loading them can take long, and that is not the peer's silence. */
	if (!providers_are_loaded)
		pairing->deadline = clock_add(pairing->deadline, clock_now() - start);
	providers_are_loaded = true;
	return REASON_NONE;
}

enum reason verbs_pairing_begin(const struct pairing *pairing, struct transcript *transcript)
{
	*transcript = (struct transcript){
		.key = pairing->route->key,
		.offer = pairing->offers ? pairing->local : pairing->peer,
		.claim = pairing->offers ? pairing->peer : pairing->local,
	};
	/* A request this small is never cut short. */
	long result = sys_call(SYS_getrandom,
			       pairing->offers ? transcript->offer_nonce : transcript->claim_nonce,
			       pairing->offers ? OFFER_NONCE_BYTES : CLAIM_NONCE_BYTES, 0);
	return result < 0 ? pairing_reason_for((int)result) : REASON_NONE;
}

struct verbs_setup verbs_pairing_setup(const struct pairing *pairing)
{
	uint64_t asked = pairing->route->buffer;
	uint32_t buffer = asked == RULE_UNSET ? 0 : (uint32_t)size_min(asked, UINT32_MAX);

	return (struct verbs_setup){
		.settings = {.send_buffer = buffer, .recv_buffer = buffer, .recoverable = true},
		.timeout = FOREVER,
	};
}

enum reason verbs_pairing_reason(int error, enum verbs_shortage shortage)
{
	if (error == -ENODEV || error == -EADDRNOTAVAIL || error == -ENOENT)
		return REASON_NO_DEVICE;
	if (shortage == VERBS_SHORT_OF_LOCKED_MEMORY)
		return REASON_NO_LOCKED_MEMORY;
	switch (-error) {
	case EMFILE:
	case ENFILE:
	case EACCES:
	case EPERM:
		return pairing_reason_for(error);
	default:
		break;
	}
	if (shortage == VERBS_SHORT_OF_QUEUES)
		return REASON_NO_QUEUE_PAIR;
	switch (-error) {
	case EADDRINUSE:
		return REASON_PORT_TAKEN;
	case EPROTO:
	case ENOTSUP:
		return REASON_PEER_VERSION;
	case ECONNABORTED:
	case ECONNREFUSED:
	case ECONNRESET:
	case EHOSTUNREACH:
	case ENETUNREACH:
	case ETIMEDOUT:
		return REASON_PEER_SILENT;
	default:
		return pairing_reason_for(error);
	}
}

static const struct pairing_method *end_of(const struct pairing *pairing)
{
	return pairing->offers ? &verbs_offer : &verbs_claim;
}

static void step(struct pairing *pairing)
{
	end_of(pairing)->step(pairing);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	if (pairing->state)
		end_of(pairing)->release(pairing, outcome);
	pairing->state = NULL;
}

const struct pairing_method verbs_pairing = {step, release};
