/* A preload that sends a program back to accept(), for an upstream preload that lacks accept4(). */
#include <errno.h>

int accept4(void);
int accept4(void)
{
	errno = ENOSYS;
	return -1;
}
