/* rspreload keygen: a new key, which appears whole or not at all. */
#include <sys/random.h>

#include "command/rules.h"
#include "core/rules/key.h"

#define USUAL_KEY SETTINGS_DIR "/key"

/* 0 or an error number. link() refuses any name that exists, a dangling link's too. */
static int write_key(const char *path)
{
	uint8_t key[KEY_BYTES];
	char text[KEY_TEXT_BYTES];

	if (getentropy(key, sizeof(key)))
		return errno;
	key_format(key, text);
	char *draft = formatted("%s.XXXXXX", path);
	CLOSED int fd = mkstemp(draft);
	bool done = fd >= 0 && !fchmod(fd, S_IRUSR | S_IWUSR) && dprintf(fd, "%s", text) > 0 &&
		    !fsync(fd) && !link(draft, path);
	int error = done ? 0 : errno;

	if (fd >= 0)
		unlink(draft);
	return error;
}

static int keygen(void)
{
	const char *named = operands(0, 1)[0], *path = named ?: USUAL_KEY;

	if (!named)
		make_settings_dir();
	int error = write_key(path);
	if (error == EEXIST)
		fail("%s exists, and a key is never overwritten; move it away first", path);
	if (error)
		fail("cannot write %s: %s%s", path, strerror(error),
		     !named && geteuid() ? "; run this as root, or name a file" : "");
	say(stdout,
	    "Wrote %s. Copy it to the other hosts, and let only the service's user or group read "
	    "it.",
	    path);
	return EXIT_SUCCESS;
}

const struct command keygen_command = {
	"keygen", "[FILE]", "Write a new key for pairing between hosts",
	"FILE is " USUAL_KEY " by default. It gets mode 600, and is never overwritten.\n",
	.run = keygen};
