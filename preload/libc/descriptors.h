#pragma once

/* close_range(), which an older libc does not declare. */
int close_range_of_program(unsigned first, unsigned last, int flags);
