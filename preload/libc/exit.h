#pragma once

/* Arranges for lanes to be finished at exit(). Call it from the constructor. */
void exit_watch(void);

/* A socket is now followed: its lane must not keep alive a process whose threads have all ended. */
void exit_mind_last_thread(void);

/* Starts our thread if the program has sockets, and keeps it for as long as the main thread. */
void exit_keep_our_thread(void);

/* The exit system call, which ends one thread. */
_Noreturn void exit_this_thread(int status);
