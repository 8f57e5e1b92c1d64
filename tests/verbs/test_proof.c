/* What a proof depends on, and the wire's sizes at their limits. None of this needs a device. */
#include "peer/verbs_proof.h"
#include "support/suite.h"

#define FIELD(member) offsetof(struct transcript, member)

static const uint8_t key[KEY_BYTES] = {1}, other_key[KEY_BYTES] = {1, [KEY_BYTES - 1] = 1};

static const struct transcript sample = {
	.key = key,
	.offer = {.port = 40000},
	.claim = {.port = 6379},
	.ends = {.active.queue_pair = 17, .passive.queue_pair = 18},
	.claim_nonce = {2},
	.offer_nonce = {3},
};

static const struct {
	size_t offset;
	bool in_ticket;
} fields[] = {
	{FIELD(offer.host), true},
	{FIELD(offer.port), true},
	{FIELD(claim.host), true},
	{FIELD(claim.port), true},
	{FIELD(ends.active.gid), true},
	{FIELD(ends.active.queue_pair), true},
	{FIELD(ends.active.hello[WIRE_HELLO_BYTES - 1]), true},
	{FIELD(ends.passive.gid), true},
	{FIELD(claim_nonce[CLAIM_NONCE_BYTES - 1]), true},
	{FIELD(ends.passive.queue_pair), false},
	{FIELD(ends.passive.hello[WIRE_HELLO_BYTES - 1]), false},
	{FIELD(offer_nonce[OFFER_NONCE_BYTES - 1]), false},
	{FIELD(others.hosts[ADDRESS_COUNT - 1]), false},
};

struct messages {
	uint8_t claim[VERBS_REQUEST_EXTRA_BYTES], reply[VERBS_REPLY_EXTRA_BYTES];
	uint8_t greeting[PROOF_BYTES];
};

static struct messages messages_for(const struct transcript *transcript)
{
	struct messages messages;

	proof_write_claim(transcript, messages.claim);
	proof_write_reply(transcript, messages.reply);
	proof_write_greeting(transcript, messages.greeting);
	return messages;
}

static const uint8_t *proof_in(const struct messages *messages)
{
	return messages->reply + sizeof(messages->reply) - PROOF_BYTES;
}

START_TEST(every_part_of_the_transcript_counts)
{
	struct transcript changed = sample;

	((uint8_t *)&changed)[fields[_i].offset] ^= 1;
	struct messages before = messages_for(&sample), after = messages_for(&changed);
	size_t ticket = 1 + CLAIM_NONCE_BYTES;
	ck_assert_int_eq(memcmp(before.claim + ticket, after.claim + ticket,
				sizeof(after.claim) - ticket) != 0,
			 fields[_i].in_ticket);
	ck_assert_mem_ne(proof_in(&before), proof_in(&after), PROOF_BYTES);
	ck_assert_int_eq(proof_check_greeting(&changed, before.greeting), REASON_WRONG_KEY);
}

START_TEST(only_the_same_key_is_accepted)
{
	struct messages messages = messages_for(&sample);
	struct transcript reader = sample;
	enum reason expected = _i ? REASON_WRONG_KEY : REASON_NONE;

	reader.key = _i ? other_key : key;
	reader.claim_nonce[0] = reader.offer_nonce[0] = 0;
	ck_assert_int_eq(proof_check_claim(&reader, messages.claim), expected);
	ck_assert_int_eq(proof_check_reply(&reader, messages.reply), expected);
	ck_assert_int_eq(proof_check_greeting(&reader, messages.greeting), expected);
}

START_TEST(a_proof_cannot_be_reflected)
{
	struct messages messages = messages_for(&sample);

	ck_assert_int_eq(proof_check_greeting(&sample, proof_in(&messages)), REASON_WRONG_KEY);
}

START_TEST(another_version_is_named)
{
	struct messages messages = messages_for(&sample);
	struct transcript reader = sample;

	messages.claim[0] = messages.reply[0] = 1;
	ck_assert_int_eq(proof_check_claim(&reader, messages.claim), REASON_PEER_VERSION);
	ck_assert_int_eq(proof_check_reply(&reader, messages.reply), REASON_PEER_VERSION);
}

START_TEST(a_preference_holds_only_as_it_was_written)
{
	uint8_t refusal[PREFERENCE_BYTES];
	struct class_preference preference;

	proof_write_preference(&sample, (struct class_preference){CLASS_OF_RULE, 104}, refusal);
	ck_assert(proof_check_preference(&sample, refusal, &preference));
	ck_assert(preference.source == CLASS_OF_RULE && preference.value == 104);
	refusal[_i] ^= 1;
	ck_assert(!proof_check_preference(&sample, refusal, &preference));
}

START_TEST(mapping_counts_round_down)
{
	const uint32_t cases[][2] = {{0, 0},	 {127, 127}, {128, 128},     {255, 128},
				     {256, 256}, {767, 512}, {32512, 32512}, {UINT32_MAX, 32512}};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		ck_assert_uint_eq(wire_round_mappings(cases[i][0]), cases[i][1]);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("verbs messages");
	TCase *all = tcase_create("all");

	tcase_add_loop_test(all, every_part_of_the_transcript_counts, 0, ARRAY_SIZE(fields));
	tcase_add_loop_test(all, only_the_same_key_is_accepted, 0, 2);
	tcase_add_test(all, a_proof_cannot_be_reflected);
	tcase_add_test(all, another_version_is_named);
	tcase_add_loop_test(all, a_preference_holds_only_as_it_was_written, 0, PREFERENCE_BYTES);
	tcase_add_test(all, mapping_counts_round_down);
	suite_add_tcase(suite, all);
	return suite;
}
