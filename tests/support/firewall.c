#include "firewall.h"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* As root of a user namespace, nft keeps its capabilities. */
static bool become_root(void)
{
	unsigned user = geteuid();

	if (unshare(CLONE_NEWUSER))
		return false;
	int fd = open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC);
	return fd >= 0 && dprintf(fd, "0 %u 1", user) > 0 && !close(fd);
}

bool network_enter_own(void)
{
	struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};

	if ((geteuid() && !become_root()) || unshare(CLONE_NEWNET))
		return false;
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	return !ioctl(fd, SIOCSIFFLAGS, &loopback) && !close(fd);
}

bool network_is_the_labs(void)
{
	return getenv("TEST_ON_PEER");
}

static bool nft(char *script)
{
	char *const words[] = {"/usr/sbin/nft", script, NULL};
	pid_t child;
	int status;

	return !posix_spawn(&child, words[0], NULL, NULL, words, (char *const[]){NULL}) &&
	       waitpid(child, &status, 0) == child && !status;
}

bool firewall_drop(unsigned port, unsigned most)
{
	char limit[64] = "", script[512];

	if (most)
		snprintf(limit, sizeof(limit), "numgen inc mod 1000000000 < %u", most);
	snprintf(script, sizeof(script),
		 "table inet losses { chain lose { %s drop; }; chain input {"
		 " type filter hook input priority 0;"
		 " tcp sport %u jump lose; tcp dport %u jump lose; }; }",
		 limit, port, port);
	return nft(script);
}

bool firewall_lift(void)
{
	return nft("add table inet losses; delete table inet losses");
}
