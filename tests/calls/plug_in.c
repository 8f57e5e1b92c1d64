#include <unistd.h>

ssize_t plug_in_write(int fd, const void *bytes, size_t size);
ssize_t plug_in_write(int fd, const void *bytes, size_t size)
{
	return write(fd, bytes, size);
}
