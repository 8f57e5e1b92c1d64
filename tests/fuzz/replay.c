/* Stands in for libFuzzer, under any compiler: runs a target once on each file of a folder. */
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
__attribute__((weak)) int LLVMFuzzerInitialize(int *argc, char ***argv);

static void replay(int folder, const char *name)
{
	struct stat file;
	int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || fstat(fd, &file))
		err(EXIT_FAILURE, "%s", name);
	/* Of the exact size, so that a sanitizer sees a read past the end. */
	uint8_t *data = malloc(file.st_size);

	if (read(fd, data, file.st_size) != file.st_size)
		err(EXIT_FAILURE, "%s", name);
	close(fd);
	fprintf(stderr, "%s\n", name);
	LLVMFuzzerTestOneInput(data, file.st_size);
	free(data);
}

int main(int argc, char **argv)
{
	unsigned int inputs = 0;

	if (LLVMFuzzerInitialize)
		LLVMFuzzerInitialize(&argc, &argv);
	if (argc != 2)
		errx(EXIT_FAILURE, "which folder?");
	DIR *folder = opendir(argv[1]);

	if (!folder)
		err(EXIT_FAILURE, "%s", argv[1]);
	for (struct dirent *entry; (entry = readdir(folder));) {
		if (entry->d_name[0] != '.') {
			replay(dirfd(folder), entry->d_name);
			inputs++;
		}
	}
	closedir(folder);
	if (!inputs)
		errx(EXIT_FAILURE, "%s is empty", argv[1]);
	return EXIT_SUCCESS;
}
