/*
 * How a verb tells of its failure. Providers differ: a result may be an error number, its negative,
 * or -1 with errno; and errno may be negative, or left over from an earlier call.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>

/* libibverbs has exported these since version 1.1, but no longer installs their header. */
void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, const struct ib_uverbs_ah_attr *from);
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, const struct ib_uverbs_qp_attr *from);

/* Makes a call so that errno afterwards is its own, or 0. */
#define fresh_errno(call) (errno = 0, (call))

/* The negative error number of a call that failed. One that names no cause lacked something. */
static inline int cm_last_error(void)
{
	if (!errno)
		return -ENOMEM;
	return errno < 0 ? errno : -errno;
}

static inline int verb_result(int result)
{
	if (result == -1)
		return cm_last_error();
	return result < 0 ? result : -result;
}

/* Calls a verb that returns an int, and gives 0 or a negative error number. */
#define verb_error(call) verb_result(fresh_errno(call))
