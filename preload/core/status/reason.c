#include "core/status/reason.h"

static const struct {
	const char *name, *text;
} reasons[] = {
	[REASON_NONE] = {"none", "it is on a lane"},
	[REASON_NO_RULE] = {"no-rule", "no rule names it"},
	[REASON_TCP_RULE] = {"tcp-rule", "a tcp rule names it"},
	[REASON_NOT_BUSY] = {"not-busy", "it has not carried enough to be worth moving"},
	[REASON_PAIRING] = {"pairing", "pairing is under way"},
	[REASON_PEER_SILENT] = {"peer-silent", "the peer did not answer; it may not run rspreload"},
	[REASON_PEER_VERSION] = {"peer-version", "the peer speaks another version of the protocol"},
	[REASON_PEER_USER] = {"peer-user", "a user who does not own the other socket answered"},
	[REASON_WRONG_KEY] = {"wrong-key", "the two ends have different keys"},
	[REASON_NO_KEY] = {"no-key",
			   "verbs needs a key, and the process has none that it can read"},
	[REASON_NO_DEVICE] = {"no-device", "no usable RDMA device has the local address"},
	[REASON_OFF_SUBNET] = {"off-subnet",
			       "the peer is off the device's subnet, and no rule names its own"},
	[REASON_NOT_LOCAL] = {"not-local",
			      "the rule says via=shm, and the peer is on another host"},
	[REASON_SANDBOX] = {"sandbox", "a sandbox refuses a call that pairing needs"},
	[REASON_NO_DESCRIPTORS] = {"no-descriptors", "the process ran out of descriptors"},
	[REASON_NO_MEMORY] = {"no-memory", "the process ran out of memory"},
	[REASON_NO_LOCKED_MEMORY] = {"no-locked-memory", "the process ran out of locked memory"},
	[REASON_NO_THREAD] = {"no-thread", "the preload could not start its thread"},
	[REASON_NO_QUEUE_PAIR] = {"no-queue-pair", "the RDMA device ran out of queues"},
	[REASON_HIDDEN_IO] = {"hidden-io", "something does I/O on it that the preload cannot see"},
	[REASON_SHUT_DOWN] = {"shut-down", "it was half closed before it could move"},
	[REASON_SHARED] = {"shared", "two processes use it"},
	[REASON_EXEC] = {"exec", "another program inherits it"},
	[REASON_PASSED] = {"passed", "it was sent over a Unix socket"},
	[REASON_STDIO] = {"stdio", "the program uses it through stdio"},
	[REASON_URGENT_DATA] = {"urgent-data", "it carries urgent data"},
	[REASON_SOCKET_OPTION] = {"socket-option", "it has an option that only TCP can serve"},
	[REASON_FOREIGN_EPOLL] = {"foreign-epoll",
				  "it is in an epoll set that the preload cannot manage"},
	[REASON_IO_URING] = {"io-uring", "the program uses io_uring"},
	[REASON_CREDENTIALS] = {"credentials", "the program changed its user or namespaces"},
	[REASON_SECCOMP] = {"seccomp", "the program installed a seccomp filter"},
	[REASON_DISPLACED] = {"displaced",
			      "the program needed the preload's descriptors, or its thread gone"},
	[REASON_PEER_LEFT] = {"peer-left", "the peer moved it back to TCP"},
	[REASON_PEER_CLOSED] = {"peer-closed", "the peer has closed it"},
	[REASON_LANE_FAILED] = {"lane-failed", "its lane failed"},
	[REASON_DIRECT_REFUSED] = {"direct-refused",
				   "the peer of a direct rule does not use rsockets"},
	[REASON_PORT_TAKEN] = {"port-taken",
			       "the RDMA port with this connection's number is in use"},
	[REASON_STALLED] = {"stalled",
			    "its reader stopped with the lane full, and TCP buffers more"},
	[REASON_OFF] = {"off", "the process is turned off"},
	[REASON_BAD_PEER] = {"bad-peer", "the peer broke the protocol"},
	[REASON_NO_DIRECTORY] = {"no-directory", "the peer is outside this network namespace, and "
						 "there is no shared directory or key"},
	[REASON_BAD_DIRECTORY] = {"bad-directory", "the shared directory cannot be used"},
	[REASON_UNPROVED] = {"unproved", "the kernel has not shown the numbers that prove it"},
	[REASON_WRONG_PROOF] = {"wrong-proof", "a stranger answered in the shared directory"},
	[REASON_CUT_OFF] = {"cut-off", "its TCP packets get no answer, as behind a firewall"},
	[REASON_RELOADED] = {"reloaded", "a reload gave it a rule that it cannot follow as it is"},
	[REASON_LARGE_PACKETS] = {"large-packets", "the RDMA path to the peer drops large packets"},
	[REASON_OLD_KERNEL] = {"old-kernel", "the kernel is older than Linux 4.18"},
	[REASON_NEW_CLASS] = {"new-class", "its traffic class changed, which takes a new lane"},
	[REASON_ENCRYPTED] = {"encrypted",
			      "IPsec or a tunnel protects it, and verbs would bypass that"},
	[REASON_WEAK_PROOF] = {"weak-proof",
			       "its SYN hides too few bits to prove a peer in another container"},
};

_Static_assert(sizeof(reasons) / sizeof(reasons[0]) == REASON_COUNT, "a reason lacks its words");

const char *reason_name(enum reason reason)
{
	return (unsigned)reason < REASON_COUNT ? reasons[reason].name : "unknown";
}

const char *reason_text(enum reason reason)
{
	return (unsigned)reason < REASON_COUNT ? reasons[reason].text
					       : "a reason that this version does not know";
}
