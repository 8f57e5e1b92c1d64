/* An actor is a process that holds one end of a connection, and makes the calls it is asked to. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#define CONTROL_FD 3
#define FIRST_LISTENER_FD 10
#define LARGEST_CALL (2 * 1024 * 1024)
#define NO_TIMEOUT (-1)
/* The stream repeats itself after this. A prime, so that no slip by a buffer's size goes unseen. */
#define PATTERN_PERIOD 20011
/* The result of a call that gave other bytes, or events of another socket, than it should. */
#define WRONG_BYTES INT_MIN

#define INTERRUPTING_SIGNAL SIGUSR1
#define RESTARTING_SIGNAL SIGUSR2 /* has SA_RESTART */
#define JUMPING_SIGNAL SIGALRM	  /* its handler leaves a read or a wait by siglongjmp() */
/* Has SA_RESTART, and its handler writes. The value is the position in the stream. */
#define WRITING_SIGNAL SIGVTALRM
#define HANDLER_BYTES 100

enum call {
	CALL_CONNECT, /* to the listener `value`, with a receive buffer of `size` unless 0 */
	CALL_ACCEPT,
	CALL_SEND, /* goes on after a signal if `value` */
	CALL_RECV, /* answers EILSEQ instead of WRONG_BYTES if `value` */
	CALL_POLL, /* these three answer with poll() bits */
	CALL_SELECT,
	CALL_EPOLL_WAIT,
	CALL_EPOLL_CTL, /* `value` is the operation, and `flags` the events */
	CALL_FIONREAD,
	CALL_IDENTITY,	 /* answers 1 if the socket still has the addresses that it began with */
	CALL_GET_OPTION, /* `flags` is the name of one at SOL_SOCKET */
	CALL_LOW_WATER,
	CALL_LINGER, /* `value` is the time, or -1 for off */
	CALL_SHUTDOWN,
	CALL_CLOSE,
	CALL_EXIT,	    /* the parent answers, if it was an actor before */
	CALL_DUP,	    /* from here on, a call lifts the limit */
	CALL_DUP_OVER_HIGH, /* dup2() onto whatever else is open, which can only be the preload's */
	CALL_PIN,	    /* does something that only TCP can: the `enum pin` in `value` */
	CALL_EXEC,
	CALL_FORK_HOLDER,    /* the child holds the socket and never uses it */
	CALL_END_HOLDER,     /* `value` is its process id */
	CALL_FORK_SUCCESSOR, /* the child becomes the actor; the parent keeps the socket if `value`
			      */
	CALL_SPAWN,	     /* a program that inherits the socket, or an exec that fails */
	CALL_LIMIT,	     /* of the resource `value`, or of none for -1 */
	CALL_JOIN, /* answers for the call in the background, after cancelling it if `value` */
	CALL_PING, /* see warm_up.h; the `timeout` is for both */
	CALL_ECHO,
	CALL_SIDES_OPEN, /* see sides.h */
	CALL_SIDES_SEND,
	CALL_SIDES_AWAIT,
	CALL_SIDES_GATHER,
	CALL_SIDES_CLOSE,
	CALL_COUNT,
};

enum pin {
	PIN_BY_PASSING,
	PIN_BY_STDIO,
	PIN_BY_OPTION,
	PIN_COUNT,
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
	FORM_SYSCALL, /* libc's syscall() */
	FORM_BOUND,   /* looked up in libc itself, as under RTLD_DEEPBIND */
	FORM_COUNT,
	FORM_RAW, /* the system call instruction; also for poll, FIONREAD and close */
};

struct request {
	enum call call;
	enum form form;
	uint32_t variant; /* picks among ways that should have the same effect */
	uint32_t flags;
	int value;
	int timeout; /* milliseconds; 0 does not block */
	int size;
	bool in_background; /* a new thread makes the call, and the answer is 0 */
	uint64_t position;  /* in the stream, which decides what the bytes are */
};

struct reply {
	int result; /* or a negative error number */
	int sigpipes;
	int process;
	uint64_t tcp_received; /* by the kernel's count */
};

/* Returns the socket, or -1. A `receive_buffer` of 0 is left to the kernel. */
int actor_connect(int listener, int receive_buffer);

/* `socket` is one that an earlier program left open, or -1, and `ports` are its two. */
int actor_main(char *program, int socket, uint32_t ports);
