#include "command/capture_pcap.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>

#define MAGIC_FOR_NANOSECONDS 0xa1b23c4d
#define LINK_TYPE_RAW_IP 101

/* A connection as one of its ends has seen it. The arrays are by direction. */
struct flow {
	struct address local, peer;
	uint64_t id;
	uint64_t next[2];  /* the offset that follows the last packet */
	uint32_t start[2]; /* the sequence number of offset 0 */
	int32_t last_pid[2];
	bool has_ended[2];
	/* Where both ends are captured, the one that is seen second repeats the first. */
	bool is_repeat, has_repeat;
};

static int compare_flows(const void *first, const void *second)
{
	const struct flow *a = first, *b = second;

	return compare_addresses(&a->local, &b->local) ?: compare_addresses(&a->peer, &b->peer);
}

struct pcap pcap;
static struct index flows = {compare_flows, sizeof(struct flow), NULL};

static struct flow *find_flow(struct address local, struct address peer)
{
	return index_find(&flows, &(struct flow){.local = local, .peer = peer});
}

/* The Internet checksum's sum. Only the last part may have an odd size. */
static uint32_t add_words(uint32_t sum, const void *start, size_t size)
{
	const uint8_t *bytes = start;

	for (size_t i = 0; i + 1 < size; i += 2)
		sum += (uint32_t)bytes[i] << 8 | bytes[i + 1];
	return size % 2 ? sum + ((uint32_t)bytes[size - 1] << 8) : sum;
}

static uint16_t checksum(uint32_t sum)
{
	while (sum > UINT16_MAX)
		sum = (sum & UINT16_MAX) + (sum >> 16);
	return htons((uint16_t)~sum);
}

struct packet {
	uint64_t time;
	unsigned direction;
	uint64_t offset;
	uint8_t flags;
	const char *bytes;
	uint16_t size;
};

static void write_packet(const struct flow *flow, struct packet packet)
{
	unsigned back = !packet.direction;
	const struct address *from = packet.direction == CAPTURE_SENT ? &flow->local : &flow->peer;
	const struct address *to = packet.direction == CAPTURE_SENT ? &flow->peer : &flow->local;
	uint32_t ack = flow->start[back] + (uint32_t)flow->next[back] + flow->has_ended[back];
	uint16_t length = sizeof(struct tcphdr) + packet.size;
	struct tcphdr tcp = {.th_sport = htons(from->port),
			     .th_dport = htons(to->port),
			     .th_seq =
				     htonl(flow->start[packet.direction] + (uint32_t)packet.offset),
			     .th_ack = packet.flags & TH_ACK ? htonl(ack) : 0,
			     .th_off = sizeof(tcp) / sizeof(uint32_t),
			     .th_flags = packet.flags,
			     .th_win = UINT16_MAX};
	struct iphdr v4 = {.version = IPVERSION,
			   .ihl = sizeof(v4) / sizeof(uint32_t),
			   .tot_len = htons(sizeof(v4) + length),
			   .frag_off = htons(IP_DF),
			   .ttl = IPDEFTTL,
			   .protocol = IPPROTO_TCP,
			   .saddr = from->host.s6_addr32[3],
			   .daddr = to->host.s6_addr32[3]};
	struct ip6_hdr v6 = {.ip6_flow = htonl(6U << 28),
			     .ip6_plen = htons(length),
			     .ip6_nxt = IPPROTO_TCP,
			     .ip6_hlim = IPDEFTTL,
			     .ip6_src = from->host,
			     .ip6_dst = to->host};
	bool is_v4 = address_is_v4(from);
	uint32_t ip_size = is_v4 ? sizeof(v4) : sizeof(v6);
	const uint32_t head[] = {(uint32_t)(packet.time / SECOND), packet.time % SECOND,
				 ip_size + length, ip_size + length};
	/* The prefix of a mapped IPv4 address adds nothing to such a sum. */
	uint32_t sum = add_words(IPPROTO_TCP + length, &from->host, sizeof(from->host));

	sum = add_words(add_words(sum, &to->host, sizeof(to->host)), &tcp, sizeof(tcp));
	tcp.th_sum = checksum(add_words(sum, packet.bytes, packet.size));
	v4.check = checksum(add_words(0, &v4, sizeof(v4)));
	fwrite(head, sizeof(head), 1, pcap.file);
	fwrite(is_v4 ? (void *)&v4 : &v6, ip_size, 1, pcap.file);
	fwrite(&tcp, sizeof(tcp), 1, pcap.file);
	if (packet.size)
		fwrite(packet.bytes, packet.size, 1, pcap.file);
	pcap.packets++;
	pcap.bytes += packet.size;
}

/* A connection takes the place of an earlier one with the same addresses. */
static struct flow *begin_flow(const struct capture_label *label, bool has_earlier)
{
	struct flow *other_end = find_flow(label->peer, label->local);
	unsigned client = label->connected_here ? CAPTURE_SENT : CAPTURE_RECEIVED;
	uint64_t time = label->time;
	bool is_repeat = other_end && !other_end->is_repeat && !other_end->has_repeat;
	const struct flow fresh = {label->local, label->peer, label->id,
				   .start = {(uint32_t)time, (uint32_t)time},
				   .is_repeat = is_repeat};
	struct flow *flow = index_add(&flows, &fresh);

	*flow = fresh;
	if (is_repeat) {
		other_end->has_repeat = true;
		return flow;
	}
	pcap.connections++;
	if (has_earlier || (!label->first[CAPTURE_SENT] && !label->first[CAPTURE_RECEIVED])) {
		write_packet(flow, (struct packet){time, client, UINT64_MAX, .flags = TH_SYN});
		write_packet(flow,
			     (struct packet){time, !client, UINT64_MAX, .flags = TH_SYN | TH_ACK});
		write_packet(flow, (struct packet){time, client, 0, .flags = TH_ACK});
		return flow;
	}
	memcpy(flow->next, label->first, sizeof(flow->next));
	/* A gap shows only after a packet. */
	for (unsigned way = 0; way < ARRAY_SIZE(flow->next); way++)
		write_packet(flow, (struct packet){time, way, flow->next[way], .flags = TH_ACK});
	return flow;
}

static void advance(struct flow *flow, struct packet packet)
{
	uint64_t *next = &flow->next[packet.direction];
	bool *has_ended = &flow->has_ended[packet.direction];
	bool ends = packet.flags & TH_FIN && packet.offset >= *next;

	if (flow->is_repeat || (!packet.size && (*has_ended || (packet.offset <= *next && !ends))))
		return;
	pcap.gaps += packet.offset > *next;
	write_packet(flow, packet);
	*has_ended |= ends;
	if (packet.offset >= *next)
		*next = packet.offset + packet.size;
}

void pcap_add(const struct capture_label *label, const char *bytes)
{
	unsigned direction = label->direction;

	if (direction > CAPTURE_RECEIVED || label->size > CAPTURE_PAYLOAD_BYTES)
		return;
	struct flow *flow = find_flow(label->local, label->peer);
	uint64_t offset = label->offsets[direction];

	if (!flow || flow->id != label->id)
		flow = begin_flow(label, flow);
	if (label->size) {
		/* Each holder of a socket counts only its own bytes since the fork. */
		if (offset < flow->next[direction] && flow->last_pid[direction] &&
		    flow->last_pid[direction] != label->pid) {
			flow->start[direction] += (uint32_t)(flow->next[direction] - offset);
			flow->next[direction] = offset;
		}
		flow->last_pid[direction] = label->pid;
	}
	uint8_t flags = TH_ACK | (label->size ? TH_PUSH : label->ends ? TH_FIN : 0);
	advance(flow, (struct packet){label->time, direction, offset, flags, bytes, label->size});
}

void pcap_catch_up(const struct table_slot *slot)
{
	struct flow *flow = find_flow(slot->local, slot->peer);
	const struct record *counts = &slot->record;
	const uint64_t offsets[] = {counts->tcp_sent + counts->lane_sent,
				    counts->tcp_received + counts->lane_received};

	for (unsigned direction = 0; flow && direction < ARRAY_SIZE(offsets); direction++)
		advance(flow, (struct packet){clock_of_day(), direction, offsets[direction],
					      .flags = TH_ACK});
}

void pcap_begin(FILE *file)
{
	const struct {
		uint32_t magic;
		uint16_t version[2];
		uint32_t unused[2], longest_packet, link_type;
	} head = {MAGIC_FOR_NANOSECONDS, {2, 4}, {0}, UINT16_MAX, LINK_TYPE_RAW_IP};

	pcap.file = file;
	fwrite(&head, sizeof(head), 1, file);
}
