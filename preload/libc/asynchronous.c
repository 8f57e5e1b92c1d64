/* I/O that libc, its threads or the kernel do out of our sight. */
#include "libc/asynchronous.h"

#include "core/next.h"
#include "stream/lookup.h"

#define DEFINE_AIO(suffix)                                                                         \
	WRAPPER int aio_read##suffix(struct aiocb##suffix *request)                                \
	{                                                                                          \
		pin_descriptor(request->aio_fildes, REASON_HIDDEN_IO);                             \
		return NEXT(aio_read##suffix)(request);                                            \
	}                                                                                          \
                                                                                                   \
	WRAPPER int aio_write##suffix(struct aiocb##suffix *request)                               \
	{                                                                                          \
		pin_descriptor(request->aio_fildes, REASON_HIDDEN_IO);                             \
		return NEXT(aio_write##suffix)(request);                                           \
	}                                                                                          \
                                                                                                   \
	WRAPPER int lio_listio##suffix(int mode, struct aiocb##suffix *const requests[],           \
				       int count, struct sigevent *notice)                         \
	{                                                                                          \
		for (int i = 0; i < count; i++)                                                    \
			if (requests[i])                                                           \
				pin_descriptor(requests[i]->aio_fildes, REASON_HIDDEN_IO);         \
		return NEXT(lio_listio##suffix)(mode, requests, count, notice);                    \
	}

DEFINE_AIO()
DEFINE_AIO(64)

WRAPPER void backtrace_symbols_fd(void *const *addresses, int count, int fd)
{
	pin_descriptor(fd, REASON_HIDDEN_IO);
	NEXT(backtrace_symbols_fd)(addresses, count, fd);
}

void pin_submitted_descriptors(long count, struct iocb *const requests[])
{
	for (long i = 0; requests && i < count && requests[i]; i++)
		pin_descriptor((int)requests[i]->aio_fildes, REASON_HIDDEN_IO);
}
