#include "command/program.h"

#include <sys/xattr.h>

#include "go/plan.h"

#define MUSL_LINKER "/lib/ld-musl-"
#define SCRIPT_DEPTH 4
#define SHEBANG_BYTES 256

/* By the way from this command's folder, which holds if the whole tree is moved. */
const char *find_preload(void)
{
	char *folder = kept(realpath("/proc/self/exe", NULL));

	if (!folder)
		return kept(realpath(PRELOAD_DIR "/" PRELOAD_FILE, NULL));
	*strrchr(folder, '/') = '\0';
	const char *way = strcmp(basename(folder), "command") == 0 ? ".." : WAY_TO_PRELOAD;
	return kept(realpath(formatted("%s/%s/" PRELOAD_FILE, folder, way), NULL));
}

const char *beside_preload(const char *name)
{
	const char *preload = find_preload() ?: PRELOAD_DIR "/" PRELOAD_FILE;

	return formatted("%.*s%s", (int)(basename(preload) - preload), preload, name);
}

static bool is_program(const char *path)
{
	struct stat file;

	return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

static const char *search_path(const char *name)
{
	char *folders = formatted("%s", getenv("PATH") ?: "/bin:/usr/bin");

	for (const char *folder; !strchr(name, '/') && (folder = strsep(&folders, ":"));) {
		const char *path = folder[0] ? formatted("%s/%s", folder, name) : name;

		if (is_program(path))
			return path;
	}
	return strchr(name, '/') ? name : "";
}

static bool read_at(int fd, void *to, size_t size, uint64_t offset)
{
	return pread(fd, to, size, (off_t)offset) == (ssize_t)size;
}

static struct obstacle obstacle(enum obstacle_kind kind, const char *text)
{
	return (struct obstacle){kind, text, NULL};
}

static struct obstacle elf_obstacle(int fd, const char *path)
{
	char linker[sizeof(MUSL_LINKER)] = "";
	Elf64_Phdr segment = {0};
	struct go_plan go;
	Elf64_Ehdr elf;

	if (!read_at(fd, &elf, sizeof(elf), 0) || memcmp(elf.e_ident, ELFMAG, SELFMAG) != 0)
		return obstacle(OBSTACLE_NONE, NULL);
	if (elf.e_ident[EI_CLASS] != ELFCLASS64)
		return obstacle(OBSTACLE_32_BIT, "is a 32-bit program");
	const char *unknown = go_plan_read(&go, path);
	if (go.is_go && unknown)
		return obstacle(OBSTACLE_GO, unknown);
	if (go.is_go)
		return (struct obstacle){
			OBSTACLE_GO_UNASKED,
			"is a Go program, which gets lanes only under `rspreload run --go`",
			go.uses_libc ? NULL : path};
	for (size_t i = 0; i < elf.e_phnum && segment.p_type != PT_INTERP; i++)
		read_at(fd, &segment, sizeof(segment), elf.e_phoff + i * sizeof(segment));
	if (segment.p_type != PT_INTERP)
		return obstacle(OBSTACLE_STATIC, "is statically linked");
	read_at(fd, linker, strlen(MUSL_LINKER), segment.p_offset);
	if (strcmp(linker, MUSL_LINKER) == 0 && access(beside_preload(MUSL_LIBRARY), R_OK))
		return obstacle(OBSTACLE_MUSL,
				"uses musl, and there is no " MUSL_LIBRARY " beside the preload");
	return obstacle(OBSTACLE_NONE, NULL);
}

static const char *privilege_of(const char *path)
{
	struct stat file = {0};

	stat(path, &file);
	if (file.st_mode & S_ISUID && file.st_uid != getuid())
		return "is set-uid";
	if (file.st_mode & S_ISGID && file.st_gid != getgid())
		return "is set-gid";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities";
	return NULL;
}

/* The interpreter that a script names, or NULL. */
static const char *interpreter_of(int fd)
{
	char line[SHEBANG_BYTES + 1] = "", name[SHEBANG_BYTES] = "";

	IGNORE_RESULT(pread(fd, line, SHEBANG_BYTES, 0));
	line[strcspn(line, "\n")] = '\0';
	return sscanf(line, "#!%255s", name) == 1 ? formatted("%s", name) : NULL;
}

struct obstacle program_obstacle(const char *name)
{
	const char *path = search_path(name);

	for (int depth = 0; depth <= SCRIPT_DEPTH && is_program(path); depth++) {
		CLOSED int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
		const char *interpreter = interpreter_of(fd), *privilege = privilege_of(path);

		if (interpreter) {
			path = interpreter;
			continue;
		}
		if (privilege)
			return obstacle(OBSTACLE_PRIVILEGE,
					formatted("%s, and the loader ignores LD_PRELOAD there",
						  privilege));
		struct obstacle found = elf_obstacle(fd, path);
		/* Only the kernel starts a script's interpreter. */
		if (depth)
			found.go_without_libc = NULL;
		return found;
	}
	return obstacle(OBSTACLE_NONE, NULL);
}

struct obstacle running_obstacle(pid_t pid)
{
	struct obstacle found = program_obstacle(process_path(pid, "exe"));
	bool is_go = found.kind == OBSTACLE_GO_UNASKED;

	/* A container has its own library for musl. */
	if (found.kind == OBSTACLE_MUSL || (is_go && process_line(pid, "maps", GO_LIBRARY)))
		return obstacle(OBSTACLE_NONE, NULL);
	if (!is_go || strcmp(process_variable(pid, GO_VARIABLE) ?: "", "1") != 0)
		return found;
	if (found.go_without_libc)
		return obstacle(
			OBSTACLE_GO,
			"is a Go program without cgo that `rspreload run --go` did not start "
			"itself, or whose sandbox forbids changing code or libc's threads");
	if (process_has_preload(pid))
		return obstacle(OBSTACLE_GO,
				"is a Go program whose sandbox forbids changing code "
				"(MemoryDenyWriteExecute), or that has no " GO_LIBRARY);
	return found;
}
