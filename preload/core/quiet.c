/* A library finds `stderr` through a slot that the loader has filled. We fill it again. */
#include "core/quiet.h"

#include <pthread.h>
#include <stdio.h>

#include "base/log.h"
#include "core/linkage.h"

static FILE *log_stream;

static ssize_t write_to_log(void *unused, const char *text, size_t size)
{
	(void)unused;
	log_info("%.*s", (int)size - (size && text[size - 1] == '\n'), text);
	return (ssize_t)size;
}

static void open_log_stream(void)
{
	log_stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_to_log});
	if (log_stream)
		(void)setvbuf(log_stream, NULL, _IONBF, 0);
}

void quiet_libraries(const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_log_stream);
	if (log_stream)
		linkage_refill(name, "stderr", &stderr, &log_stream);
}
