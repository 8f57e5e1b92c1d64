/* What glibc 2.28 lacks. Only the portable build includes this, ahead of every file. */
#pragma once

#ifndef __ASSEMBLER__
#include <string.h>
#include <sys/types.h>

#include "base/sys.h"
#endif

#define F_SEAL_FUTURE_WRITE 0x0010
#define TCP_ZEROCOPY_RECEIVE 35
#define TCP_INQ 36
#define TCP_CM_INQ TCP_INQ

#define gettid() ((pid_t)sys_call(SYS_gettid))
#define strerrordesc_np(error) strerror(error)
