#include "command/capture_pcap.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <search.h>
#include <string.h>

#include "command/command.h"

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

static int compare_addresses(const struct address *a, const struct address *b)
{
	return a->port != b->port ? a->port - b->port : memcmp(&a->host, &b->host, sizeof(a->host));
}

static int compare_flows(const void *first, const void *second)
{
	const struct flow *a = first, *b = second;
	int order = compare_addresses(&a->local, &b->local);

	return order ? order : compare_addresses(&a->peer, &b->peer);
}

static struct flow *find_flow(const struct pcap *pcap, struct address local, struct address peer)
{
	struct flow **found =
		tfind(&(struct flow){.local = local, .peer = peer}, &pcap->flows, compare_flows);

	return found ? *found : NULL;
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

static void write_packet(struct pcap *pcap, const struct flow *flow, struct packet packet)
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
	fwrite(head, sizeof(head), 1, pcap->file);
	fwrite(is_v4 ? (void *)&v4 : &v6, ip_size, 1, pcap->file);
	fwrite(&tcp, sizeof(tcp), 1, pcap->file);
	if (packet.size)
		fwrite(packet.bytes, packet.size, 1, pcap->file);
	pcap->packets++;
	pcap->bytes += packet.size;
}

static void write_handshake(struct pcap *pcap, const struct flow *flow,
			    const struct capture_label *label)
{
	unsigned client = label->connected_here ? CAPTURE_SENT : CAPTURE_RECEIVED;
	const struct packet steps[] = {{label->time, client, UINT64_MAX, .flags = TH_SYN},
				       {label->time, !client, UINT64_MAX, .flags = TH_SYN | TH_ACK},
				       {label->time, client, 0, .flags = TH_ACK}};

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		write_packet(pcap, flow, steps[i]);
}

/* Takes the place of `earlier`, if there is such a connection with the same addresses. */
static struct flow *begin_flow(struct pcap *pcap, const struct capture_label *label,
			       struct flow *earlier)
{
	struct flow *other_end = find_flow(pcap, label->peer, label->local);
	struct flow *flow = earlier ? earlier : allocated(malloc(sizeof(*flow)));
	bool is_repeat = other_end && !other_end->is_repeat && !other_end->has_repeat;
	uint32_t start = (uint32_t)label->time;

	*flow = (struct flow){label->local, label->peer, label->id, .start = {start, start},
			      .is_repeat = is_repeat};
	allocated(tsearch(flow, &pcap->flows, compare_flows));
	if (is_repeat) {
		other_end->has_repeat = true;
		return flow;
	}
	pcap->connections++;
	if (earlier || (!label->first[CAPTURE_SENT] && !label->first[CAPTURE_RECEIVED])) {
		write_handshake(pcap, flow, label);
		return flow;
	}
	memcpy(flow->next, label->first, sizeof(flow->next));
	/* A gap shows only after a packet. */
	for (unsigned direction = 0; direction < ARRAY_SIZE(flow->next); direction++)
		write_packet(pcap, flow,
			     (struct packet){label->time, direction, flow->next[direction],
					     .flags = TH_ACK});
	return flow;
}

static void advance(struct pcap *pcap, struct flow *flow, struct packet packet)
{
	uint64_t *next = &flow->next[packet.direction];
	bool *has_ended = &flow->has_ended[packet.direction];
	bool ends = packet.flags & TH_FIN && packet.offset >= *next;

	if (flow->is_repeat || (!packet.size && (*has_ended || (packet.offset <= *next && !ends))))
		return;
	pcap->gaps += packet.offset > *next;
	write_packet(pcap, flow, packet);
	*has_ended |= ends;
	if (packet.offset >= *next)
		*next = packet.offset + packet.size;
}

void pcap_add(struct pcap *pcap, const struct capture_label *label, const char *bytes)
{
	unsigned direction = label->direction;

	if (direction > CAPTURE_RECEIVED || label->size > CAPTURE_PAYLOAD_BYTES)
		return;
	struct flow *flow = find_flow(pcap, label->local, label->peer);
	uint64_t offset = label->offsets[direction];

	if (!flow || flow->id != label->id)
		flow = begin_flow(pcap, label, flow);
	if (label->size) {
		/* Each holder of a socket counts only its own bytes since the fork. */
		if (offset < flow->next[direction] && flow->last_pid[direction] &&
		    flow->last_pid[direction] != label->pid) {
			flow->start[direction] += (uint32_t)(flow->next[direction] - offset);
			flow->next[direction] = offset;
		}
		flow->last_pid[direction] = label->pid;
	}
	advance(pcap, flow,
		(struct packet){label->time, direction, offset,
				TH_ACK | (label->size	? TH_PUSH
					  : label->ends ? TH_FIN
							: 0),
				bytes, label->size});
}

void pcap_catch_up(struct pcap *pcap, const struct table_slot *slot)
{
	struct flow *flow = find_flow(pcap, slot->local, slot->peer);
	const struct record *counts = &slot->record;
	const uint64_t offsets[] = {counts->tcp_sent + counts->lane_sent,
				    counts->tcp_received + counts->lane_received};

	for (unsigned direction = 0; flow && direction < ARRAY_SIZE(offsets); direction++)
		advance(pcap, flow,
			(struct packet){clock_of_day(), direction, offsets[direction],
					.flags = TH_ACK});
}

void pcap_begin(struct pcap *pcap, FILE *file)
{
	const struct {
		uint32_t magic;
		uint16_t version[2];
		uint32_t unused[2], longest_packet, link_type;
	} head = {MAGIC_FOR_NANOSECONDS, {2, 4}, {0}, UINT16_MAX, LINK_TYPE_RAW_IP};

	*pcap = (struct pcap){.file = file};
	fwrite(&head, sizeof(head), 1, file);
}

void pcap_release(struct pcap *pcap)
{
	tdestroy(pcap->flows, free);
}
