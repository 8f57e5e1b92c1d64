/* The messages of ibacm. Nothing here does I/O. */
#include <infiniband/ib.h>
#include <string.h>

#include "base/address.h"
#include "cm/acm.h"
#include "cm/internal.h"

static struct acm_ep_addr_data *add_record(struct acm_msg *request, uint16_t type, uint32_t flags)
{
	struct acm_ep_addr_data *record =
		(struct acm_ep_addr_data *)((char *)request + request->hdr.length);

	request->hdr.length += ACM_MSG_EP_LENGTH;
	record->type = type;
	record->flags = flags;
	return record;
}

static int family_of(const struct sockaddr *address)
{
	return address ? address->sa_family : AF_UNSPEC;
}

/* False for another family, or the wildcard. */
static bool add_ip(struct acm_msg *request, const struct sockaddr *given, uint32_t flags)
{
	struct address address;

	if (!address_from_socket(&address, given, cm_address_size(given)) ||
	    address_is_wildcard(&address))
		return false;
	uint16_t type = address_is_v4(&address) ? ACM_EP_INFO_ADDRESS_IP : ACM_EP_INFO_ADDRESS_IP6;
	return address_to_host(&address, add_record(request, type, flags)->info.addr);
}

/* Native addresses travel as the ends of a path to complete. */
static bool add_path(struct acm_msg *request, const struct acm_question *question, uint32_t flags)
{
	const struct sockaddr_ib *source = (const struct sockaddr_ib *)question->source;
	const struct sockaddr_ib *destination = (const struct sockaddr_ib *)question->destination;
	bool native = family_of(question->destination) == AF_IB;

	if (!native && !question->path)
		return false;
	struct ibv_path_record *path = &add_record(request, ACM_EP_INFO_PATH, flags)->info.path;
	if (question->path)
		*path = *question->path;
	if (family_of(question->source) == AF_IB)
		memcpy(&path->sgid, &source->sib_addr, sizeof(path->sgid));
	if (native) {
		memcpy(&path->dgid, &destination->sib_addr, sizeof(path->dgid));
		path->pkey = destination->sib_pkey;
	}
	return true;
}

size_t acm_encode(const struct acm_question *question, struct acm_msg *request)
{
	uint32_t haste = question->from_cache_only ? ACM_FLAGS_NODELAY : 0;

	memset(request, 0, sizeof(*request));
	request->hdr.version = ACM_VERSION;
	request->hdr.opcode = ACM_OP_RESOLVE;
	request->hdr.length = ACM_MSG_HDR_LENGTH;
	if (add_path(request, question, haste))
		return request->hdr.length;
	add_ip(request, question->source, ACM_EP_FLAG_SOURCE);
	return add_ip(request, question->destination, ACM_EP_FLAG_DEST | haste)
		       ? request->hdr.length
		       : 0;
}

bool acm_decode(const void *reply, size_t size, struct acm_answer *answer)
{
	struct acm_hdr header;

	memset(answer, 0, sizeof(*answer));
	if (size < sizeof(header) || size > sizeof(struct acm_msg) ||
	    (size - sizeof(header)) % ACM_MSG_EP_LENGTH)
		return false;
	memcpy(&header, reply, sizeof(header));
	if (header.version != ACM_VERSION || header.opcode != (ACM_OP_RESOLVE | ACM_OP_ACK) ||
	    header.status != ACM_STATUS_SUCCESS || header.length != size)
		return false;
	for (size_t at = sizeof(header); at < size; at += ACM_MSG_EP_LENGTH) {
		struct acm_ep_addr_data record;

		memcpy(&record, (const char *)reply + at, sizeof(record));
		bool v4 = record.type == ACM_EP_INFO_ADDRESS_IP;
		struct address host = address_from_host(record.info.addr, v4);
		if (record.type == ACM_EP_INFO_PATH)
			answer->paths[answer->path_count++] = (struct ibv_path_data){
				.flags = record.flags,
				.path = record.info.path,
			};
		else if (record.flags & ACM_EP_FLAG_SOURCE &&
			 (v4 || record.type == ACM_EP_INFO_ADDRESS_IP6))
			address_to_socket(&host, (union socket_address *)&answer->source);
	}
	return answer->path_count > 0;
}
