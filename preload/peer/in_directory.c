/*
 * Meeting in the shared directory, for two ends whose network namespaces or addresses differ. The
 * offer is a socket there, named after a part of the connection's secret (syn_secret.h). Strangers
 * can take, call and even rename such sockets, and honest connections share a name now and then, so
 * each end proves the whole secret (local_proof.h). With the proof goes the handle of its doorbell.
 */
#include <string.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "core/directory.h"
#include "peer/shm_pairing.h"
#include "peer/syn_secret.h"
#include "transport/shm/bell_line.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_region.h"

/* Each exchange lets a stranger test one guess, and costs us two multiplications. */
#define EXCHANGE_LIMIT 6
/* How long a caller that says nothing may keep the next one waiting. */
#define CALLER_PATIENCE (300 * MILLISECOND)
#define SWEEP_INTERVAL (10 * SECOND)

struct attempt {
	struct shm_attempt shm;
	char name[LOCAL_NAME_BYTES]; /* of the listener */
	struct socket_file file;     /* the listener's, or the one that was called last */
	bool file_is_wrong;	     /* it is another connection's offer */
	struct local_proof proof;
	bool has_secret;
	unsigned exchanges;
	uint64_t spoke_at; /* 0 until our first message on this socket */
	int handle;	   /* the other end's, while `has_handle` */
	bool has_handle;
	struct bell_line *line;
};

static int give_up(struct pairing *pairing, enum reason reason)
{
	pairing->setback = reason;
	return -ECANCELED;
}

/* For an error that may come from the directory, or from /proc. */
static int blame_directory(struct pairing *pairing, int error)
{
	bool is_shortage = error == -EMFILE || error == -ENFILE || error == -ENOMEM;

	return is_shortage ? error : give_up(pairing, REASON_BAD_DIRECTORY);
}

/* -ECONNREFUSED until the client has sent. */
static int read_secret(void *argument)
{
	struct pairing *pairing = argument;
	struct attempt *attempt = pairing->state;
	enum reason reason = syn_secret_tell(pairing->syn_secret, pairing->leg, pairing->offers,
					     pairing->route, &attempt->proof.secret);

	if (reason == REASON_PEER_SILENT) {
		/* To a server, such a client looks like one without the preload. */
		if (pairing->offers)
			pairing->setback = REASON_UNPROVED;
		return -ECONNREFUSED;
	}
	if (reason)
		return give_up(pairing, reason);
	if (pairing->setback == REASON_UNPROVED)
		pairing->setback = REASON_PEER_SILENT;
	attempt->has_secret = true;
	return 0;
}

static int learn_secret(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (syn_secret_is_spent(pairing->syn_secret))
		return give_up(pairing, REASON_WRONG_PROOF);
	return attempt->has_secret ? 0 : in_programs_table(read_secret, pairing);
}

static void withdraw(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (attempt->name[0]) {
		int directory = directory_open();

		sys_call(SYS_unlinkat, directory, attempt->name, 0);
		own_fd_close(directory);
		attempt->name[0] = '\0';
	}
	meeting_close(&attempt->shm.listener);
}

/* The proof names the offer's file, so that must not be one that somebody has put in its place. */
static int check_file_is_ours(struct attempt *attempt, int handle)
{
	struct meeting_place place = meeting_file(handle, NULL);
	struct ucred listener = {0};
	int probe = meeting_open(NULL);

	if (probe < 0)
		return probe;
	if (meeting_describe(handle, &attempt->file) && meeting_call(probe, &place) == 0)
		sys_getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &listener, sizeof(listener));
	meeting_close(&probe);
	return listener.pid == sys_call(SYS_getpid) ? 0 : -EADDRINUSE;
}

static int take_name(struct pairing *pairing, int directory, const char *name)
{
	struct attempt *attempt = pairing->state;
	int fd = attempt->shm.listener = meeting_open(NULL);

	if (fd < 0)
		return fd;
	int error = meeting_bind(fd, directory, name);
	if (error == -EADDRINUSE && directory_entry_is_stale(directory, name) &&
	    sys_call(SYS_unlinkat, directory, name, 0) == 0)
		error = meeting_bind(fd, directory, name);
	if (error)
		return error;
	memcpy(attempt->name, name, sizeof(attempt->name));
	int handle = meeting_open_to_all(directory, name);
	error = handle < 0 ? handle : shm_pairing_listen(pairing);
	if (!error)
		error = check_file_is_ours(attempt, handle);
	own_fd_close(handle);
	return error;
}

static int publish(struct pairing *pairing, const char *name)
{
	static uint64_t next_sweep;
	int directory = directory_open();

	if (directory < 0)
		return directory;
	if (!clock_until(next_sweep)) {
		directory_sweep();
		next_sweep = clock_after(SWEEP_INTERVAL);
	}
	int error = take_name(pairing, directory, name);
	if (error)
		withdraw(pairing);
	own_fd_close(directory);
	return error;
}

static int open_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	char name[LOCAL_NAME_BYTES];
	int error = learn_secret(pairing);

	if (error == -ECANCELED)
		return error;
	if (!error && !attempt->name[0]) {
		local_proof_name(&attempt->proof.secret, name);
		error = publish(pairing, name);
	}
	if (error && error != -ECONNREFUSED && error != -EADDRINUSE)
		return blame_directory(pairing, error);
	if (error == -EADDRINUSE)
		pairing->setback = REASON_BAD_DIRECTORY;
	if (error)
		pairing_retry(pairing);
	return error ? -EAGAIN : 0;
}

static int call_file(struct attempt *attempt, int handle, const struct socket_file *file)
{
	struct meeting_place place = meeting_file(handle, NULL);

	if (attempt->file_is_wrong && file->inode == attempt->file.inode &&
	    file->changed_at == attempt->file.changed_at)
		return -ECONNREFUSED;
	attempt->file = *file;
	attempt->file_is_wrong = false;
	attempt->shm.socket = meeting_open(NULL);
	if (attempt->shm.socket < 0)
		return attempt->shm.socket;
	int error = meeting_call(attempt->shm.socket, &place);
	/* The file is there, so what is missing is /proc. */
	return error && error != -ENOENT ? -ECONNREFUSED : error;
}

static int call_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	char name[LOCAL_NAME_BYTES];
	struct socket_file file;
	int error = learn_secret(pairing);

	if (error)
		return error;
	int directory = directory_open();
	if (directory < 0)
		return blame_directory(pairing, directory);
	local_proof_name(&attempt->proof.secret, name);
	int handle = meeting_find_file(directory, name, &file);
	own_fd_close(directory);
	if (handle == -ENOENT || handle == -ENOTSOCK)
		return -ECONNREFUSED;
	error = handle < 0 ? handle : call_file(attempt, handle, &file);
	own_fd_close(handle);
	return error && error != -ECONNREFUSED ? blame_directory(pairing, error) : error;
}

static int begin_exchange(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct local_proof *proof = &attempt->proof;

	if (++attempt->exchanges > EXCHANGE_LIMIT)
		return give_up(pairing, REASON_WRONG_PROOF);
	attempt->spoke_at = clock_now();
	proof->device = attempt->file.device;
	proof->inode = attempt->file.inode;
	/* A request this small is never cut short. */
	long result = sys_call(SYS_getrandom, proof->seed, sizeof(proof->seed), 0);
	return result < 0 ? (int)result : 0;
}

static int send_with_handle(struct pairing *pairing, const void *message, size_t size)
{
	struct attempt *attempt = pairing->state;
	int directory = directory_open();
	int handle = directory < 0 ? directory : doorbell_handle(directory);

	own_fd_close(directory);
	if (handle < 0)
		return blame_directory(pairing, handle);
	return meeting_send(attempt->shm.socket, message, size, handle);
}

static int receive_with_handle(struct attempt *attempt, void *message, size_t size)
{
	int error = meeting_receive(attempt->shm.socket, message, size, &attempt->handle);

	attempt->handle = own_fd(attempt->handle);
	attempt->has_handle = attempt->handle >= 0;
	return error || attempt->has_handle ? error : -EPROTO;
}

static int turn_away(struct pairing *pairing, enum reason reason)
{
	struct attempt *attempt = pairing->state;

	pairing->setback = reason;
	attempt->file_is_wrong = true;
	return -ECONNREFUSED;
}

/* The peer may just be slow, so a caller is dropped only for another's sake. */
static int wait_for_caller(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (!clock_until(attempt->spoke_at + CALLER_PATIENCE) &&
	    sys_poll_now(attempt->shm.listener, POLLIN) & POLLIN)
		return -ECONNREFUSED;
	service_post_at(&pairing->job, size_min(clock_after(CALLER_PATIENCE), pairing->deadline));
	return -EAGAIN;
}

static int check_claim(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct local_proof *proof = &attempt->proof;
	struct local_reply reply;
	int error = 0;

	if (!attempt->spoke_at) {
		/* Our own probe has hung up, and is no guess. */
		if (sys_poll_now(attempt->shm.socket, 0) & POLLHUP)
			return -ECONNREFUSED;
		error = begin_exchange(pairing);
		if (error)
			return error;
		local_proof_begin(proof);
		error = meeting_send(attempt->shm.socket, &proof->hello, sizeof(proof->hello), -1);
	}
	if (!error)
		error = receive_with_handle(attempt, &reply, sizeof(reply));
	if (error == -EAGAIN)
		return wait_for_caller(pairing);
	if (error)
		return error;
	pairing->syn_secret->guesses++;
	enum reason objection = local_proof_finish(proof, &reply);
	if (objection)
		return turn_away(pairing, objection);
	error = bell_line_open(attempt->handle, &attempt->line);
	return error ? error : send_with_handle(pairing, &proof->close, sizeof(proof->close));
}

static int answer_hello(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct local_hello hello;
	struct local_reply reply;
	int error = meeting_receive(attempt->shm.socket, &hello, sizeof(hello), NULL);

	if (!error)
		error = begin_exchange(pairing);
	if (error)
		return error;
	enum reason objection = local_proof_answer(&attempt->proof, &hello, &reply);
	if (objection)
		return turn_away(pairing, objection);
	pairing->syn_secret->guesses++;
	return send_with_handle(pairing, &reply, sizeof(reply));
}

static int check_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct local_close close;
	int error = attempt->spoke_at ? 0 : answer_hello(pairing);

	if (error)
		return error;
	error = receive_with_handle(attempt, &close, sizeof(close));
	/* An offer that hangs up soon after our reply has found it wrong. */
	if (error == -ECONNRESET && clock_until(attempt->spoke_at + CALLER_PATIENCE / 2))
		return turn_away(pairing, REASON_WRONG_PROOF);
	if (error)
		return error;
	enum reason objection = local_proof_check(&attempt->proof, &close);
	return objection ? turn_away(pairing, objection)
			 : bell_line_open(attempt->handle, &attempt->line);
}

/* Nothing that a stranger says ends the attempt, short of using up the exchanges. */
static int check(struct pairing *pairing)
{
	int error = pairing->offers ? check_claim(pairing) : check_offer(pairing);

	if (error == -EPROTO)
		return turn_away(pairing, REASON_WRONG_PROOF);
	return error == -ECONNRESET ? -ECONNREFUSED : error;
}

static void equip(struct pairing *pairing, struct lane *lane)
{
	struct attempt *attempt = pairing->state;
	struct bell *bell = shm_lane_bell(lane);

	pairing->syn_secret->guesses--;
	pairing->key = attempt->proof.key;
	bell->line = bell_line_share(attempt->line, bell->peer.name);
	attempt->line = NULL;
}

static void hung_up(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (attempt->has_handle)
		foreign_close_handle(attempt->handle);
	bell_line_put(attempt->line);
	attempt->line = NULL;
	attempt->has_handle = false;
	attempt->spoke_at = 0;
}

static const struct shm_way way = {
	.attempt_bytes = sizeof(struct attempt),
	.listen = open_offer,
	.call = call_offer,
	.check = check,
	.equip = equip,
	.hung_up = hung_up,
	.withdraw = withdraw,
};

static void step(struct pairing *pairing)
{
	if (!pairing->state && pairing->offers)
		syn_secret_ask(pairing->syn_secret, false);
	shm_pairing_step(pairing, &way);
}

/* A packet that went between our count and the stamp would have spoilt the numbers. */
static void release(struct pairing *pairing, enum reason outcome)
{
	if (pairing->offers && outcome == REASON_WRONG_PROOF)
		syn_secret_ask(pairing->syn_secret, true);
	shm_pairing_release(pairing, outcome);
}

const struct pairing_method directory_pairing = {
	.is_private = true, .step = step, .release = release};
