#include "cm/scripted/verbs.h"

#include <stdlib.h>

#include "support/suite.h"

#undef ibv_query_port

struct scripted_verbs verbs = {.link_layer = IBV_LINK_LAYER_INFINIBAND};

/* By index, so that a device that comes back is another. */
static struct ibv_device devices[4];

static void *make(const void *value, size_t size)
{
	void *object = malloc(size);

	ck_assert_ptr_nonnull(object);
	verbs.objects++;
	return memcpy(object, value, size);
}

#define MAKE(type, ...) make(&(struct type){__VA_ARGS__}, sizeof(struct type))

static int unmake(void *object)
{
	verbs.objects--;
	free(object);
	return 0;
}

#define DESTROYER(function, type)                                                                  \
	int function(struct type *object)                                                          \
	{                                                                                          \
		return unmake(object);                                                             \
	}

DESTROYER(ibv_dealloc_pd, ibv_pd)
DESTROYER(ibv_destroy_comp_channel, ibv_comp_channel)
DESTROYER(ibv_destroy_cq, ibv_cq)
DESTROYER(ibv_destroy_qp, ibv_qp)
DESTROYER(ibv_destroy_srq, ibv_srq)
static DESTROYER(close_xrcd, ibv_xrcd)

	static struct ibv_xrcd *open_xrcd(struct ibv_context *context,
					  struct ibv_xrcd_init_attr *attr)
{
	ck_assert_int_eq(attr->fd, -1);
	return MAKE(ibv_xrcd, context);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	ck_assert(attr->comp_mask & IBV_QP_INIT_ATTR_XRCD && attr->xrcd);
	return MAKE(ibv_qp, .context = context, .qp_type = attr->qp_type);
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
	ck_assert(attr->srq_type == IBV_SRQT_XRC && attr->xrcd && attr->cq);
	return MAKE(ibv_srq, .context = context);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[2];

	*count = !verbs.absent;
	list[0] = verbs.absent ? NULL : &devices[verbs.index];
	devices[verbs.index].transport_type = verbs.transport;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	list[0] = NULL;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	return device && !verbs.has_no_guid ? FIRST_GUID : 0;
}

int ibv_get_device_index(struct ibv_device *device)
{
	return (int)(device - devices);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	static struct verbs_context contexts[4];
	struct verbs_context *extended = &contexts[device - devices];

	*extended = (struct verbs_context){
		.open_xrcd = open_xrcd,
		.close_xrcd = close_xrcd,
		.create_qp_ex = create_qp_ex,
		.create_srq_ex = create_srq_ex,
		.sz = sizeof(*extended),
		.context = {.device = device, .abi_compat = __VERBS_ABI_IS_EXTENDED},
	};
	verbs.contexts++;
	return &extended->context;
}

int ibv_close_device(struct ibv_context *context)
{
	context->device = NULL;
	verbs.contexts--;
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.max_qp_rd_atom = DEVICE_DEPTH,
		.max_qp_init_rd_atom = DEVICE_DEPTH / 2,
		.phys_port_cnt = 2,
	};
	return context->device == &devices[verbs.index] ? 0 : EIO;
}

/* Only the second port is up. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat)
{
	struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;

	attr->state = port == 2 ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
	attr->link_layer = verbs.link_layer;
	return context ? 0 : EINVAL;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	*gid = (union ibv_gid){.raw = {0xFE, 0x80, [15] = port}};
	return context && !index ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	*pkey = 0xFFFF;
	return context && port && !index ? 0 : -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	return MAKE(ibv_pd, .context = context);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	return MAKE(ibv_comp_channel, .context = context);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	ck_assert_int_eq(vector, 0);
	return MAKE(ibv_cq, context, channel, cq_context, .cqe = entries);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	return MAKE(ibv_qp, .context = pd->context, .pd = pd, .qp_num = 77,
		    .qp_type = attr->qp_type);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask >> 21 || attr->qp_state == verbs.refused_state)
		return EINVAL;
	qp->state = attr->qp_state;
	if (verbs.ece_to_take)
		verbs.ece.options &= verbs.ece_to_take->options;
	verbs.ece_to_take = NULL;
	verbs.attrs[attr->qp_state] = *attr;
	verbs.steps[strlen(verbs.steps)] = (char)('0' + attr->qp_state);
	return 0;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!qp || !verbs.ece.vendor_id)
		return EOPNOTSUPP;
	*ece = verbs.ece;
	return 0;
}

/* As mlx5 does, it keeps the options that both ends have, from the next transition on. */
int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	static struct ibv_ece asked;

	ck_assert_int_lt(qp->state, IBV_QPS_RTR);
	ck_assert_uint_eq(ece->vendor_id, verbs.ece.vendor_id);
	asked = *ece;
	verbs.ece_to_take = &asked;
	verbs.steps[strlen(verbs.steps)] = 'E';
	return 0;
}
