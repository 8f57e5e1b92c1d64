#include "base/thread.h"

#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

#include "base/guard.h"
#include "base/heap.h"

static int add_thread_locals(struct dl_phdr_info *object, size_t size, void *total)
{
	(void)size;
	for (size_t i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == PT_TLS)
			*(size_t *)total += object->dlpi_phdr[i].p_memsz;
	return 0;
}

int thread_start(void *(*run)(void *argument), void *argument)
{
	size_t stack_bytes = THREAD_STACK_BYTES;
	int saved_errno = errno;
	pthread_attr_t attributes;
	sigset_t all, previous;
	pthread_t thread;

	/* From here on, libc no longer tells whether the program itself has threads. */
	malloc_is_thread_safe();
	/* glibc takes the program's thread-local variables out of each stack. */
	dl_iterate_phdr(add_thread_locals, &stack_bytes);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, stack_bytes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &previous);
	int error = pthread_create(&thread, &attributes, run, argument);
	pthread_sigmask(SIG_SETMASK, &previous, NULL);
	pthread_attr_destroy(&attributes);
	errno = saved_errno;
	return -error;
}

void thread_settle(const char *name)
{
	guard_enter();
	sys_call(SYS_prctl, PR_SET_NAME, name);
	/*
	 * At real-time priority we would hold up the program, and at idle priority its peers. The
	 * kernel refuses a rise that the program could not have. Filters often kill for this call.
	 */
	if (sys_call(SYS_prctl, PR_GET_SECCOMP) == 0 && sys_call(SYS_sched_getscheduler, 0))
		sys_call(SYS_sched_setscheduler, 0, SCHED_OTHER, &(struct sched_param){0});
}
