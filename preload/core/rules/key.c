#include "core/rules/key.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAKE_ONE "make one with `rspreload keygen FILE`, and copy it to the other hosts"

void key_format(const uint8_t key[KEY_BYTES], char text[KEY_TEXT_BYTES])
{
	text = stpcpy(text, KEY_VERSION_TAG " ");
	for (size_t i = 0; i < KEY_BYTES; i++)
		text += sprintf(text, "%02x", key[i]);
	stpcpy(text, "\n");
}

static bool decode(uint8_t key[KEY_BYTES], const char *word)
{
	size_t digits = strspn(word, DECIMAL_DIGITS "abcdefABCDEF");

	for (size_t i = 0; i < KEY_BYTES && 2 * i < digits; i++)
		key[i] = (uint8_t)strtoul((char[]){word[2 * i], word[2 * i + 1], '\0'}, NULL, 16);
	return digits == 2 * (size_t)KEY_BYTES && !word[digits];
}

static const char *parse(uint8_t key[KEY_BYTES], struct lines *lines)
{
	static const uint8_t zeros[KEY_BYTES];

	if (!lines_next(lines) || !lines->count ||
	    strncasecmp(lines->words[0], KEY_TAG, strlen(KEY_TAG)) != 0)
		return "it is not a key file";
	if (strcasecmp(lines->words[0], KEY_VERSION_TAG) != 0)
		return "its format is of another version";
	if (lines->count != 2 || !decode(key, lines->words[1]) || lines_next(lines))
		return "it is damaged";
	/* That is what key=none stands for, so anyone could prove it. */
	return memcmp(key, zeros, KEY_BYTES) == 0 ? "it is all zeros" : NULL;
}

struct key_flaw key_read(struct files *files, uint8_t key[KEY_BYTES], const char *path)
{
	struct bundle_entry file;
	struct key_flaw flaw = {.hint = MAKE_ONE};
	int error = files_read(files, &file, path, true);

	if (error) {
		flaw.cause = text_error(error);
		flaw.error = error;
		if (error == -EACCES)
			flaw.hint = "give it the service's group and mode 640";
	} else if (file.head.mode & (S_IROTH | S_IWOTH)) {
		flaw.cause = file.head.mode & S_IROTH ? "everyone can read it"
						      : "everyone can change it";
		flaw.hint = "run `chmod o-rw` on it, or replace it if others may have seen it";
	} else {
		lines_start(&files->lines, file.bytes, file.head.size);
		flaw.cause = parse(key, &files->lines);
		explicit_bzero(&files->lines, sizeof(files->lines));
		if (flaw.cause)
			explicit_bzero(key, KEY_BYTES);
	}
	return flaw;
}
