#include "core/status/option.h"

#include <stddef.h>

const char *tcp_only_option_name(unsigned option)
{
#define NAME(name) [OPTION_##name] = #name,
	static const char *const names[] = {TCP_ONLY_OPTIONS(NAME)};

	if (option == OPTION_RWF_FLAGS)
		return "a flag of preadv2 or pwritev2";
	if (option == OPTION_NEGATIVE_TIMEOUT)
		return "a negative timeout";
	return option < OPTION_COUNT ? names[option] : NULL;
}
