/* rspreload run: sets the environment up and starts the program. */
#include <poll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "command/program.h"
#include "command/rules.h"
#include "command/summary.h"
#include "go/plan.h"

/* As env(1) has them. */
#define EXIT_NOT_STARTED 125
#define EXIT_NOT_RUNNABLE 126
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNALLED 128

#define refuse(...) (complain(__VA_ARGS__), exit(EXIT_NOT_STARTED))

/* The program may change directory and then start others. */
static const char *absolute(const char *path)
{
	const char *here = kept(getcwd(NULL, 0));

	return path[0] == '/' || !here ? path : formatted("%s/%s", here, path);
}

/* Writes the rules as the variable holds them. */
static void write_rules(FILE *to, const struct rules *rules)
{
	struct lines line;

	for (const struct rule *rule = rules->list; rule < rules->list + rules->count; rule++) {
		lines_start(&line, rule->text, strlen(rule->text));
		lines_next(&line);
		for (size_t i = 0; i < line.count; i++) {
			bool is_key = rule->key_path &&
				      strncasecmp(line.words[i], "key=", strlen("key=")) == 0;
			const char *word = is_key ? absolute(rule->key_path) : line.words[i];
			const char *quote = strpbrk(word, " \t#") ? "\"" : "";

			fprintf(to, "%s%s%s%s%c", is_key ? "key=" : "", quote, word, quote,
				i + 1 < line.count ? ' ' : ';');
		}
	}
}

/* Rules from the command line go before those of the file. */
static void export_rules(struct rules_reader *reader, strings texts, const char *path)
{
	char *value;
	size_t size;
	FILE *to = allocated(open_memstream(&value, &size));

	write_rules(to, allocated(rules_read_string(reader, "--rule", joined(texts, ";"))));
	if (path)
		write_rules(to, read_rules(reader, path));
	fclose(to);
	/* An empty value would let the usual rules in. */
	setenv(RULES_VARIABLE, size ? value : ";", 1);
	free(value);
}

static void use_rules(strings texts, const char *path, const char *program)
{
	struct rules_reader reader = {.report = print_problem};

	if (texts.count) {
		export_rules(&reader, texts, path);
	} else {
		unsetenv(RULES_VARIABLE);
		setenv(CONFIG_VARIABLE, absolute(path), 1);
	}
	reader.program = basename(program);
	reader.settings_dir = SETTINGS_DIR;
	if (!reader.errors)
		read_rules(&reader, NULL);
	if (reader.errors)
		exit(EXIT_NOT_STARTED);
}

/* Ours goes last: sanitizers and allocators expect to be first. */
static void use_preload(bool is_32_bit)
{
	const char *others = getenv("LD_PRELOAD") ?: "", *ours = find_preload();

	if (!ours)
		refuse("cannot find " PRELOAD_FILE " beside this command; install it again");
	if (strpbrk(ours, " :"))
		refuse("LD_PRELOAD cannot hold a path with a space or a colon: %s", ours);
	if (is_32_bit)
		ours = beside_preload(PRELOAD_FOR_ANY_CLASS);
	for (char *rest = formatted("%s", others); rest;)
		if (strcmp(strsep(&rest, " :"), ours) == 0)
			return;
	setenv("LD_PRELOAD", others[0] ? formatted("%s:%s", others, ours) : ours, 1);
}

/* The file to start: the program, or for Go without cgo the loader, which is told the program. */
static const char *file_to_start(const char *program, struct obstacle obstacle)
{
	bool is_go = obstacle.kind == OBSTACLE_GO_UNASKED;
	bool uses_go = is_go && strcmp(getenv(GO_VARIABLE) ?: "", "1") == 0;
	const char *loader = beside_preload("go/" GO_LOADER);

	if (obstacle.kind && !uses_go)
		complain("warning: %s %s%s", program, obstacle.text,
			 is_go ? "" : ", so it cannot be accelerated");
	else if (uses_go && access(loader, X_OK))
		complain("warning: %s is missing, so %s stays on TCP", loader, program);
	else if (obstacle.go_without_libc &&
		 !setenv(GO_PROGRAM_VARIABLE, obstacle.go_without_libc, 1))
		return loader;
	return program;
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
	int inbox = signals < 0 ? -1 : summary_open();
	pid_t child = inbox < 0 ? -1 : fork();
	if (child < 0)
		refuse("cannot start %s: %s", command[0], strerror(errno));
	if (child == 0) {
		signal(SIGCHLD, on_child);
		sigprocmask(SIG_SETMASK, &before, NULL);
		_exit(become(file, command));
	}
	/* Only now, so that the program keeps the limit that it was given. */
	raise_descriptor_limit();
	while (waitpid(child, &status, WNOHANG) == 0) {
		poll((struct pollfd[]){{signals, POLLIN, 0}, {inbox, POLLIN, 0}}, 2, -1);
		pass_signal_on(signals, child);
		summary_collect();
	}
	summary_print();
	return end_like(status);
}

static int run(void)
{
	if (option_values("rules").count > 1)
		usage_error("--rules takes one file");
	char **command = operands(1, INT_MAX);
	struct obstacle obstacle = program_obstacle(command[0]);

	if (option("go"))
		setenv(GO_VARIABLE, "1", 1);
	if (option("rule") || option("rules"))
		use_rules(option_values("rule"), option("rules"), command[0]);
	use_preload(obstacle.kind == OBSTACLE_32_BIT);
	const char *file = file_to_start(command[0], obstacle);
	return option("summary") ? supervise(file, command) : become(file, command);
}

const struct command run_command = {
	"run",
	"[--rules FILE] [--rule TEXT]... [--summary] [--go] -- COMMAND...",
	"Run a program under the preload",
	"  --rules FILE  use these rules instead of the usual ones\n"
	"  --rule TEXT   use this rule, such as 'auto any *:6379', ahead of any from --rules\n"
	"  --summary     at the end, say on standard error what went over which transport\n"
	"  --go          give a Go program lanes too, by changing its code in memory\n\n"
	"The exit status is the program's; 125 if the rules given have an error or the preload is\n"
	"missing, 126 if the program cannot run, and 127 if it is not found.\n",
	run,
	{"rules=", "rule=", "summary", "go"},
	.has_command_line = true};
