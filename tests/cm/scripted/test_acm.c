/* The client of ibacm, against a daemon that gives one scripted reply. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#include "cm/acm.h"
#include "cm/scripted/kernel.h"
#include "cm/scripted/verbs.h"

#define PATH_FLAGS (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL)
#define PEER ip("192.0.2.9", htons(80))

struct message {
	struct acm_hdr header;
	struct acm_ep_addr_data records[ACM_MAX_RECORDS + 1];
};

static char folder[] = "/tmp/acm-XXXXXX";
static struct sockaddr_un file = {.sun_family = AF_UNIX};
static int listener;
static pthread_t daemon_thread;
static struct message request,
	reply = {
		.header = {ACM_VERSION, ACM_OP_RESOLVE | ACM_OP_ACK, .length = 16 + 2 * 72},
		.records =
			{
				{PATH_FLAGS, ACM_EP_INFO_PATH,
				 .info.path = {.sgid.raw[15] = 1,
					       .dgid.raw[15] = 2,
					       .dlid = 0x0707,
					       .pkey = 0x8181}},
				{ACM_EP_FLAG_SOURCE, ACM_EP_INFO_ADDRESS_IP,
				 .info.addr = {192, 0, 2, 1}},
			},
};
static size_t reply_size = 16 + 2 * 72;

/* The reply trickles out, and the connection stays until the client closes it. */
static void *serve(void *unused)
{
	int fd = accept(listener, NULL, NULL);

	recv(fd, &request, sizeof(request), 0);
	for (size_t at = 0; at < reply_size; at += 8)
		send(fd, (char *)&reply + at, 8, MSG_NOSIGNAL);
	recv(fd, &(char){0}, 1, 0);
	close(fd);
	return unused;
}

static void start_daemon(int family)
{
	acm_run_directory = mkdtemp(folder);
	snprintf(file.sun_path, sizeof(file.sun_path), "%s/ibacm.%s", folder,
		 family == AF_UNIX ? "sock" : "port");
	listener = socket(family, SOCK_STREAM, 0);
	if (family == AF_UNIX) {
		expect_ok(bind(listener, (struct sockaddr *)&file, sizeof(file)));
	} else {
		struct sockaddr_in bound = {0};
		FILE *port = fopen(file.sun_path, "w");

		expect_ok(bind(listener, ip("127.0.0.1", 0), sizeof(bound)));
		getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof(bound)});
		fprintf(port, "%u\n", ntohs(bound.sin_port));
		fclose(port);
	}
	expect_ok(listen(listener, 1));
	pthread_create(&daemon_thread, NULL, serve, NULL);
}

static void stop_daemon(void)
{
	pthread_join(daemon_thread, NULL);
	close(listener);
	expect_ok(unlink(file.sun_path));
	expect_ok(rmdir(folder));
}

START_TEST(a_lookup_gains_a_route_and_a_native_twin)
{
	static const struct message expected = {
		{ACM_VERSION, ACM_OP_RESOLVE, .length = 16 + 72},
		{{ACM_EP_FLAG_DEST, ACM_EP_INFO_ADDRESS_IP, .info.addr = {192, 0, 2, 9}}},
	};
	const uint8_t on_the_wire[38] = {
		0, 0x40, [16] = 192, 0, 2, 1, [32] = 192, 0, 2, 9, 'h', 'i'};
	struct rdma_addrinfo *native = NULL;
	struct rdma_cm_id *id = NULL;

	start_daemon(AF_UNIX);
	expect_ok(rdma_getaddrinfo("192.0.2.9", "80", NULL, &native));
	stop_daemon();
	ck_assert_mem_eq(&request, &expected, sizeof(expected));
	expect_address(native->ai_next->ai_src_addr, ip("192.0.2.1", 0));
	expect_address(native->ai_next->ai_dst_addr, PEER);
	ck_assert_uint_eq(native->ai_next->ai_route_len, sizeof(struct ibv_path_data));
	struct sockaddr_ib *there = (struct sockaddr_ib *)native->ai_dst_addr;
	ck_assert(native->ai_family == AF_IB && there->sib_addr.sib_raw[15] == 2);
	ck_assert(be64toh(there->sib_sid) == (RDMA_IB_IP_PS_TCP | 80) && there->sib_pkey == 0x8181);

	expect_ok(rdma_create_ep(&id, native, NULL, NULL));
	rdma_freeaddrinfo(native);
	ck_assert(kernel.paths[0].flags == PATH_FLAGS && !kernel.paths[0].reserved);
	ck_assert(id->route.path_rec->dlid == 0x0707 && !COUNT(RESOLVE_ROUTE));
	struct rdma_conn_param param = {.private_data = "hi", .private_data_len = 220};
	expect_errno(rdma_connect(id, &param), EINVAL);
	param.private_data_len = 2;
	kernel_post(id, (struct rdma_ucm_event_resp){.event = RDMA_CM_EVENT_CONNECT_RESPONSE});
	expect_ok(rdma_connect(id, &param));
	struct rdma_ucm_conn_param *sent = &LAST(CONNECT).connect.conn_param;
	ck_assert_uint_eq(sent->private_data_len, sizeof(on_the_wire));
	ck_assert_mem_eq(sent->private_data, on_the_wire, sizeof(on_the_wire));
	rdma_destroy_ep(id);
}
END_TEST

START_TEST(a_route_comes_from_the_daemon_on_infiniband_only)
{
	struct rdma_cm_id *ids[] = {new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP)};

	start_daemon(AF_INET);
	verbs.link_layer = IBV_LINK_LAYER_ETHERNET;
	resolve(ids[0], PEER);
	ck_assert_int_eq(COUNT(RESOLVE_ROUTE), 1);

	verbs.link_layer = IBV_LINK_LAYER_INFINIBAND;
	expect_ok(rdma_bind_addr(ids[1], ip("2001:db8::1", 0)));
	resolve(ids[1], ip("2001:db8::9", 0));
	stop_daemon();
	ck_assert(ids[1]->route.path_rec->dlid == 0x0707 && COUNT(RESOLVE_ROUTE) == 1);
	ck_assert(request.records[0].flags == ACM_EP_FLAG_SOURCE &&
		  request.records[0].type == ACM_EP_INFO_ADDRESS_IP6);
	ck_assert_uint_eq(request.records[1].info.addr[15], 9);
	destroy_with_channel(ids[0]);
	destroy_with_channel(ids[1]);
}
END_TEST

START_TEST(a_stalled_daemon_leaves_the_route_to_the_kernel)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);
	struct sockaddr_ib there = {.sib_family = AF_IB, .sib_addr.sib_raw[15] = 9};

	reply_size -= 8;
	start_daemon(AF_UNIX);
	expect_ok(rdma_resolve_addr(id, NULL, (struct sockaddr *)&there, 1));
	expect_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	expect_ok(rdma_resolve_route(id, 200));
	stop_daemon();
	ck_assert_uint_eq(request.records[0].type, ACM_EP_INFO_PATH);
	ck_assert_uint_eq(request.records[0].info.path.dgid.raw[15], 9);
	ck_assert(COUNT(RESOLVE_ROUTE) == 1 && !COUNT(SET_OPTION));
	destroy_with_channel(id);
}
END_TEST

START_TEST(an_oversized_reply_leaves_the_lookup_without_a_route)
{
	struct rdma_addrinfo *info = NULL, hints = {.ai_flags = RAI_NOROUTE};

	reply.header.length = reply_size = sizeof(reply);
	start_daemon(AF_UNIX);
	expect_ok(rdma_getaddrinfo("192.0.2.9", "80", &hints, &info));
	stop_daemon();
	ck_assert_uint_eq(request.records[0].flags, ACM_EP_FLAG_DEST | ACM_FLAGS_NODELAY);
	ck_assert(info->ai_family == AF_INET && !info->ai_route && !info->ai_next);
	rdma_freeaddrinfo(info);
}
END_TEST

START_TEST(only_a_well_formed_reply_decodes)
{
	struct acm_answer answer;

	for (size_t at = 0; at <= ACM_MAX_RECORDS; at++)
		reply.records[at] = reply.records[0];
	for (size_t size = 0; size <= sizeof(reply); size++) {
		bool whole = size > 16 && size < sizeof(reply) && (size - 16) % 72 == 0;

		reply.header.length = (uint16_t)size;
		ck_assert_int_eq(acm_decode(&reply, size, &answer), whole);
		ck_assert_uint_eq(answer.path_count, whole ? size / 72 : 0);
	}
	reply.header.length = (uint16_t)reply_size;
	/* The version, the operation and the status. */
	for (uint8_t *byte = (uint8_t *)&reply; byte < (uint8_t *)&reply + 3; byte++) {
		*byte ^= 2;
		ck_assert(!acm_decode(&reply, reply_size, &answer));
		*byte ^= 2;
	}
}
END_TEST

SUITE_OF("acm", a_lookup_gains_a_route_and_a_native_twin,
	 a_route_comes_from_the_daemon_on_infiniband_only,
	 a_stalled_daemon_leaves_the_route_to_the_kernel,
	 an_oversized_reply_leaves_the_lookup_without_a_route, only_a_well_formed_reply_decodes)
