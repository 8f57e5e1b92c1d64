/*
 * A server finds its device and makes its own objects there, and only then forks into the
 * background. It is linked by name alone, so that it runs on the system's librdmacm too.
 */
#include <sys/wait.h>
#include <unistd.h>

#include "cm/pair.h"

static struct rdma_cm_id *new_bound_id(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	expect_ok(rdma_bind_addr(id, ip(HERE, 0)));
	return id;
}

/* Nothing is sent: Soft-RoCE posts sends by a system call that a forked child may not make. */
static void accept_a_client(struct ibv_context *device, struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);

	ck_assert_ptr_eq(pair.listener->verbs, device);
	add_qp(pair.client);
	expect_ok(rdma_connect(pair.client, NULL));
	rdma_ack_cm_event(take_request(&pair));
	attr.send_cq = attr.recv_cq = cq;
	expect_ok(rdma_create_qp(pair.server, pd, &attr));
	accept_pair(&pair);
}

/* A daemon forks twice. */
static void serve_in_background(struct ibv_context *device, struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(device, 16, NULL, NULL, 0);
	int status = -1;

	ck_assert(pd && cq);
	pid_t child = fork();
	if (!child) {
		pid_t grandchild = fork();

		if (grandchild)
			_exit(waitpid(grandchild, &status, 0) < 0 || status);
		accept_a_client(device, pd, cq);
		_exit(0);
	}
	waitpid(child, &status, 0);
	ck_assert_int_eq(status, 0);
}

START_TEST(a_device_from_a_list_that_was_freed)
{
	struct ibv_context **list = rdma_get_devices(NULL);

	ck_assert_ptr_nonnull(list);
	struct ibv_context *device = list[0];
	rdma_free_devices(list);
	serve_in_background(device, ibv_alloc_pd(device));
}
END_TEST

START_TEST(a_device_from_an_id_that_was_destroyed)
{
	struct rdma_cm_id *probe = new_bound_id();
	struct ibv_context *device = probe->verbs;

	destroy_with_channel(probe);
	serve_in_background(device, ibv_alloc_pd(device));
}
END_TEST

START_TEST(the_default_domain_of_an_id_that_lives)
{
	struct rdma_cm_id *probe = new_bound_id();

	serve_in_background(probe->verbs, probe->pd);
}
END_TEST

SUITE_OF("daemon", a_device_from_a_list_that_was_freed, a_device_from_an_id_that_was_destroyed,
	 the_default_domain_of_an_id_that_lives)
