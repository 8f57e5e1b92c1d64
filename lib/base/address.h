/* An IP address and port in one comparable form. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

struct address {
	struct in6_addr host; /* IPv4 is held in its mapped form */
	uint32_t scope;
	uint16_t port; /* host order */
};

union socket_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

#define ADDRESS_TEXT_BYTES (INET6_ADDRSTRLEN + sizeof("[]:65535"))

/* False if `from` is short or of another family. */
bool address_from_socket(struct address *address, const struct sockaddr *from, socklen_t length);

/* In the address's own family. Returns the length. */
socklen_t address_to_socket(const struct address *address, union socket_address *to);

/* A host as packets carry it: 4 bytes for IPv4, and else 16. The second returns that size. */
struct address address_from_host(const void *host, bool v4);
size_t address_to_host(const struct address *address, void *host);

bool address_of_local_end(struct address *address, int fd);
bool address_of_peer(struct address *address, int fd);

/* The class that the socket's packets have, without the ECN bits, which are TCP's own. */
uint8_t socket_traffic_class(int fd);

bool address_is_v4(const struct address *address);
bool address_is_wildcard(const struct address *address);
bool address_is_loopback(const struct address *address);
bool address_same_host(const struct address *a, const struct address *b);

/* "192.0.2.1:80" or "[::1]:80". Returns `text`. */
const char *address_format(const struct address *address, char text[ADDRESS_TEXT_BYTES]);
