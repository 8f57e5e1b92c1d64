/* rspreload keygen: a new key, which appears whole or not at all. */
#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "command/command.h"
#include "core/rules/key.h"

#define USUAL_KEY SETTINGS_DIR "/key"

void make_settings_dir(void)
{
	char path[] = USUAL_KEY;
	mode_t mask = umask(S_IWGRP | S_IWOTH);

	for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
		*slash = '\0';
		mkdir(path, ACCESSPERMS);
		*slash = '/';
	}
	umask(mask);
}

/* 0 or an error number. link() refuses any name that exists, a dangling link's too. */
static int write_key(const char *path)
{
	uint8_t key[KEY_BYTES];
	char text[KEY_TEXT_BYTES];

	if (getentropy(key, sizeof(key)))
		return errno;
	key_format(key, text);
	FREED char *draft = formatted("%s.XXXXXX", path);
	int fd = mkstemp(draft);
	bool done = fd >= 0 && !fchmod(fd, S_IRUSR | S_IWUSR) && dprintf(fd, "%s", text) > 0 &&
		    !fsync(fd) && !link(draft, path);
	int error = done ? 0 : errno;

	if (fd >= 0) {
		close(fd);
		unlink(draft);
	}
	return error;
}

static int keygen(int argc, char **argv)
{
	take_no_options(argc, argv);
	expect_operands(argc, argv, 0, 1);
	const char *path = argv[optind] ? argv[optind] : USUAL_KEY;

	if (!argv[optind])
		make_settings_dir();
	int error = write_key(path);
	if (error == EEXIST)
		complain("%s exists, and a key is never overwritten; move it away first", path);
	else if (error)
		complain("cannot write %s: %s%s", path, strerror(error),
			 !argv[optind] && geteuid() ? "; run this as root, or name a file" : "");
	else
		say(stdout,
		    "Wrote %s. Copy it to the other hosts, and let only the service's user or "
		    "group read it.",
		    path);
	return error ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command keygen_command = {
	"keygen", "[FILE]", "Write a new key for pairing between hosts",
	"FILE is " USUAL_KEY " by default. It gets mode 600, and is never overwritten.\n", keygen};
