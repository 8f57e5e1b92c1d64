#pragma once

/* Call just before libc closes `fd` out of our sight. Keeps errno. */
void forget_descriptor(int fd);

/* pidfd_getfd(), which an older libc does not declare. */
int pidfd_getfd_of_program(int process, int fd, unsigned flags);

/* close_range(), which an older libc does not declare. */
int close_range_of_program(unsigned first, unsigned last, int flags);
