#include "core/status/option.h"

#include <stddef.h>

const char *tcp_only_option_name(unsigned option)
{
#define NAME(name) [OPTION_##name] = #name,
	static const char *const names[] = {TCP_ONLY_OPTIONS(NAME)};
	static const char *const phrases[OPTION_COUNT] = {
		[OPTION_RWF_FLAGS] = "a flag of preadv2 or pwritev2",
		[OPTION_NEGATIVE_TIMEOUT] = "a negative timeout",
		[OPTION_SPLICE] = "splice, or sendfile from a special file",
		[OPTION_DUP2] = "dup2 onto an open descriptor",
		[OPTION_UNKNOWN] = "an option, flag or request that lanes do not carry",
	};

	if (option < OPTION_COUNT && phrases[option])
		return phrases[option];
	return option < OPTION_COUNT ? names[option] : NULL;
}
