/* The options that pass from a listener to its connections, and that single_fd.h can save. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/time.h>

#define USUAL_OPTION_COUNT 14

struct usual_options {
	struct timeval values[USUAL_OPTION_COUNT]; /* the largest of their types */
	socklen_t lengths[USUAL_OPTION_COUNT];	   /* 0 where the socket has no such option */
};

bool option_is_usual(int level, int name);
void usual_options_read(struct usual_options *options, int fd);
void usual_options_write(const struct usual_options *options, int fd);
