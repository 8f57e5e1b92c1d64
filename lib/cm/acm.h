/* The client of ibacm, the optional daemon that caches InfiniBand paths. Failures are silent. */
#pragma once

#include <infiniband/acm.h>
#include <stdbool.h>
#include <sys/socket.h>

#define ACM_MAX_RECORDS (ACM_MSG_DATA_LENGTH / ACM_MSG_EP_LENGTH)

/* Any member may be NULL. The addresses are whole ones of their families. */
struct acm_question {
	const struct sockaddr *source, *destination;
	const struct ibv_path_record *path; /* one to complete */
	bool from_cache_only;
};

struct acm_answer {
	struct ibv_path_data paths[ACM_MAX_RECORDS];
	size_t path_count;
	struct sockaddr_storage source; /* AF_UNSPEC unless the daemon chose one */
};

/* Where the daemon leaves its socket or its port number. */
extern const char *acm_run_directory;

/* True if the daemon gave at least one path in time. */
bool acm_resolve(const struct acm_question *question, int timeout_ms, struct acm_answer *answer);

/* Returns the request's length, or 0 if the question names no destination. */
size_t acm_encode(const struct acm_question *question, struct acm_msg *request);

/* True if these `size` bytes are exactly one good reply with at least one path. */
bool acm_decode(const void *reply, size_t size, struct acm_answer *answer);
