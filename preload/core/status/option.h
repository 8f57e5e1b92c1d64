/*
 * What keeps a connection on TCP under REASON_SOCKET_OPTION. Other versions read it: only append.
 */
#pragma once

/* clang-format off */
#define TCP_ONLY_OPTIONS(X) \
	X(SO_TIMESTAMP) X(SO_TIMESTAMPNS) X(SO_TIMESTAMPING) X(SO_ZEROCOPY) X(SO_PEEK_OFF) \
	X(SO_ATTACH_FILTER) X(SO_ATTACH_BPF) X(SO_MAX_PACING_RATE) X(TCP_ULP) X(TCP_INQ) \
	X(TCP_REPAIR) X(TCP_MD5SIG) X(SO_SNDBUF) X(O_ASYNC) X(RWF_FLAGS) \
	X(NEGATIVE_TIMEOUT) X(SO_RCVLOWAT) X(TCP_NOTSENT_LOWAT) X(SPLICE) X(DUP2) X(UNKNOWN) \
	X(AFTER) /* under any other reason: the rule has after= */
/* clang-format on */

enum tcp_only_option {
	OPTION_NONE,
#define OPTION_NUMBER(name) OPTION_##name,
	TCP_ONLY_OPTIONS(OPTION_NUMBER) OPTION_COUNT
#undef OPTION_NUMBER
};

/* NULL for OPTION_NONE, and for one that this version does not know. */
const char *tcp_only_option_name(unsigned option);
