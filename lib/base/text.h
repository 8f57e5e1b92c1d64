/* The small text files in which the kernel shows its settings. */
#pragma once

#include <stddef.h>

/* Reads what fits, and ends it with a NUL. An unreadable file reads as empty. Returns `text`. */
char *text_file_read(const char *path, char *text, size_t size);

/* The number with which the file starts, or `otherwise`. */
long text_file_number(const char *path, long otherwise);
