/* Each way of starting a program that inherits every socket, touches none, and is waited for. */
#pragma once

#define SPAWN_COUNT 5

extern void (*const spawns[SPAWN_COUNT])(void);

/* The same for a child that starts no program, and ends by the signal, or exits if that is 0. */
void fork_worker(int signal);
