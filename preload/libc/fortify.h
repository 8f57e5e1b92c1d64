/* For the forms of the calls that _FORTIFY_SOURCE makes programs use. */
#pragma once

#include <stddef.h>

#include "base/sys.h"

/* libc's own report of an overflow, which is what the program asked for. */
_Noreturn void report_overflow(void) __asm__("__chk_fail");

static inline void check_fits(size_t wanted, size_t available)
{
	if (unlikely(wanted > available))
		report_overflow();
}
