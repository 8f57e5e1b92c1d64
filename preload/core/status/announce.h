/*
 * Under `rspreload run --summary`, each process sends its status table's descriptor to the command,
 * which can so read it even after the process is killed. The variable holds the name of an abstract
 * Unix datagram socket and then a secret; a message is the whole value, with the descriptor
 * attached.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

#define SUMMARY_VARIABLE "RSPRELOAD_SUMMARY"
#define SUMMARY_NAME_BYTES 16
#define SUMMARY_TICKET_BYTES 48

/* Returns the address's length. */
socklen_t announce_address(struct sockaddr_un *address, const char *ticket);

/* Reads the environment, before the program can clear it. */
void announce_configure(void);

/* Does nothing if no command is listening. False if it is worth another try. */
bool announce_table(int fd);
