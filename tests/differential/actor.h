/* An actor is a process that holds one end of a connection, and makes the calls it is asked to. */
#pragma once

#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#define CONTROL_FD 3
#define FIRST_LISTENER_FD 10
#define LARGEST_CALL (2 * 1024 * 1024)
#define NO_TIMEOUT (-1)
/* The first interrupts a call, and the second has SA_RESTART. */
#define INTERRUPTING_SIGNAL SIGUSR1
#define RESTARTING_SIGNAL SIGUSR2

enum call {
	CALL_CONNECT, /* to the listener `value`, with a receive buffer of `size` unless that is 0
		       */
	CALL_ACCEPT,
	CALL_SEND,
	CALL_RECV,
	CALL_POLL, /* these three answer with poll() bits */
	CALL_SELECT,
	CALL_EPOLL_WAIT,
	CALL_EPOLL_CTL, /* `value` is the operation, and `flags` the events */
	CALL_FIONREAD,
	CALL_GET_OPTION, /* `flags` is the name of one at SOL_SOCKET */
	CALL_LOW_WATER,
	CALL_LINGER, /* `value` is the time, or -1 for off */
	CALL_SHUTDOWN,
	CALL_CLOSE,
	CALL_DUP,
	CALL_PIN, /* does something that only TCP can */
	CALL_EXEC,
	CALL_FORK_HOLDER, /* the child holds the socket and never uses it */
	CALL_END_HOLDER,  /* `value` is its process id */
	CALL_FORK_HEIR,	  /* the child becomes the actor; the parent keeps the socket if `value` */
	CALL_END_HEIR,	  /* by the signal `value`, or by exit(); the parent answers */
	CALL_SPAWN,	  /* a program that inherits the socket, or an exec that fails */
	CALL_LIMIT,	  /* of the resource `value`; any call that needs more of one lifts it */
	CALL_SIDES_OPEN,  /* see sides.h */
	CALL_SIDES_SEND,
	CALL_SIDES_AWAIT,
	CALL_SIDES_PATHS,
	CALL_SIDES_GATHER,
	CALL_SIDES_CLOSE,
	CALL_COUNT,
};

/* Which of the calls that send or receive. Those from FORM_PLAIN on take flags. */
enum form {
	FORM_FILE,
	FORM_VECTOR,
	FORM_SENDFILE,
	FORM_PLAIN,
	FORM_ADDRESSED,
	FORM_MESSAGE,
	FORM_MESSAGES,
	FORM_COUNT,
};

struct request {
	enum call call;
	enum form form;
	uint32_t variant; /* picks among ways that should have the same effect */
	uint32_t flags;
	int value;
	int timeout; /* milliseconds; 0 does not block */
	int size;
	uint64_t position; /* in the stream, which decides what the bytes are */
};

struct reply {
	int result; /* or a negative error number */
	int sigpipes;
	int wrong_bytes;
	int process;
	uint64_t tcp_received; /* by the kernel's count */
};

/* Returns the socket, or -1. A `receive_buffer` of 0 is left to the kernel. */
int actor_connect(int listener, int receive_buffer);

/* At default settings, it takes this many calls before a lane is even sought. */
#define CALLS_BEFORE_A_LANE 32

/* Between the exchanges by which a connection gets its lane. */
static inline void warm_up_pause(int exchanges)
{
	if (exchanges > CALLS_BEFORE_A_LANE)
		usleep((exchanges - CALLS_BEFORE_A_LANE) * 300);
}

/* `socket` is one that an earlier program left open, or -1. */
int actor_main(char *program, int socket);
