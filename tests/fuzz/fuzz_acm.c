/* Any bytes from ibacm give a bounded answer or none. */
#include <stdlib.h>

#include "cm/acm.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct acm_answer answer;

	if (!acm_decode(data, size, &answer))
		return 0;
	int family = answer.source.ss_family;
	if (!answer.path_count || answer.path_count > ACM_MAX_RECORDS ||
	    answer.path_count * ACM_MSG_EP_LENGTH > size ||
	    (family != AF_UNSPEC && family != AF_INET && family != AF_INET6))
		abort();
	return 0;
}
