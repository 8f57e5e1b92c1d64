#include "command/program.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process.h"
#include "go/plan.h"

#define PRELOAD_FILE "librspreload.so"
#define MUSL_LINKER "/lib/ld-musl-"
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

char *beside_preload(const char *name)
{
	FREED char *preload = find_preload();

	return preload ? formatted("%.*s%s", (int)(basename(preload) - preload), preload, name)
		       : formatted("%s/%s", PRELOAD_DIR, name);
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

static const char *libc_obstacle(int fd, const Elf64_Phdr *interpreter)
{
	char name[sizeof(MUSL_LINKER) - 1];
	FREED char *library = beside_preload("librspreload-musl.so");
	bool is_musl = read_at(fd, name, sizeof(name), interpreter->p_offset) &&
		       memcmp(name, MUSL_LINKER, sizeof(name)) == 0;

	return is_musl && access(library, R_OK) ? NO_MUSL_LIBRARY : NULL;
}

static const char *elf_obstacle(int fd, const char *path)
{
	struct go_plan go;
	Elf64_Ehdr elf;
	Elf64_Phdr segment;

	if (!read_at(fd, &elf, sizeof(elf), 0) || memcmp(elf.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (elf.e_ident[EI_CLASS] != ELFCLASS64)
		return OTHER_CLASS;
	const char *unknown = go_plan_read(&go, path);
	if (go.is_go)
		return unknown ?: GO_UNASKED;
	for (size_t i = 0; i < elf.e_phnum; i++)
		if (read_at(fd, &segment, sizeof(segment), elf.e_phoff + i * sizeof(segment)) &&
		    segment.p_type == PT_INTERP)
			return libc_obstacle(fd, &segment);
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
				obstacle = elf_obstacle(fd, path);
			close(fd);
		}
		free(path);
		path = interpreter;
	}
	free(path);
	return obstacle;
}

char *program_for_go_loader(const char *name)
{
	char *path = search_path(name);
	struct go_plan go;

	if (path && !go_plan_read(&go, path) && !go.uses_libc)
		return path;
	free(path);
	return NULL;
}

const char *running_program_obstacle(pid_t pid)
{
	FREED char *path = formatted("%s", process_path(pid, "exe"));
	const char *obstacle = program_obstacle(path);

	/* A container has its own copy. */
	if (!obstacle || strcmp(obstacle, NO_MUSL_LIBRARY) == 0)
		return NULL;
	if (strcmp(obstacle, GO_UNASKED) != 0)
		return obstacle;
	if (process_file_has(pid, "maps", GO_LIBRARY))
		return NULL;
	FREED char *asked = process_variable(pid, GO_VARIABLE);
	FREED char *needs_loader = program_for_go_loader(path);
	if (!asked || strcmp(asked, "1") != 0 || (!needs_loader && !process_has_preload(pid)))
		return GO_UNASKED;
	return needs_loader ? "is a Go program without cgo that `rspreload run --go` did not start "
			      "itself, or whose sandbox forbids changing code or libc's threads"
			    : "is a Go program whose sandbox forbids changing code "
			      "(MemoryDenyWriteExecute), or that has no " GO_LIBRARY;
}
