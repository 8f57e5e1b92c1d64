/* Runs a seccomp filter as the kernel would. */
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdint.h>

/* The filter's SECCOMP_RET_ value for the call. A filter that the kernel would refuse allows it. */
uint32_t filter_decide(const struct sock_fprog *filter, const struct seccomp_data *call);
