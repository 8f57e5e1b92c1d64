/* Reads a Go program's file, and finds the few places where its runtime calls the kernel. */
#pragma once

#include <elf.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GO_VARIABLE "RSPRELOAD_GO"
/* Tells the loader which program to run. */
#define GO_PROGRAM_VARIABLE "RSPRELOAD_GO_PROGRAM"
/* These are in the folder `go`, beside the preload. */
#define GO_LIBRARY "librspreload-go.so"
#define GO_LOADER "rspreload-go"

enum go_site {
	/* Each of these is a `syscall` instruction, with at least five movable bytes before it. */
	GO_SYSCALL,
	GO_EXIT,
	GO_SIGACTION,
	GO_SET_TLS,
	GO_NEW_THREAD,
	GO_END_THREAD,
	GO_VFORK,	 /* from here on, the linker leaves out those that nothing calls */
	GO_EPOLL_CREATE, /* from Go 1.20 on, these go through GO_SYSCALL */
	GO_EPOLL_CREATE1,
	GO_EPOLL_CTL,
	GO_EPOLL_WAIT,
	/* The call of libc's sigaction(). */
	GO_LIBC_SIGACTION,
	/* The call that restarts the goroutines after syscall.AllThreadsSyscall(). */
	GO_ALL_THREADS_DONE,
	GO_SITE_COUNT,
};

#define GO_SYSCALL_BYTES 2
#define GO_JUMP_BYTES 5
#define GO_LONGEST_SITE 14

struct go_code {
	uint64_t address; /* as in the file; 0 if the program lacks it */
	size_t size;
	uint8_t bytes[GO_LONGEST_SITE];
};

struct go_plan {
	bool is_go;
	bool uses_libc; /* through cgo. Any other program needs the loader */
	Elf64_Ehdr elf;
	Elf64_Phdr text; /* the segment that holds every site */
	struct go_code sites[GO_SITE_COUNT];
};

/*
 * NULL if the program can have lanes. Otherwise the reason, which follows its name in a sentence.
 * The bytes may be anything, and the time taken is linear in their count.
 */
const char *go_plan_parse(struct go_plan *plan, const uint8_t *file, size_t size);
const char *go_plan_read(struct go_plan *plan, const char *path);
