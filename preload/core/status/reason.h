/* Why a connection is on TCP. The numbers are read by other versions' commands: only append. */
#pragma once

enum reason {
	REASON_NONE,		 /* it is on a lane */
	REASON_NO_RULE,		 /* no rule names it */
	REASON_TCP_RULE,	 /* a `tcp` rule names it */
	REASON_NOT_BUSY,	 /* it has not carried enough yet */
	REASON_PAIRING,		 /* pairing is under way */
	REASON_PEER_SILENT,	 /* the peer did not answer */
	REASON_PEER_VERSION,	 /* the peer speaks another version */
	REASON_PEER_USER,	 /* a local peer is not the owner of the other socket */
	REASON_WRONG_KEY,	 /* the peer's proof is wrong */
	REASON_NO_KEY,		 /* the peer is remote and there is no key */
	REASON_NO_DEVICE,	 /* no usable RDMA device has the local address */
	REASON_OFF_SUBNET,	 /* the peer is on no subnet that may be tried */
	REASON_NOT_LOCAL,	 /* via=shm, and the peer is on another host */
	REASON_SANDBOX,		 /* a sandbox refuses a call that pairing needs */
	REASON_NO_DESCRIPTORS,	 /* out of descriptors */
	REASON_NO_MEMORY,	 /* out of memory */
	REASON_NO_LOCKED_MEMORY, /* out of locked memory */
	REASON_NO_THREAD,	 /* our thread could not start */
	REASON_NO_QUEUE_PAIR,	 /* the device is out of queues */
	REASON_HIDDEN_IO,	 /* something does I/O that we cannot see */
	REASON_SHUT_DOWN,	 /* it was half closed before it had moved */
	REASON_SHARED,		 /* two processes use it */
	REASON_EXEC,		 /* another program inherits it */
	REASON_PASSED,		 /* it was sent over a Unix socket */
	REASON_STDIO,		 /* stdio uses it */
	REASON_URGENT_DATA,	 /* it carries urgent data */
	REASON_SOCKET_OPTION,	 /* it has an option that only TCP can serve */
	REASON_FOREIGN_EPOLL,	 /* it is in an epoll set that we cannot manage */
	REASON_IO_URING,	 /* the program uses io_uring */
	REASON_CREDENTIALS,	 /* the program changed its user or namespaces */
	REASON_SECCOMP,		 /* the program installed a seccomp filter */
	REASON_DISPLACED,	 /* the program needed our descriptors, or our thread gone */
	REASON_PEER_LEFT,	 /* the peer handed it back */
	REASON_PEER_CLOSED,	 /* the peer has closed */
	REASON_LANE_FAILED,	 /* the lane failed */
	REASON_DIRECT_REFUSED,	 /* `direct` fell back, or the client came by TCP */
	REASON_PORT_TAKEN,	 /* the RDMA port that an offer needs is in use */
	REASON_STALLED,		 /* the writer needed more buffering than a lane has */
	REASON_OFF,		 /* `rspreload off` */
	REASON_BAD_PEER,	 /* the peer broke the protocol */
	REASON_NO_DIRECTORY,	 /* the peer is outside our namespace: no directory, and no key */
	REASON_BAD_DIRECTORY,	 /* the shared directory cannot be used */
	REASON_UNPROVED,      /* the kernel has not shown the numbers that name it through a NAT */
	REASON_WRONG_PROOF,   /* somebody answered in the directory who is not the peer */
	REASON_CUT_OFF,	      /* the TCP connection's own packets get no answer */
	REASON_RELOADED,      /* a reload gave it a rule that its lane does not fit */
	REASON_LARGE_PACKETS, /* the RDMA path drops packets of the full size */
	REASON_OLD_KERNEL,    /* the kernel is older than any that we know to be safe */
	REASON_NEW_CLASS,     /* the program changed the traffic class of a verbs lane */
	REASON_ENCRYPTED,     /* IPsec or a tunnel protects it, and a verbs lane would not */
	REASON_WEAK_PROOF,    /* its SYN hides too few bits to prove a peer in a container */
	REASON_COUNT,
};

/* A short fixed name, such as "peer-silent", for logs and machines. */
const char *reason_name(enum reason reason);

/* The same in plain words. */
const char *reason_text(enum reason reason);
