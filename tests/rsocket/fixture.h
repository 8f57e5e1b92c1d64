/*
 * The tests run over shared memory, or with RSPRELOAD_VIA=verbs over the device. Built with
 * ON_KERNEL, they run on the kernel's sockets, which shows that what they expect is what TCP does.
 */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/suite.h"

#ifdef ON_KERNEL
#include "on_kernel.h"
#endif

#include <fcntl.h>

/* Milliseconds after which something that must happen has not. */
#define PATIENCE 20000

#define assert_fails(call, error)                                                                  \
	do {                                                                                       \
		errno = 0;                                                                         \
		long result_ = (long)(call);                                                       \
		int errno_ = errno;                                                                \
		ck_assert_int_eq(result_, -1);                                                     \
		ck_assert_int_eq(errno_, error);                                                   \
	} while (0)

#define assert_ok(call) ck_assert_msg((call) == 0, "%s: %s", #call, strerror(errno))

struct place {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t length;
};

struct pair {
	int client, server;
};

bool on_verbs(void);
bool on_iwarp(void);

/* Packets that the devices have sent. */
long device_packets(void);
void assert_device_sends(long since, long packets);

struct place place_at(const char *host, int port);

/* This host's address for the transport under test, with port 0. */
struct place here(int family);
struct place name_of(int fd);
int port_of(struct place place);

int bound_socket(int type, struct place place);
int listener_at(struct place place);
int client_of(struct place place);
struct pair connected_pair(void);

int get_number(int fd, int level, int name);
void set_number(int fd, int level, int name, int value);

int events_now(int fd);
void await(int fd, int events);
void expect_text(int fd, const char *text);
void send_text(int fd, const char *text);
void fill_pattern(unsigned char *bytes, size_t size, size_t position);

/* Sends without waiting until no more is taken. Returns how much was. */
size_t fill_up(int fd);
void expect_exit(pid_t child, int status);

TCase *add_case(Suite *suite, const char *name);
void add_stream_tests(Suite *suite);
void add_connection_tests(Suite *suite);
void add_waiting_tests(Suite *suite);
void add_datagram_tests(Suite *suite);
void add_extension_tests(Suite *suite);
void add_trust_tests(Suite *suite);
