/* A key file is one line: "rspreload-key-1", a space, and 64 hexadecimal digits. */
#pragma once

#include "core/rules/files.h"
#include "core/rules/rules.h"

#define KEY_TAG "rspreload-key-"
#define KEY_VERSION_TAG KEY_TAG "1"
#define KEY_TEXT_BYTES (sizeof(KEY_VERSION_TAG " \n") + 2 * (size_t)KEY_BYTES)

struct key_flaw {
	const char *cause; /* NULL if the key is good */
	const char *hint;
	int error; /* of reading the file */
};

struct key_flaw key_read(struct files *files, uint8_t key[KEY_BYTES], const char *path);
void key_format(const uint8_t key[KEY_BYTES], char text[KEY_TEXT_BYTES]);
