/*
 * Makes the preload run short, from outside. A step is a call that takes a descriptor, memory, a
 * thread or a verbs resource: a function that the program defines ahead of the libraries, or a
 * system call that a seccomp filter sends to a thread here. The workload itself takes none of these
 * while its connections merely run.
 */
#pragma once

/* Fails the step that has this number, counting from now and from 1. */
void inject_failure(long step);

/* Fails that step and every later one. */
void inject_failures(long step);

/* The name of the first step that was failed, or "". */
const char *inject_first_failure(void);

/* Puts all of the process's queue pairs into the error state. */
void inject_queue_pair_errors(long unused);
