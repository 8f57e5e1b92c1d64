#include "draw.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define SHORT_TIMEOUT 1

static unsigned short random_state[3];

void seed_step(uint64_t seed, int step)
{
	uint64_t mixed = (seed * 1000 + step) * UINT64_C(0x9e3779b97f4a7c15);

	mixed = (mixed ^ mixed >> 31) * UINT64_C(0xbf58476d1ce4e5b9) >> 16;
	memcpy(random_state, &mixed, sizeof(random_state));
}

int below(int limit)
{
	return (int)(erand48(random_state) * limit);
}

bool one_in(int count)
{
	return !below(count);
}

int draw_size(int most)
{
	int power = 1 << below(21);
	int size = one_in(3) ? power - 1 + below(3) : 1 + below(power);

	return size < most ? size : most;
}

struct request draw(enum call call)
{
	return (struct request){.call = call, .variant = below(INT32_MAX)};
}

struct request draw_with(enum call call, int value)
{
	struct request request = draw(call);

	request.value = value;
	return request;
}

struct request draw_transfer(enum call call, int size, uint32_t flags)
{
	struct request request = draw(call);

	request.form = flags ? FORM_PLAIN + below(FORM_COUNT - FORM_PLAIN) : below(FORM_COUNT);
	request.flags = flags;
	request.size = size;
	request.timeout = one_in(3) ? SHORT_TIMEOUT : 0;
	return request;
}

uint32_t draw_events(void)
{
	return (one_in(4) ? 0 : POLLIN) | (one_in(2) ? POLLOUT : 0) | (one_in(2) ? POLLRDHUP : 0) |
	       (one_in(4) ? POLLPRI : 0);
}
