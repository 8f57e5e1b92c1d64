/* Devices that come and go, and what the preload needs. It changes the machine: lab only. */
#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/own_fd.h"
#include "cm/internal.h"
#include "cm/pair.h"

#define NOBODY 65534
#define SPARE "198.51.100.1"

static pid_t start(const char *command)
{
	pid_t child = fork();

	if (!child) {
		execl("/bin/sh", "sh", "-ec", command, NULL);
		_exit(127);
	}
	return child;
}

static void expect_success(pid_t child)
{
	int status = -1;

	waitpid(child, &status, 0);
	ck_assert_int_eq(status, 0);
}

static int count_descriptors(bool only_ours)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	ck_assert_ptr_nonnull(folder);
	for (struct dirent *entry; (entry = readdir(folder));)
		count += !only_ours || own_fd_is((int)strtol(entry->d_name, NULL, 10));
	closedir(folder);
	return count;
}

static int count_devices(void)
{
	int count = -1;

	rdma_free_devices(rdma_get_devices(&count));
	return count;
}

static struct rdma_cm_id *new_bound_id(const char *address)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	expect_ok(rdma_bind_addr(id, ip(address, 0)));
	return id;
}

START_TEST(a_list_shares_contexts_and_keeps_the_default_domain)
{
	int count = 0;
	struct ibv_context **list = rdma_get_devices(&count);
	struct rdma_cm_id *id = new_bound_id(HERE);
	struct ibv_pd *pd = id->pd;

	ck_assert_int_eq(count, 1);
	ck_assert(list[0] == id->verbs && !list[1]);
	destroy_with_channel(id);
	struct ibv_mr *region = ibv_reg_mr(pd, &count, sizeof(count), 0);
	ck_assert_ptr_nonnull(region);
	expect_ok(ibv_dereg_mr(region));

	/* Programs go on using a context after they have freed the list. */
	struct ibv_context *verbs = list[0];
	rdma_free_devices(list);
	cm_close_idle_devices();
	expect_ok(ibv_query_device(verbs, &(struct ibv_device_attr){0}));
}
END_TEST

START_TEST(a_device_appears_goes_and_comes_back)
{
	int before = count_devices();

	expect_success(start("ip link add spare type dummy; ip link set spare up;"
			     "ip address add " SPARE "/24 dev spare"));
	for (int round = 0; round < 2; round++) {
		expect_success(start("$TEST_ADD_DEVICE spare spare"));
		struct pair pair = connect_pair(SPARE);
		expect_message_passes(pair.client, pair.server);
		ck_assert_str_eq(ibv_get_device_name(pair.client->verbs->device), "spare");
		ck_assert_int_eq(count_devices(), before + 1);

		pid_t removal = start("rdma link delete spare");
		expect_event(pair.client, RDMA_CM_EVENT_DEVICE_REMOVAL);
		destroy_pair(&pair);
		cm_close_idle_devices();
		expect_success(removal);
		ck_assert_int_eq(count_devices(), before);
	}
	expect_success(start("ip link delete spare"));
}
END_TEST

START_TEST(under_the_preload_every_descriptor_is_ours)
{
	int before = count_descriptors(false);

	own_fd_claims_devices = true;
	struct rdma_cm_id *id = new_bound_id(HERE);
	ck_assert(own_fd_is(id->channel->fd) && own_fd_is(id->verbs->cmd_fd) &&
		  own_fd_is(id->verbs->async_fd));
	ck_assert_int_eq(count_descriptors(false), before + 3);
	cm_close_idle_devices();
	ck_assert_int_eq(count_descriptors(true), 3);

	pid_t child = fork();
	if (!child) {
		ck_assert_int_eq(count_descriptors(false), before);
		struct pair pair = connect_pair(HERE);
		ck_assert_ptr_ne(pair.client->verbs, id->verbs);
		expect_message_passes(pair.client, pair.server);
		_exit(0);
	}
	expect_success(child);
	add_qp(id);
	destroy_with_channel(id);
	cm_close_idle_devices();
	ck_assert_int_eq(count_descriptors(true), 0);
	ck_assert_int_eq(count_descriptors(false), before);
}
END_TEST

START_TEST(a_child_that_destroys_an_inherited_id_leaves_the_parent_its_domain)
{
	struct rdma_cm_id *id = new_bound_id(HERE);
	pid_t child = fork();

	if (!child) {
		expect_errno(rdma_destroy_id(id), EACCES);
		_exit(0);
	}
	expect_success(child);
	add_qp(id);
	destroy_with_channel(id);
}
END_TEST

START_TEST(new_credentials_start_afresh)
{
	own_fd_claims_devices = true;
	struct rdma_cm_id *id = new_bound_id(HERE);
	struct rdma_event_channel *channel = id->channel;

	expect_ok(seteuid(NOBODY));
	expect_errno(rdma_destroy_id(id), EACCES);
	rdma_destroy_event_channel(channel);
	cm_close_idle_devices();
	ck_assert_int_eq(own_fd_next(0), -1);
	struct pair pair = connect_pair(HERE);
	expect_message_passes(pair.client, pair.server);
	destroy_pair(&pair);
	expect_ok(seteuid(0));
}
END_TEST

static void expect_silent_refusal(int error)
{
	int errors = memfd_create("errors", 0), saved = dup(STDERR_FILENO), count = -1;

	dup2(errors, STDERR_FILENO);
	ck_assert(!rdma_create_event_channel() && errno == error);
	ck_assert(!rdma_get_devices(&count) && errno == ENODEV && count == 0);
	dup2(saved, STDERR_FILENO);
	ck_assert_int_eq(lseek(errors, 0, SEEK_END), 0);
}

START_TEST(hidden_nodes_are_found_once_they_show)
{
	own_fd_claims_devices = true;
	expect_ok(unshare(CLONE_NEWNS));
	expect_ok(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
	expect_ok(mount("none", "/dev", "tmpfs", 0, NULL));
	expect_silent_refusal(ENODEV);
	expect_ok(umount("/dev"));
	destroy_with_channel(new_bound_id(HERE));
}
END_TEST

START_TEST(too_little_locked_memory_prints_nothing)
{
	own_fd_claims_devices = true;
	expect_ok(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
	expect_ok(seteuid(NOBODY));
	expect_silent_refusal(ENOMEM);
	expect_ok(seteuid(0));
}
END_TEST

START_TEST(netlink_is_not_needed)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = {sizeof(rules) / sizeof(rules[0]), rules};

	own_fd_claims_devices = true;
	expect_ok(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	/* libibverbs knows siw's provider by a number that only netlink tells. */
	const char *kind = getenv("TEST_RDMA_KIND");
	if (kind && strcmp(kind, "siw") == 0) {
		expect_errno(rdma_create_event_channel() ? 0 : -1, ENODEV);
		return;
	}
	struct pair pair = connect_pair(HERE);
	expect_message_passes(pair.client, pair.server);
	destroy_pair(&pair);
}
END_TEST

SUITE_OF("devices", a_list_shares_contexts_and_keeps_the_default_domain,
	 a_device_appears_goes_and_comes_back, under_the_preload_every_descriptor_is_ours,
	 a_child_that_destroys_an_inherited_id_leaves_the_parent_its_domain,
	 new_credentials_start_afresh, hidden_nodes_are_found_once_they_show,
	 too_little_locked_memory_prints_nothing, netlink_is_not_needed)
