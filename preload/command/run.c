/* rspreload run: sets the environment up and starts the program. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "command/command.h"
#include "command/program.h"
#include "command/summary.h"
#include "go/plan.h"

/* As env(1) has them. */
#define EXIT_NOT_STARTED 125
#define EXIT_NOT_RUNNABLE 126
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNALLED 128

/* The program may change directory and then start others. */
static char *absolute(const char *path)
{
	char here[PATH_MAX];

	if (path[0] == '/' || !getcwd(here, sizeof(here)))
		return formatted("%s", path);
	return formatted("%s/%s", here, path);
}

/* Writes the rules as the variable holds them, and frees them. */
static void append_rules(FILE *to, struct rules *rules)
{
	struct lines line;

	for (const struct rule *rule = rules->list; rule < rules->list + rules->count; rule++) {
		lines_start(&line, rule->text, strlen(rule->text));
		lines_next(&line);
		for (size_t i = 0; i < line.count; i++) {
			bool is_key = rule->key_path &&
				      strncasecmp(line.words[i], "key=", strlen("key=")) == 0;
			FREED char *word =
				is_key ? absolute(rule->key_path) : formatted("%s", line.words[i]);
			const char *quote = strpbrk(word, " \t#") ? "\"" : "";

			fprintf(to, "%s%s%s%s%c", is_key ? "key=" : "", quote, word, quote,
				i + 1 < line.count ? ' ' : ';');
		}
	}
	rules_free(rules);
}

/* Rules from the command line go before those of the file. */
static void export_rules(struct rules_reader *reader, const char *texts, const char *path)
{
	FREED char *value = NULL;
	size_t size;

	if (!texts) {
		value = absolute(path);
		unsetenv(RULES_VARIABLE);
		setenv(CONFIG_VARIABLE, value, 1);
	} else {
		FILE *joined = allocated(open_memstream(&value, &size));

		append_rules(joined, allocated(rules_read_string(reader, "--rule", texts)));
		if (path)
			append_rules(joined, read_rules(reader, path));
		fclose(joined);
		/* An empty value would let the usual rules in. */
		setenv(RULES_VARIABLE, size ? value : ";", 1);
	}
}

static bool use_rules(const char *texts, const char *path, const char *program)
{
	struct rules_reader reader = {.report = print_problem};

	export_rules(&reader, texts, path);
	if (reader.errors)
		return false;
	reader.program = basename(program);
	reader.settings_dir = SETTINGS_DIR;
	rules_free(read_rules(&reader, NULL));
	return !reader.errors;
}

static bool lists_library(const char *list, const char *library)
{
	for (size_t length; *list; list += length + !!list[length]) {
		length = strcspn(list, " :");
		if (length == strlen(library) && strncmp(list, library, length) == 0)
			return true;
	}
	return false;
}

/* Ours goes last: sanitizers and allocators expect to be first. */
static bool use_preload(bool is_other_class)
{
	const char *others = setting("LD_PRELOAD", "");
	FREED char *plain = find_preload();

	if (!plain) {
		complain("cannot find librspreload.so beside this command; install it again");
		return false;
	}
	if (strpbrk(plain, " :")) {
		complain("LD_PRELOAD cannot hold a path with a space or a colon: %s", plain);
		return false;
	}
	FREED char *ours = is_other_class ? preload_for_any_class(plain) : formatted("%s", plain);
	FREED char *list = formatted("%s%s%s", others, others[0] ? ":" : "", ours);
	return lists_library(others, ours) || !setenv("LD_PRELOAD", list, 1);
}

/* The file to start: the program, or for Go without cgo the loader, which is told the program. */
static char *file_for_go(const char *program)
{
	FREED char *path = program_for_go_loader(program);
	char *loader = beside_preload("go/" GO_LOADER);

	if (access(loader, X_OK))
		complain("warning: %s is missing, so %s stays on TCP", loader, program);
	else if (path && !setenv(GO_PROGRAM_VARIABLE, path, 1))
		return loader;
	free(loader);
	return formatted("%s", program);
}

static int become(const char *file, char **command)
{
	execvp(file, command);
	int error = errno;
	complain("cannot run %s: %s", command[0], strerror(error));
	return error == ENOENT ? EXIT_NOT_FOUND : EXIT_NOT_RUNNABLE;
}

static int end_like(int status)
{
	sigset_t fatal;

	if (WIFEXITED(status))
		return WEXITSTATUS(status);
	/* The program's core dump is the one of interest. */
	setrlimit(RLIMIT_CORE, &(struct rlimit){0});
	sigemptyset(&fatal);
	sigaddset(&fatal, WTERMSIG(status));
	signal(WTERMSIG(status), SIG_DFL);
	sigprocmask(SIG_UNBLOCK, &fatal, NULL);
	raise(WTERMSIG(status));
	return EXIT_SIGNALLED + WTERMSIG(status);
}

static void pass_signal_on(int signals, pid_t child)
{
	struct signalfd_siginfo heard;

	if (read(signals, &heard, sizeof(heard)) != sizeof(heard) || heard.ssi_signo == SIGCHLD)
		return;
	/* The terminal signals the whole group, but hangs up on a session's leader alone. */
	bool has_it = heard.ssi_code == SI_KERNEL && getpgid(child) == getpgrp() &&
		      !(heard.ssi_signo == SIGHUP && getsid(0) == getpid());
	if (!has_it && (pid_t)heard.ssi_pid != child)
		kill(child, (int)heard.ssi_signo);
}

static int supervise(const char *file, char **command)
{
	struct summary summary;
	sigset_t passed, before;
	int status = 0;

	/* Job control stops us along with the program, so that the shell gets the terminal back. */
	sigfillset(&passed);
	sigdelset(&passed, SIGTSTP);
	sigdelset(&passed, SIGTTIN);
	sigdelset(&passed, SIGTTOU);
	sigprocmask(SIG_BLOCK, &passed, &before);
	sighandler_t on_child = signal(SIGCHLD, SIG_DFL);
	int signals = signalfd(-1, &passed, SFD_CLOEXEC | SFD_NONBLOCK);
	pid_t child = signals >= 0 && summary_open(&summary) ? fork() : -1;
	if (child < 0) {
		complain("cannot start %s: %s", command[0], strerror(errno));
		return EXIT_NOT_STARTED;
	}
	if (child == 0) {
		signal(SIGCHLD, on_child);
		sigprocmask(SIG_SETMASK, &before, NULL);
		_exit(become(file, command));
	}
	while (waitpid(child, &status, WNOHANG) == 0) {
		poll((struct pollfd[]){{signals, POLLIN, 0}, {summary.socket, POLLIN, 0}}, 2, -1);
		pass_signal_on(signals, child);
		summary_collect(&summary);
	}
	summary_finish(&summary, stderr);
	return end_like(status);
}

static int run(int argc, char **argv)
{
	static const struct option options[] = {{"rules", required_argument, NULL, 'f'},
						{"rule", required_argument, NULL, 'r'},
						{"summary", no_argument, NULL, 's'},
						{"go", no_argument, NULL, 'g'},
						{0}};
	const char *path = NULL;
	FREED char *texts = NULL;
	bool summarises = false;

	for (int option; (option = next_option(argc, argv, options, true)) != -1;) {
		if (option == 'f') {
			if (path)
				usage_error("--rules takes one file");
			path = optarg;
		} else if (option == 'r') {
			char *more = formatted("%s%s;", texts ? texts : "", optarg);

			free(texts);
			texts = more;
		} else if (option == 'g') {
			setenv(GO_VARIABLE, "1", 1);
		} else {
			summarises = true;
		}
	}
	expect_operands(argc, argv, 1, INT_MAX);
	char **command = argv + optind;
	const char *obstacle = program_obstacle(command[0]);
	bool ready = (!(texts || path) || use_rules(texts, path, command[0])) &&
		     use_preload(obstacle && strcmp(obstacle, OTHER_CLASS) == 0);
	if (!ready)
		return EXIT_NOT_STARTED;
	bool is_go = obstacle && strcmp(obstacle, GO_UNASKED) == 0;
	bool uses_go = is_go && strcmp(setting(GO_VARIABLE, ""), "1") == 0;
	FREED char *file = uses_go ? file_for_go(command[0]) : formatted("%s", command[0]);
	if (obstacle && !uses_go)
		complain("warning: %s %s%s", command[0], obstacle,
			 is_go ? "" : ", so it cannot be accelerated");
	return summarises ? supervise(file, command) : become(file, command);
}

const struct command run_command = {
	"run", "[--rules FILE] [--rule TEXT]... [--summary] [--go] -- COMMAND...",
	"Run a program under the preload",
	"  --rules FILE  use these rules instead of the usual ones\n"
	"  --rule TEXT   use this rule, such as 'auto any *:6379', ahead of any from --rules\n"
	"  --summary     at the end, say on standard error what went over which transport\n"
	"  --go          give a Go program lanes too, by changing its code in memory\n\n"
	"The exit status is the program's; 125 if the rules given have an error or the preload is\n"
	"missing, 126 if the program cannot run, and 127 if it is not found.\n",
	run};
