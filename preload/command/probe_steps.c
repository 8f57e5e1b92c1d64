/* What each end of a probe checks, from the rules to a lane that carries large messages. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "command/probe.h"

/* A lane that has grown both ways, with its queues. */
#define LANE_BYTES ((size_t)768 * 1024)
#define LANE_TIME (20 * SECOND)
/* Once the peer has its verdict, ours cannot be far off. */
#define GRACE_TIME (2 * SECOND)
#define LOOK_TIME (10 * MILLISECOND)
#define LARGE_MILLISECONDS 30000

#define MTU_REMEDY "give every switch on the path the hosts' MTU, or lower the hosts' own"

static struct probe_verdict rules_error;

static void keep_first_error(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	if (problem->is_error && !rules_error.fault[0])
		rules_error = probe_fault("bad-rules", problem->hint, "%s:%u: %s", problem->source,
					  problem->line, problem->cause);
}

static struct probe_verdict find_rule(void)
{
	struct rules_reader reader = {.program = option("program"),
				      .settings_dir = SETTINGS_DIR,
				      .report = keep_first_error};
	enum rule_role role = probe.listens ? ROLE_LISTEN : ROLE_CONNECT;
	struct address service = probe.listens ? probe.local : probe.peer;

	const struct rules *rules = read_rules(&reader, NULL);
	if (reader.errors)
		return rules_error;
	service.port = probe.service;
	const struct address *peer = probe.listens ? &probe.peer : &service;
	const struct rule *rule = probe.rule = rules_find(rules, role, &service, peer);
	const struct route *route = probe.route = rules_match(rules, role, &service, peer);
	if (!rule)
		return probe_fault(reason_name(REASON_NO_RULE),
				   "name your service's port with --service, or add an auto rule",
				   "no rule from %s names %s", rules->source,
				   address_text(&service));
	if (route->action == RULE_AUTO && route->via != VIA_SHM)
		return probe_pass("%s:%u: %s", rules->source, rule->line, rule->text);
	return probe_fault(
		reason_name(route->action == RULE_TCP ? REASON_TCP_RULE : REASON_NO_RULE),
		"put an auto rule without via=shm above it", "%s:%u pairs nothing over verbs: %s",
		rules->source, rule->line, rule->text);
}

static struct probe_verdict find_key(void)
{
	if (probe.route->key_kind == KEY_SECRET)
		return probe_pass("%s", probe.rule->key_path);
	if (probe.route->key_kind == KEY_NONE)
		return probe_pass("none: the rule trusts the fabric");
	return probe_fault(reason_name(REASON_NO_KEY),
			   "run `rspreload keygen`, copy the key to the other host, and let this "
			   "user read it",
			   "there is no key that this user can read");
}

/* The same limit and privilege hold for mlock() as for a device. Sanitizers hide libc's. */
static struct probe_verdict lock_memory(void)
{
	void *pages = mmap(NULL, LANE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	bool locks = sys_call(SYS_mlock, pages, LANE_BYTES) == 0;
	struct rlimit limit = {0};

	munmap(pages, LANE_BYTES);
	getrlimit(RLIMIT_MEMLOCK, &limit);
	unsigned long long kib = limit.rlim_cur >> 10;
	if (!locks)
		return probe_fault(reason_name(REASON_NO_LOCKED_MEMORY), MEMLOCK_REMEDY,
				   "the limit on locked memory is %llu KiB, and one busy lane "
				   "needs %zu",
				   kib, LANE_BYTES >> 10);
	if (limit.rlim_cur == RLIM_INFINITY || limit.rlim_cur < LANE_BYTES)
		return probe_pass("unlimited");
	return probe_pass("%llu KiB, enough for %llu busy lanes", kib, kib / (LANE_BYTES >> 10));
}

static struct probe_verdict find_device(void)
{
	struct rdma_cm_id *id = bind_to_device(probe.local);
	const char *local = address_text(&probe.local);
	struct ibv_port_attr port = {0};

	if (!id)
		return probe_fault(reason_name(REASON_NO_DEVICE),
				   "use the address of an RDMA interface; `rspreload doctor` shows "
				   "the devices",
				   "no RDMA device has the address %.*s",
				   (int)(strrchr(local, ':') - local), local);
	const char *name =
		formatted("%s port %u", ibv_get_device_name(id->verbs->device), id->port_num);
	bool is_iwarp = id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	ibv_query_port(id->verbs, id->port_num, &port);
	rdma_destroy_id(id);
	if (port.state != IBV_PORT_ACTIVE)
		return probe_fault(reason_name(REASON_NO_DEVICE),
				   "check the cable, and on InfiniBand the subnet manager",
				   "%s is %s", name, ibv_port_state_str(port.state));
	bool is_roce = !is_iwarp && port.link_layer == IBV_LINK_LAYER_ETHERNET;
	probe.mtu = is_roce ? port.active_mtu : 0;
	return probe_pass("%s, %s, MTU %u", name,
			  is_iwarp  ? "iWARP"
			  : is_roce ? "RoCE"
				    : "InfiniBand",
			  fabric_mtu_bytes(port.active_mtu));
}

static const char *remedy_for(enum reason reason)
{
	static const char *const remedies[REASON_COUNT] = {
		[REASON_WRONG_KEY] = "copy one key to both hosts",
		[REASON_OFF_SUBNET] =
			"if RDMA is routed there, name the peer's network in the rule's peer=",
		[REASON_ENCRYPTED] = "if the fabric needs no encryption, add cleartext=yes",
		[REASON_LARGE_PACKETS] = MTU_REMEDY,
		[REASON_NO_LOCKED_MEMORY] = MEMLOCK_REMEDY,
		[REASON_PEER_VERSION] = "run the same release on both hosts",
		[REASON_PEER_SILENT] = ("let RDMA pass both ways, with no NAT: UDP port 4791 for "
					"RoCE, and for iWARP TCP to the client's own ports"),
	};

	return reason < REASON_COUNT && remedies[reason]
		       ? remedies[reason]
		       : "run `rspreload doctor`, and look the fault up in the manual's reasons";
}

/* The carrier's connection, or one that is not busy if it has none yet. */
static struct record read_record(void)
{
	RELEASED size_t mark = memory_mark();
	CLOSED int table = table_open(probe.carrier, O_RDONLY);
	struct table_view view = table_read(table);

	return view.slots.count ? view.slots.items->record
				: (struct record){.reason = REASON_NOT_BUSY};
}

static struct probe_verdict describe(const struct record *record, enum reason reason)
{
	if (record->path == PATH_VERBS)
		return probe_pass("%s", fabric_text(record->fabric));
	return probe_fault(reason_name(reason), remedy_for(reason), "%s", reason_text(reason));
}

static struct probe_verdict await_lane(void)
{
	uint64_t deadline = clock_after(LANE_TIME);
	enum reason reason = REASON_PEER_SILENT;
	struct record record;

	if (!carrier_start())
		return probe_fault("no-preload", "install rspreload again",
				   "cannot start a process under the preload: %s", strerror(errno));
	do {
		clock_sleep(LOOK_TIME);
		record = read_record();
		if (record.reason != REASON_NOT_BUSY && record.reason != REASON_PAIRING &&
		    record.reason != REASON_NO_READER)
			reason = record.reason;
		if (sys_poll_now(probe.control, POLLIN))
			deadline = MIN(deadline, clock_after(GRACE_TIME));
	} while (record.path != PATH_VERBS && clock_until(deadline) &&
		 (reason == REASON_PEER_SILENT || reason == REASON_NONE));
	return describe(&record, reason ?: REASON_PEER_SILENT);
}

static struct probe_verdict send_large(void)
{
	bool are_whole = carrier_send_large(LARGE_MILLISECONDS);
	struct record record = read_record();
	struct fabric fabric = record.fabric;
	unsigned ports_mtu = MIN(probe.mtu, probe.peers_mtu);

	if (record.path != PATH_VERBS)
		return describe(&record, record.reason);
	if (!are_whole || record.lane_received < LARGE_MESSAGE_BYTES)
		return probe_fault(reason_name(REASON_LANE_FAILED),
				   "look for dropped packets in the ports' and switches' counters",
				   "large messages did not get through the lane");
	if (fabric.mtu < ports_mtu)
		return probe_fault(reason_name(REASON_LARGE_PACKETS), MTU_REMEDY,
				   "the path drops large packets: both ports take %u bytes, and "
				   "lanes make do with %u",
				   fabric_mtu_bytes(ports_mtu), fabric_mtu_bytes(fabric.mtu));
	return probe_pass("%d messages of %zu KiB each way", LARGE_MESSAGE_COUNT,
			  LARGE_MESSAGE_BYTES >> 10);
}

const struct probe_step probe_steps[] = {
	{"rule", find_rule},
	{"key", find_key},
	{"memory", lock_memory},
	{"device", find_device},
	{"lane", await_lane},
	{"large", send_large},
	{0},
};
