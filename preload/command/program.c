#include "command/program.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "command/command.h"

#define PRELOAD_FILE "librspreload.so"
#define SCRIPT_DEPTH 4
#define SHEBANG_BYTES 256

/* By the way from this command's folder, which holds if the whole tree is moved. */
char *find_preload(void)
{
	FREED char *folder = realpath("/proc/self/exe", NULL);

	if (!folder)
		return realpath(PRELOAD_DIR "/" PRELOAD_FILE, NULL);
	*strrchr(folder, '/') = '\0';
	bool is_in_build = strcmp(basename(folder), "command") == 0;
	FREED char *path =
		formatted("%s/%s/" PRELOAD_FILE, folder, is_in_build ? ".." : WAY_TO_PRELOAD);
	return realpath(path, NULL);
}

char *preload_for_any_class(const char *preload)
{
	return formatted("%.*s$LIB/" PRELOAD_FILE, (int)(basename(preload) - preload), preload);
}

static bool is_program(const char *path)
{
	struct stat file;

	return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

static char *search_path(const char *name)
{
	const char *entry = setting("PATH", "/bin:/usr/bin");

	if (strchr(name, '/'))
		return formatted("%s", name);
	for (const char *end;; entry = end + 1) {
		end = strchrnul(entry, ':');
		char *path = formatted("%.*s%s%s", (int)(end - entry), entry,
				       end > entry ? "/" : "", name);

		if (is_program(path))
			return path;
		free(path);
		if (!*end)
			return NULL;
	}
}

static bool read_at(int fd, void *to, size_t size, uint64_t offset)
{
	return pread(fd, to, size, (off_t)offset) == (ssize_t)size;
}

static bool has_go_section(int fd, const Elf64_Ehdr *elf)
{
	Elf64_Shdr names, section;

	if (!read_at(fd, &names, sizeof(names), elf->e_shoff + elf->e_shstrndx * sizeof(names)))
		return false;
	for (size_t i = 0; i < elf->e_shnum; i++) {
		char name[sizeof(".note.go.buildid")] = "";

		if (!read_at(fd, &section, sizeof(section), elf->e_shoff + i * sizeof(section)) ||
		    pread(fd, name, sizeof(name) - 1, (off_t)(names.sh_offset + section.sh_name)) <
			    0)
			return false;
		if (strcmp(name, ".note.go.buildid") == 0 || strcmp(name, ".go.buildinfo") == 0)
			return true;
	}
	return false;
}

static const char *elf_obstacle(int fd)
{
	Elf64_Ehdr elf;
	Elf64_Phdr segment;

	if (!read_at(fd, &elf, sizeof(elf), 0) || memcmp(elf.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (elf.e_ident[EI_CLASS] != ELFCLASS64)
		return OTHER_CLASS;
	if (has_go_section(fd, &elf))
		return "is a Go program, which makes its system calls without libc";
	for (size_t i = 0; i < elf.e_phnum; i++)
		if (read_at(fd, &segment, sizeof(segment), elf.e_phoff + i * sizeof(segment)) &&
		    segment.p_type == PT_INTERP)
			return NULL;
	return "is statically linked";
}

static const char *privilege_obstacle(const char *path)
{
	struct stat file;

	if (stat(path, &file))
		return NULL;
	if (file.st_mode & S_ISUID && file.st_uid != getuid())
		return "is set-uid, and the loader ignores LD_PRELOAD there";
	if (file.st_mode & S_ISGID && file.st_gid != getgid())
		return "is set-gid, and the loader ignores LD_PRELOAD there";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities, and the loader ignores LD_PRELOAD there";
	return NULL;
}

/* The interpreter that a script names, or NULL. */
static char *interpreter_of(int fd)
{
	char line[SHEBANG_BYTES + 1] = "";

	if (pread(fd, line, SHEBANG_BYTES, 0) < 2 || strncmp(line, "#!", 2) != 0)
		return NULL;
	const char *name = line + 2 + strspn(line + 2, " \t");
	return formatted("%.*s", (int)strcspn(name, " \t\n"), name);
}

const char *program_obstacle(const char *name)
{
	char *path = search_path(name);
	const char *obstacle = NULL;

	for (int depth = 0; path && depth <= SCRIPT_DEPTH && is_program(path); depth++) {
		int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
		char *interpreter = fd < 0 ? NULL : interpreter_of(fd);

		if (!interpreter)
			obstacle = privilege_obstacle(path);
		if (fd >= 0) {
			if (!interpreter && !obstacle)
				obstacle = elf_obstacle(fd);
			close(fd);
		}
		free(path);
		path = interpreter;
	}
	free(path);
	return obstacle;
}
