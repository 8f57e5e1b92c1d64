#include "core/rules/network.h"

#include <arpa/inet.h>
#include <limits.h>
#include <string.h>

#include "core/rules/text.h"

#define V4_BITS 32
#define V6_BITS 128
#define MAPPED_BITS (V6_BITS - V4_BITS)

/* Takes the brackets out of [host], [host/8] and [host]/8. */
static bool strip_brackets(char *text)
{
	char *close = strchr(text, ']');

	if (text[0] != '[')
		return !close;
	if (!close || (close[1] && close[1] != '/'))
		return false;
	memmove(close, close + 1, strlen(close));
	memmove(text, text + 1, strlen(text));
	return true;
}

const char *network_parse(struct network *network, const char *text)
{
	char host[INET6_ADDRSTRLEN + sizeof("[/128]")];

	*network = (struct network){.families = NETWORK_ANY};
	if (strcmp(text, "*") == 0)
		return NULL;
	if (strlen(text) >= sizeof(host))
		return "it is too long";
	memcpy(host, text, strlen(text) + 1);
	if (!strip_brackets(host))
		return "its brackets are out of place";

	char *prefix = host;
	strsep(&prefix, "/");
	struct in6_addr *bits = &network->host;
	bool dotted = inet_pton(AF_INET, host, &bits->s6_addr32[3]) == 1;
	bool unspecified = dotted && !bits->s6_addr32[3];
	if (dotted)
		bits->s6_addr32[2] = htonl(0xffff);
	else if (inet_pton(AF_INET6, host, bits) != 1)
		return "it is not a numeric IPv4 or IPv6 address";
	else if (!prefix && IN6_IS_ADDR_UNSPECIFIED(bits))
		return NULL;

	/* No connection has the address 0.0.0.0, so it means what it means to bind(). */
	uint64_t length = dotted ? (unspecified ? 0 : V4_BITS) : V6_BITS;
	if (prefix) {
		const char *rest = word_number(prefix, dotted ? V4_BITS : V6_BITS, &length);

		if (!rest || *rest)
			return dotted ? "its prefix length is not from 0 to 32"
				      : "its prefix length is not from 0 to 128";
	}
	if (dotted)
		length += MAPPED_BITS;
	bool v4 = IN6_IS_ADDR_V4MAPPED(bits) && length >= MAPPED_BITS;
	network->families = v4 ? NETWORK_V4 : NETWORK_V6;
	network->prefix = v4 && length == MAPPED_BITS ? 0 : (uint8_t)length;
	return NULL;
}

static bool shares_prefix(const struct network *network, const struct in6_addr *host)
{
	unsigned whole = network->prefix / CHAR_BIT, spare = network->prefix % CHAR_BIT;
	const uint8_t *a = network->host.s6_addr, *b = host->s6_addr;

	return (!whole || memcmp(a, b, whole) == 0) &&
	       (!spare || !((a[whole] ^ b[whole]) >> (CHAR_BIT - spare)));
}

bool network_has(const struct network *network, const struct address *address)
{
	return network->families == NETWORK_ANY ||
	       (network->families & (address_is_v4(address) ? NETWORK_V4 : NETWORK_V6) &&
		shares_prefix(network, &address->host));
}

bool network_covers(const struct network *outer, const struct network *inner)
{
	return !(inner->families & ~outer->families) && outer->prefix <= inner->prefix &&
	       shares_prefix(outer, &inner->host);
}
