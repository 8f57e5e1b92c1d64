/*
 * A plug-in under RTLD_DEEPBIND, dlsym() on a handle and stdio all reach libc without passing a
 * preload. So libc's symbol table, the slots that are already bound and stdio's jump tables are
 * pointed at us.
 */
#include <string.h>

#include "core/linkage.h"
#include "libc/internal.h"

#define CHANGE_LIMIT 256
#define JUMP_TABLE_SLOTS 21

static const char *const data_calls[] = {"read",  "readv",  "recv", "recvfrom", "recvmsg",
					 "write", "writev", "send", "sendto",	"sendmsg"};

#ifdef __GLIBC__
static ssize_t (*libc_file_read)(FILE *file, void *buffer, ssize_t size);
static ssize_t (*libc_file_write)(FILE *file, const void *buffer, ssize_t size);
static int (*libc_file_close)(FILE *file);

static ssize_t file_read(FILE *file, void *buffer, ssize_t size)
{
	pin_descriptor(file->_fileno, REASON_STDIO);
	return libc_file_read(file, buffer, size);
}

static ssize_t file_write(FILE *file, const void *buffer, ssize_t size)
{
	pin_descriptor(file->_fileno, REASON_STDIO);
	return libc_file_write(file, buffer, size);
}

static int file_close(FILE *file)
{
	forget_descriptor(file->_fileno);
	return libc_file_close(file);
}

/* Adds a change for each of the tables' slots that holds libc's function, and returns that. */
static void *take_over(const char *symbol, const void *ours, struct linkage_change **end)
{
	void *libcs = next_definition(symbol);
	void *const *tables[] = {next_definition("_IO_file_jumps"),
				 next_definition("_IO_wfile_jumps")};

	for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
		for (size_t slot = 0; libcs && tables[i] && slot < JUMP_TABLE_SLOTS; slot++)
			if (tables[i][slot] == libcs)
				*(*end)++ = (struct linkage_change){symbol, NULL, ours,
								    &tables[i][slot]};
	return libcs;
}

static void take_over_stdio(struct linkage_change **end)
{
	libc_file_read = take_over("_IO_file_read", file_read, end);
	libc_file_write = take_over("_IO_file_write", file_write, end);
	libc_file_close = take_over("_IO_file_close", file_close, end);
}
#else
/* musl's stdio has no tables. */
#define take_over_stdio(end) ((void)0)
#endif

static bool is_in(const void *function, const char *library)
{
	return strstr(linkage_path_of(function), library);
}

/* Before glibc 2.34, the calls that can be cancelled are in two files. musl is its own loader. */
static bool is_libcs(const void *function)
{
	return is_in(function, "/libc.so.") || is_in(function, "/libpthread.so.") ||
	       is_in(function, "/ld-musl-");
}

/* A coroutine library, for one, has its own idea of a read. A sanitizer only watches. */
static bool is_interposed(const char *symbol)
{
	const void *next = next_definition(symbol);

	return !is_libcs(next) && !is_in(next, "san.so") && !is_in(next, "/libclang_rt.");
}

static void bind_names(void)
{
	static struct linkage_change changes[CHANGE_LIMIT];
	struct linkage_change *end = changes;
	size_t count = linkage_list_own(changes, CHANGE_LIMIT - 2 * JUMP_TABLE_SLOTS);

	next_resolve();
	/* Another interposer finds libc by libc's table, and would be led back to us. */
	for (size_t i = 0; i < count; i++) {
		changes[i].from = next_definition(changes[i].symbol);
		if (is_libcs(changes[i].from))
			*end++ = changes[i];
	}
	take_over_stdio(&end);
	linkage_redirect(changes, (size_t)(end - changes));
}

/* Other threads need not wait for the end: a connection takes far longer to become busy. */
static _Atomic bool has_begun;

APART static bool begin_binding(void)
{
	if (fork_memory_is_borrowed())
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(data_calls); i++)
		/* Once that has begun, libc's table leads to us. */
		if (is_interposed(data_calls[i]) && !has_begun) {
			process_mark_released();
			return false;
		}
	guard_enter();
	if (!atomic_exchange(&has_begun, true))
		bind_names();
	guard_leave();
	return true;
}

bool binding_prepare(void)
{
	return likely(has_begun) || begin_binding();
}

#ifdef MAKES_TAIL_CALLS
/*
 * A pointer that is taken from a handle cannot be changed later, so this cannot wait for a socket.
 * libc finds the caller's search path by the return address, which must stay the program's.
 */
MAKES_TAIL_CALLS WRAPPER void *dlopen(const char *path, int flags)
{
	if (path && !process_is_released())
		binding_prepare();
	TAIL_CALL return NEXT(dlopen)(path, flags);
}

#ifdef __GLIBC__
/* Another namespace has a libc of its own, whose calls we would not see. */
MAKES_TAIL_CALLS WRAPPER void *dlmopen(Lmid_t space, const char *path, int flags)
{
	if (space != LM_ID_BASE)
		release_for_good(REASON_HIDDEN_IO);
	else if (!process_is_released())
		binding_prepare();
	TAIL_CALL return NEXT(dlmopen)(space, path, flags);
}
#endif
#endif
