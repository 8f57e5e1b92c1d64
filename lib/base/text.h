/*
 * The small files and the folders in which the kernel shows its state. None of this allocates, and
 * our thread opens them in its private table.
 */
#pragma once

#include <stddef.h>

/* Reads what fits, and ends it with a NUL. An unreadable file reads as empty. Returns `text`. */
char *text_file_read(const char *path, char *text, size_t size);

/* The number with which the file starts, or `otherwise`. */
long text_file_number(const char *path, long otherwise);

/*
 * Visits each line, without its end; of one over 4 KiB, the last part. The visitor must not use the
 * program's descriptors: see private_table.h.
 */
void text_file_lines(const char *path, void (*visit)(const char *line, void *context),
		     void *context);

/* `folder` is a descriptor for calls such as readlinkat(). Other than 0 ends the listing. */
typedef int folder_visitor(int folder, const char *name, void *context);

/*
 * Visits each name that does not start with a dot. Returns the visitor's last result, or a negative
 * error number. The visitor must not use the program's descriptors: see private_table.h.
 */
int folder_list(const char *path, folder_visitor *visit, void *context);
