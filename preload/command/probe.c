/* rspreload probe: meets the other host, takes the steps with it, and prints both verdicts. */
#include "command/probe.h"

#include <netdb.h>

#define USUAL_PORT "7475"
#define CONNECT_SECONDS 10
/* Longer than any step. */
#define ANSWER_SECONDS 60
#define MAGIC "rspreload probe 1"

/* What each end sends at every step. */
struct probe_message {
	char magic[sizeof(MAGIC)];
	uint16_t service; /* big-endian; 0 if this end names none */
	uint8_t mtu, unused;
	struct probe_verdict verdict;
};

struct probe probe = {.control = -1};

/* The first fault, or the first that says more than that the peer is silent. */
static struct failure {
	const char *step, *end;
	struct probe_verdict verdict;
} failure;

struct probe_verdict probe_fault(const char *fault, const char *remedy, const char *format, ...)
{
	struct probe_verdict verdict = {0};

	snprintf(verdict.fault, sizeof(verdict.fault), "%s", fault);
	snprintf(verdict.remedy, sizeof(verdict.remedy), "%s", remedy);
	snprintf(verdict.text, sizeof(verdict.text), "%s", FORMATTED_ARGUMENTS(format));
	return verdict;
}

/* Ends a JSON object. */
static void json_verdict(const char *step, const char *end, const struct probe_verdict *verdict)
{
	json_flag("ok", !verdict->fault[0]);
	json_text("step", step);
	json_text("end", end);
	json_text("fault", verdict->fault[0] ? verdict->fault : NULL);
	json_text("text", verdict->text[0] ? verdict->text : NULL);
	json_text("remedy", verdict->fault[0] ? verdict->remedy : NULL);
	json_close('}');
}

static void report(const char *step, const char *end, const struct probe_verdict *verdict)
{
	if (verdict->fault[0] &&
	    (!failure.step || strcmp(failure.verdict.fault, reason_name(REASON_PEER_SILENT)) == 0))
		failure = (struct failure){step, end, *verdict};
	if (option("json")) {
		json_open(NULL, '{');
		json_verdict(step, end, verdict);
	} else {
		say(stdout, "%-8s%-8s%-6s%s", verdict->fault[0] ? "FAILED" : "ok", step, end,
		    verdict->text);
		fflush(stdout);
	}
}

static int conclude(void)
{
	if (option("json")) {
		json_close(']');
		json_verdict(failure.step, failure.end, &failure.verdict);
	} else if (failure.step) {
		say(stdout, "The step '%s' failed %s: %s", failure.step,
		    strcmp(failure.end, "here") == 0 ? "here" : "at the peer",
		    failure.verdict.fault);
		say(stdout, "To mend: %s", failure.verdict.remedy);
	} else {
		puts("The path works.");
	}
	return failure.step ? EXIT_FAILURE : EXIT_SUCCESS;
}

static void limit_time(int fd, int option, int seconds)
{
	setsockopt(fd, SOL_SOCKET, option, &(struct timeval){seconds, 0}, sizeof(struct timeval));
}

/* A socket that listens at the address, or is connected to it; or -1 with errno. */
static int open_socket(const struct addrinfo *at, bool listens)
{
	/* The carrier inherits a listener. */
	int fd = socket(at->ai_family, SOCK_STREAM | (listens ? 0 : SOCK_CLOEXEC), 0);

	if (fd < 0)
		return -1;
	limit_time(fd, SO_SNDTIMEO, CONNECT_SECONDS);
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){listens}, sizeof(int));
	setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
	if (listens ? !bind(fd, at->ai_addr, at->ai_addrlen) && !listen(fd, 1)
		    : !connect(fd, at->ai_addr, at->ai_addrlen))
		return fd;
	errno = errno == EINPROGRESS ? ETIMEDOUT : errno;
	sys_close(fd);
	return -1;
}

int probe_open(const char *host, const char *port, bool listens, int *lookup_error)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *all;
	int fd = -1;

	*lookup_error = getaddrinfo(host, port, &hints, &all);
	if (*lookup_error)
		return -1;
	for (const struct addrinfo *at = all; at && fd < 0; at = at->ai_next)
		fd = open_socket(at, listens);
	freeaddrinfo(all);
	return fd;
}

static struct probe_verdict meet(const char *host, const char *port)
{
	int lookup_error;
	int fd = probe_open(host ?: "::", port, probe.listens, &lookup_error);

	if (fd < 0 && !host && errno == EAFNOSUPPORT)
		fd = probe_open("0.0.0.0", port, true, &lookup_error);
	if (lookup_error)
		return probe_fault("no-host", "give the address of the host's RDMA interface",
				   "cannot look up '%s': %s", host, gai_strerror(lookup_error));
	if (fd >= 0 && probe.listens) {
		complain("waiting on port %s for `rspreload probe` from the other host", port);
		probe.listener = fd;
		fd = accept4(fd, NULL, NULL, SOCK_CLOEXEC);
	}
	if (fd < 0 && probe.listens)
		return probe_fault("no-tcp", "choose another with --port, on both hosts",
				   "cannot listen on port %s: %s", port, strerror(errno));
	if (fd < 0)
		return probe_fault("no-tcp",
				   "run `rspreload probe --listen` there, and let its port through",
				   "cannot connect to %s port %s: %s", host, port, strerror(errno));
	probe.control = fd;
	limit_time(fd, SO_RCVTIMEO, ANSWER_SECONDS);
	address_of_local_end(&probe.local, fd);
	address_of_peer(&probe.peer, fd);
	return probe_pass("%s to %s", address_text(&probe.local), address_text(&probe.peer));
}

/* Reports the step's verdict at this end, and then the peer's. */
static void compare(const char *step, struct probe_verdict ours)
{
	struct probe_message message = {MAGIC, htons(probe.service), probe.mtu, 0, ours};
	struct probe_verdict *theirs = &message.verdict;

	report(step, "here", &ours);
	if (probe.control < 0)
		return;
	if (!send_whole(probe.control, &message, sizeof(message)) ||
	    !receive_whole(probe.control, &message, sizeof(message)) ||
	    memcmp(message.magic, MAGIC, sizeof(MAGIC)) != 0) {
		*theirs = probe_fault("no-probe", "run the same release's probe on both hosts",
				      "it does not answer as a probe would");
		message.service = 0;
	}
	theirs->fault[sizeof(theirs->fault) - 1] = '\0';
	theirs->text[sizeof(theirs->text) - 1] = theirs->remedy[sizeof(theirs->remedy) - 1] = '\0';
	report(step, "peer", theirs);
	probe.peers_mtu = message.mtu;
	if (!probe.service)
		probe.service = ntohs(message.service);
}

static int run_probe(void)
{
	const char *port = option("port") ?: USUAL_PORT;

	if (option(CARRIER_OPTION))
		return carrier_run(operands(1, 2)[0], operands(1, 2)[1]);
	probe.listens = option("listen");
	probe.service = option("service") ? port_operand(option("service")) : 0;
	const char *host = operands(!probe.listens, 1)[0];
	uint16_t own_port = port_operand(port);
	struct probe_verdict meeting = meet(host, port);

	if (option("json")) {
		json_open(NULL, '{');
		json_open("steps", '[');
	}
	compare("tcp", meeting);
	probe.service = probe.service ?: own_port;
	for (const struct probe_step *step = probe_steps; step->name && !failure.step; step++)
		compare(step->name, step->take());
	carrier_stop();
	return conclude();
}

const struct command probe_command = {
	"probe",
	"[OPTION]... --listen [ADDRESS] | HOST",
	"Test the path between two hosts, from TCP to a lane",
	"Run it with --listen on the server, and with the server's address on the client, each as "
	"the\nservice's user. Both name the step that fails and how to mend it, and then exit with "
	"1.\n\n"
	"  --listen        wait for one probe\n"
	"  --service PORT  test the rule for this port, and not the probe's own; one end may say "
	"it\n"
	"  --program NAME  leave out the rules for other programs\n"
	"  --port PORT     meet on this TCP port (" USUAL_PORT ")\n"
	"  --json          print one JSON object\n",
	run_probe,
	.options = {"listen", "port=", "service=", "program=", "json", CARRIER_OPTION}};
