/* The kernel's calls under the names of ours. */
#pragma once

#include <sys/uio.h>

#define rsocket socket
#define rbind bind
#define rlisten listen
#define raccept accept
#define rconnect connect
#define rshutdown shutdown
#define rclose close
#define rgetsockname getsockname
#define rgetpeername getpeername
#define rgetsockopt getsockopt
#define rsetsockopt setsockopt
#define rfcntl fcntl
#define rread read
#define rreadv readv
#define rrecv recv
#define rrecvfrom recvfrom
#define rrecvmsg recvmsg
#define rwrite write
#define rwritev writev
#define rsend send
#define rsendto sendto
#define rsendmsg sendmsg
#define rpoll poll
#define rselect select
#define repoll_ctl epoll_ctl
#define repoll_wait epoll_wait
#define repoll_create epoll_create1
