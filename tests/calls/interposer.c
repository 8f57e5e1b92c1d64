/* Another preload, which counts the calls of one function and looks the next one up each time. */
#include <dlfcn.h>

#define TEXT(name) QUOTED(name)
#define QUOTED(name) #name

long interposed_calls;

long interposed(long a, long b, long c) __asm__(TEXT(NAME));
long interposed(long a, long b, long c)
{
	interposed_calls++;
	return ((long (*)(long, long, long))dlsym(RTLD_NEXT, TEXT(NAME)))(a, b, c);
}
