/* Why a connection is on TCP. The numbers are read by other versions' commands: only append. */
#pragma once

/* clang-format off */
#define REASONS(X) \
	X(REASON_NONE, "none", "it is on a lane") \
	X(REASON_NO_RULE, "no-rule", "no rule names it") \
	X(REASON_TCP_RULE, "tcp-rule", "a tcp rule names it") \
	X(REASON_NOT_BUSY, "not-busy", "it has not carried enough to be worth moving") \
	X(REASON_PAIRING, "pairing", "its pairing has not finished") \
	X(REASON_PEER_SILENT, "peer-silent", "the peer did not answer; it may not run rspreload") \
	X(REASON_PEER_VERSION, "peer-version", "the peer speaks another version of the protocol") \
	X(REASON_PEER_USER, "peer-user", "a user who does not own the other socket answered") \
	X(REASON_WRONG_KEY, "wrong-key", "the two ends have different keys") \
	X(REASON_NO_KEY, "no-key", "verbs needs a key, and the process has none that it can read") \
	X(REASON_NO_DEVICE, "no-device", "no usable RDMA device has the local address") \
	X(REASON_OFF_SUBNET, "off-subnet", \
	  "the peer is off the device's subnet, and no rule names its own") \
	X(REASON_NOT_LOCAL, "not-local", "the rule says via=shm, and the peer is on another host") \
	X(REASON_SANDBOX, "sandbox", "a sandbox refuses a call that pairing needs") \
	X(REASON_NO_DESCRIPTORS, "no-descriptors", "the process ran out of descriptors") \
	X(REASON_NO_MEMORY, "no-memory", "the process ran out of memory") \
	X(REASON_NO_LOCKED_MEMORY, "no-locked-memory", "the process ran out of locked memory") \
	X(REASON_NO_THREAD, "no-thread", "the preload could not start its thread") \
	X(REASON_NO_QUEUE_PAIR, "no-queue-pair", "the RDMA device ran out of queues") \
	X(REASON_HIDDEN_IO, "hidden-io", "something does I/O on it that the preload cannot see") \
	X(REASON_SHUT_DOWN, "shut-down", "it is half closed") \
	X(REASON_SHARED, "shared", "another process holds it") \
	X(REASON_EXEC, "exec", "another program inherits it") \
	X(REASON_PASSED, "passed", "one process passed it to another") \
	X(REASON_STDIO, "stdio", "the program uses it through stdio") \
	X(REASON_URGENT_DATA, "urgent-data", "it carries urgent data") \
	X(REASON_SOCKET_OPTION, "socket-option", "it has an option that only TCP can serve") \
	X(REASON_FOREIGN_EPOLL, "foreign-epoll", \
	  "it is in an epoll set that the preload cannot manage") \
	X(REASON_IO_URING, "io-uring", "the program uses io_uring") \
	X(REASON_CREDENTIALS, "credentials", "the program changed its user or namespaces") \
	X(REASON_SECCOMP, "seccomp", "the program installed a seccomp filter") \
	X(REASON_DISPLACED, "displaced", \
	  "the program needed the preload's descriptors, or its thread gone") \
	X(REASON_PEER_LEFT, "peer-left", "the peer moved it back to TCP") \
	X(REASON_PEER_CLOSED, "peer-closed", "the peer has closed it") \
	X(REASON_LANE_FAILED, "lane-failed", "its lane failed") \
	X(REASON_DIRECT_REFUSED, "direct-refused", \
	  "the peer of a direct rule does not use rsockets") \
	X(REASON_PORT_TAKEN, "port-taken", \
	  "the RDMA port with this connection's number is in use") \
	X(REASON_STALLED, "stalled", "its reader has left bytes unread for a while") \
	X(REASON_OFF, "off", "the process is turned off") \
	X(REASON_BAD_PEER, "bad-peer", "the peer broke the protocol") \
	X(REASON_NO_DIRECTORY, "no-directory", \
	  "the peer is outside this network namespace, and there is no shared directory or key") \
	X(REASON_BAD_DIRECTORY, "bad-directory", "the shared directory cannot be used") \
	X(REASON_UNPROVED, "unproved", "the kernel has not shown the numbers that prove it") \
	X(REASON_WRONG_PROOF, "wrong-proof", "a stranger answered in the shared directory") \
	X(REASON_CUT_OFF, "cut-off", "its TCP packets get no answer, as behind a firewall") \
	X(REASON_RELOADED, "reloaded", "a reload gave it a rule that it cannot follow as it is") \
	X(REASON_LARGE_PACKETS, "large-packets", "the RDMA path to the peer drops large packets") \
	X(REASON_OLD_KERNEL, "old-kernel", "the kernel is older than Linux 4.18") \
	X(REASON_NEW_CLASS, "new-class", "its traffic class changed, which takes a new lane") \
	X(REASON_ENCRYPTED, "encrypted", \
	  "IPsec or a tunnel protects it, and verbs would bypass that") \
	X(REASON_WEAK_PROOF, "weak-proof", \
	  "its SYN hides too few bits to prove a peer in another container") \
	X(REASON_BRIEF, "brief", "its bursts have been too short or too rare to pay for a lane") \
	X(REASON_UNSEEN, "unseen", "the preload does not see this program's sockets") \
	X(REASON_NO_READER, "no-reader", "it has paired, but no reader has yet waited on its lane")
/* clang-format on */

#define REASON_CONSTANT(constant, name, text) constant,
enum reason {
	REASONS(REASON_CONSTANT) REASON_COUNT
};

/* A short fixed name, such as "peer-silent", for logs and machines. */
const char *reason_name(enum reason reason);

/* The same in plain words. */
const char *reason_text(enum reason reason);
