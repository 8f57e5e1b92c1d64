/*
 * Spares `check` the comparison of every pair of rules. Each port range, address, program and peer
 * has a key: the bytes with which all that it matches begins. Two can match the same thing only if
 * one's key begins the other's, and bit sets answer that for 64 rules at a time.
 */
#include "command/check.h"

#define LONGEST_KEY 48
/* Stands for the byte at each position from a key's end on. */
#define ENDED (UINT8_MAX + 1)
#define WORD_RULES 64

enum part {
	PORTS,
	ADDRESS,
	PROGRAMS,
	PEERS,
	PARTS,
};

struct key {
	const uint8_t *bytes;
	size_t length;
};

typedef ARRAY_OF(struct key) key_list;

static size_t word_count; /* of each set of rules */
static uint64_t *sets, *not_tcp;

/* The rules that have a key with this byte at this position. */
static uint64_t *set_of(enum part part, size_t at, unsigned byte)
{
	return sets + ((at * PARTS + part) * (ENDED + 1) + byte) * word_count;
}

static struct key port_key(struct port_range range)
{
	const char *first = formatted("%05u", range.first), *last = formatted("%05u", range.last);
	size_t length = 0;

	while (first[length] && first[length] == last[length])
		length++;
	return (struct key){(const uint8_t *)first, length};
}

static struct key network_key(const struct network *network)
{
	return (struct key){network->host.s6_addr, network->prefix / CHAR_BIT};
}

static struct key glob_key(const char *glob)
{
	return (struct key){(const uint8_t *)glob, MIN(strcspn(glob, "*?[\\"), LONGEST_KEY)};
}

static key_list keys_of(const struct rule *rule, enum part part)
{
	key_list keys = {0};

	for (size_t i = 0; part == PORTS && i < rule->port_count; i++)
		APPEND(keys, port_key(rule->ports[i]));
	if (part == ADDRESS)
		APPEND(keys, network_key(&rule->network));
	for (size_t i = 0; part == PROGRAMS && i < rule->program_count; i++)
		APPEND(keys, glob_key(rule->programs[i]));
	for (size_t i = 0; part == PEERS && i < rule->peer_count; i++)
		APPEND(keys, network_key(&rule->peers[i]));
	if (!keys.count)
		APPEND(keys, (struct key){0});
	return keys;
}

void index_rules(const struct rules *rules)
{
	word_count = howmany(rules->count, WORD_RULES);
	sets = zeroed(word_count * (LONGEST_KEY + 1) * PARTS * (ENDED + 1), sizeof(*sets));
	not_tcp = zeroed(word_count, sizeof(*not_tcp));
	for (size_t number = 0; number < rules->count; number++) {
		RELEASED size_t mark = memory_mark();
		size_t word = number / WORD_RULES;
		uint64_t bit = UINT64_C(1) << number % WORD_RULES;

		not_tcp[word] |= rules->list[number].route.action == RULE_TCP ? 0 : bit;
		for (enum part part = 0; part < PARTS; part++) {
			key_list keys = keys_of(&rules->list[number], part);

			entries_each(key, keys)
				for (size_t at = 0; at <= LONGEST_KEY; at++)
					set_of(part, at,
					       at < key->length ? key->bytes[at] : ENDED)[word] |=
						bit;
		}
	}
}

/* Keeps the rules that may meet one of the keys, or cover one. Returns whether any is left. */
static bool sift(uint64_t *rules, enum part part, key_list keys, bool must_cover)
{
	bool has_any = false;

	for (size_t word = 0; word < word_count; word++) {
		uint64_t found = 0;

		if (!rules[word])
			continue;
		entries_each(key, keys) {
			uint64_t left = rules[word];

			if (must_cover)
				left &= set_of(part, key->length, ENDED)[word];
			for (size_t at = key->length; left && at--;)
				left &= set_of(part, at, key->bytes[at])[word] |
					set_of(part, at, ENDED)[word];
			found |= left;
		}
		rules[word] = found;
		has_any |= found != 0;
	}
	return has_any;
}

/* Spares a wide range the adding up of thousands of single ports. */
static bool may_take_port(const uint64_t *rivals, uint16_t port)
{
	uint64_t *copy =
		memcpy(zeroed(word_count, sizeof(*copy)), rivals, word_count * sizeof(*copy));
	struct key key = port_key((struct port_range){port, port});

	return sift(copy, PORTS, (key_list){&key, 1}, true);
}

const uint64_t *find_rivals(const struct rules *rules, const struct rule *rule, enum rivalry kind)
{
	size_t number = (size_t)(rule - rules->list), own_word = number / WORD_RULES;
	uint64_t *rivals = zeroed(word_count, sizeof(*rivals));
	uint64_t own_bit = UINT64_C(1) << number % WORD_RULES;

	for (size_t word = 0; word <= own_word; word++)
		rivals[word] = kind == MAY_SHADOW ? UINT64_MAX : not_tcp[word];
	rivals[own_word] &= own_bit - 1;
	for (enum part part = 0; part < PARTS; part++) {
		key_list keys = keys_of(rule, part);

		/* For connect, the address is the peer. */
		if (kind == MAY_SHADOW && part == PEERS)
			APPEND(keys, network_key(&rule->network));
		/* Several rules may take a range of ports between them. */
		sift(rivals, part, keys, kind == MAY_SHADOW && part != PORTS);
	}
	if (kind == MAY_SHADOW && !may_take_port(rivals, rule->ports->last))
		memset(rivals, 0, word_count * sizeof(*rivals));
	rivals[own_word] |= own_bit;
	return rivals;
}

const struct rule *next_rival(const struct rule *first, const uint64_t *rivals,
			      const struct rule *from)
{
	size_t number = (size_t)(from - first);
	uint64_t rest;

	while (!(rest = rivals[number / WORD_RULES] >> number % WORD_RULES))
		number += WORD_RULES - number % WORD_RULES;
	return first + number + __builtin_ctzll(rest);
}
