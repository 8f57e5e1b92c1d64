#include "core/sandbox/filter.h"

#include <stdbool.h>
#include <string.h>

#define SHIFT_MASK 31

struct registers {
	uint32_t a, x, memory[BPF_MEMWORDS];
};

static uint32_t load(const struct sock_filter *step, const struct registers *registers,
		     const struct seccomp_data *call)
{
	uint32_t word = 0;

	switch (BPF_MODE(step->code)) {
	case BPF_ABS:
		if (step->k <= sizeof(*call) - sizeof(word))
			memcpy(&word, (const char *)call + step->k, sizeof(word));
		return word;
	case BPF_MEM:
		return registers->memory[step->k % BPF_MEMWORDS];
	case BPF_LEN:
		return sizeof(*call);
	default:
		return step->k;
	}
}

static uint32_t compute(unsigned operation, uint32_t a, uint32_t b)
{
	switch (operation) {
	case BPF_ADD:
		return a + b;
	case BPF_SUB:
		return a - b;
	case BPF_MUL:
		return a * b;
	case BPF_DIV:
		return b ? a / b : 0;
	case BPF_OR:
		return a | b;
	case BPF_AND:
		return a & b;
	case BPF_XOR:
		return a ^ b;
	case BPF_LSH:
		return a << (b & SHIFT_MASK);
	case BPF_RSH:
		return a >> (b & SHIFT_MASK);
	default:
		return -a;
	}
}

static uint32_t steps_to_skip(const struct sock_filter *step, uint32_t a, uint32_t b)
{
	unsigned test = BPF_OP(step->code);
	bool holds = test == BPF_JEQ   ? a == b
		     : test == BPF_JGT ? a > b
		     : test == BPF_JGE ? a >= b
				       : a & b;

	if (test == BPF_JA)
		return step->k;
	return holds ? step->jt : step->jf;
}

uint32_t filter_decide(const struct sock_fprog *filter, const struct seccomp_data *call)
{
	struct registers r = {0};

	for (size_t at = 0; at < filter->len; at++) {
		const struct sock_filter *step = &filter->filter[at];
		uint32_t operand = BPF_SRC(step->code) == BPF_X ? r.x : step->k;

		switch (BPF_CLASS(step->code)) {
		case BPF_LD:
			r.a = load(step, &r, call);
			break;
		case BPF_LDX:
			r.x = load(step, &r, call);
			break;
		case BPF_ST:
			r.memory[step->k % BPF_MEMWORDS] = r.a;
			break;
		case BPF_STX:
			r.memory[step->k % BPF_MEMWORDS] = r.x;
			break;
		case BPF_ALU:
			r.a = compute(BPF_OP(step->code), r.a, operand);
			break;
		case BPF_JMP:
			at += steps_to_skip(step, r.a, operand);
			break;
		case BPF_RET:
			return BPF_RVAL(step->code) == BPF_A ? r.a : step->k;
		default:
			if (BPF_MISCOP(step->code) == BPF_TAX)
				r.x = r.a;
			else
				r.a = r.x;
		}
	}
	return SECCOMP_RET_ALLOW;
}
