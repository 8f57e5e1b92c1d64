/* I/O that libc or its threads do out of our sight. */
#include "libc/internal.h"

WRAPPER int aio_read(struct aiocb *request)
{
	pin_descriptor(request->aio_fildes, REASON_HIDDEN_IO);
	return NEXT(aio_read)(request);
}
ALIAS(aio_read64, aio_read);

WRAPPER int aio_write(struct aiocb *request)
{
	pin_descriptor(request->aio_fildes, REASON_HIDDEN_IO);
	return NEXT(aio_write)(request);
}
ALIAS(aio_write64, aio_write);

WRAPPER int lio_listio(int mode, struct aiocb *const requests[], int count, struct sigevent *notice)
{
	for (int i = 0; i < count; i++)
		if (requests[i])
			pin_descriptor(requests[i]->aio_fildes, REASON_HIDDEN_IO);
	return NEXT(lio_listio)(mode, requests, count, notice);
}
ALIAS(lio_listio64, lio_listio);

#ifdef __GLIBC__
WRAPPER void backtrace_symbols_fd(void *const *addresses, int count, int fd)
{
	pin_descriptor(fd, REASON_HIDDEN_IO);
	NEXT(backtrace_symbols_fd)(addresses, count, fd);
}
#endif
