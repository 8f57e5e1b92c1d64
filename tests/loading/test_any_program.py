"""Named in /etc/ld.so.preload, the library changes no program's output or status."""

import os
import platform
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from loading.host import HAS_MAIN_LIBRARY, LOADER_LIST, SETTINGS, HostTest, main, run
from support import build_path, loopback_bytes

BROKEN_RULES = "auto any *:70000\n"
COMPLAINT = r"rspreload\[\d+\]: .*rules.conf:1: bad port '70000'.*; staying on TCP\r?\n"
MIB = 1 << 20
OTHER_BUILDS = {
    "asan": ["gcc", "-fsanitize=address"],
    "asan-with-options": ["gcc", "-fsanitize=address", "-DOWN_ASAN_OPTIONS"],
    "asan-by-clang": ["clang", "-fsanitize=address"],
    "tsan": ["gcc", "-fsanitize=thread"],
    "musl": ["musl-gcc"],
    "static": ["gcc", "-static"],
}
# A library whose constructor runs before ours.
EARLY = """
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>
__attribute__((constructor)) static void start(void)
{
    write(1, "early\\n", 6);
    signal(SIGUSR2, SIG_IGN);
    if (!dlopen("librspreload-main.so", RTLD_NOW | RTLD_NOLOAD))
        _exit(9);
}
"""
# Another preload, which comes after ours.
LATER = "int dup(int fd) { return 77; }"


class Loading(HostTest):
    def expect_no_change(self, commands):
        """musl reads no list, so the variable is tried too."""
        before = [run(*command) for command in commands]
        for command, (status, _, errors) in zip(commands, before, strict=True):
            self.assertEqual(status, 0, f"{command}: {errors}")
        for rules in ("auto any *:*\n", BROKEN_RULES):
            (SETTINGS / "rules.conf").write_text(rules)
            for env in ({}, {"LD_PRELOAD": str(self.preload)}, {"LD_PRELOAD": self.line}):
                LOADER_LIST.write_text("" if env else self.line + "\n")
                for command, outcome in zip(commands, before, strict=True):
                    if "lib32" in str(command[0]) and "$LIB" not in env.get("LD_PRELOAD", "$LIB"):
                        continue
                    with self.subTest(command=command, rules=rules, env=env):
                        self.assertEqual(run(*command, **env), outcome)

    def expect_lane(self, program, **env):
        before = loopback_bytes()
        self.assertEqual(run(program, 200, **env)[::2], (HAS_MAIN_LIBRARY, ""))
        self.assertLess(loopback_bytes() - before, 200 * MIB)


class AnyProgram(Loading):
    def test_programs_that_the_library_does_not_fit(self):
        commands = [[self.compiled(name, words), 1] for name, words in OTHER_BUILDS.items()]
        if platform.machine() == "x86_64":
            commands.append(["/lib32/libc.so.6"])
            self.assertNotIn("ld.so", self.rspreload("run", "/lib32/libc.so.6"))
        self.expect_no_change(commands)

    def test_shells_and_the_package_manager(self):
        script = "trap 'echo trapped' USR1; kill -USR1 $$; (echo $(echo a | tr a b)) & wait"
        commands = [["bash", "-c", script], ["dash", "-c", script], ["ls", "/usr"]]
        commands += [["dpkg", "--status", "bash"], ["apt-config", "dump"]]
        self.expect_no_change([*commands, [self.compiled("plain", ["gcc"])]])

    def test_the_line_gives_lanes_and_so_does_a_link(self):
        program = self.compiled("plain", ["gcc"])
        link = self.top / "elsewhere.so"
        link.symlink_to(self.preload)
        self.expect_lane(program, LD_PRELOAD=str(link))
        LOADER_LIST.write_text(self.line)
        self.expect_lane(program)
        self.expect_lane(program, LD_PRELOAD=str(build_path("preload/librspreload.so")))

    def test_without_the_main_library_calls_pass_through(self):
        program = self.compiled("plain", ["gcc"])
        alone = shutil.copy(self.preload, self.top)
        self.assertEqual(run(program, 1, LD_PRELOAD=alone), run(program, 1))

    def test_other_preloads_keep_their_turn(self):
        libraries = []
        for name, text in {"early": EARLY, "later": LATER}.items():
            source = self.top / f"{name}.c"
            source.write_text(text)
            words = ["gcc", "-shared", "-fPIC", "-w", "-D_GNU_SOURCE"]
            libraries.append(self.compiled(f"{name}.so", words, source))
        preloads = " ".join(map(str, [self.preload, *libraries]))
        status, output, _ = run(self.compiled("plain", ["gcc"]), LD_PRELOAD=preloads)
        self.assertEqual(status, 0)
        self.assertRegex(output, r"(?s)^early\n.*first descriptor 77\n")

    def test_the_first_stage_needs_nothing(self):
        self.assertNotRegex(run("readelf", "--dynamic", self.preload)[1], "NEEDED|VERNEED")
        imports = run("nm", "--dynamic", "--undefined-only", self.preload)[1]
        self.assertEqual({line.split()[0] for line in imports.splitlines()}, {"w"})

    def test_doctor_checks_the_line(self):
        self.assertIn(f"whose line would be {self.line}\n", self.rspreload("doctor"))
        for line, fault in {self.preload: "32-bit", "/$LIB/librspreload.so": "cannot be"}.items():
            LOADER_LIST.write_text(f"# {self.line}\n{line}\n")
            report = self.rspreload("doctor", status=1)
            self.assertRegex(report, rf"PROBLEM preload: .*{fault}.*\n.*{re.escape(self.line)}")
        LOADER_LIST.write_text(self.line)
        self.assertIn("serves every program", self.rspreload("doctor"))

    def test_doctor_names_what_keeps_a_process_from_lanes_or_orders(self):
        go, source = self.top / "go", self.top / "sleep.c"
        source.write_text('#include <unistd.h>\nint main(void) { write(1, "", 1); pause(); }')
        sleep = self.compiled("sleep", ["gcc"], source)
        run("objcopy", f"--add-section=.go.buildinfo={source}", sleep, go)
        for command, words in (
            ([go], "PROBLEM process: .* Go program"),
            ([self.compiled("sleep-musl", ["musl-gcc"], source)], "PROBLEM .* uses musl"),
            (["prlimit", "--locks=5", sleep], "PROBLEM .* cannot be turned off"),
            (["sh", "-c", f"env -i {sleep}; :"], r"PROBLEM process: its descendant \d+ .* has not"),
        ):
            env = os.environ | {"LD_PRELOAD": str(self.preload)}
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, process_group=0) as it:
                it.stdout.read(1)
                report = run(self.command, "doctor", it.pid)[1]
                os.killpg(it.pid, signal.SIGKILL)
            self.assertRegex(report, words)


class Silence(HostTest):
    def complaint(self, stderr, *arguments, **env):
        command = [self.compiled("plain", ["gcc"]), *arguments]
        env |= {"LD_PRELOAD": str(self.preload)}
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=stderr, check=False)
        os.write(stderr, b".")

    def test_an_error_goes_only_to_a_terminal_a_file_or_the_journal(self):
        (SETTINGS / "rules.conf").write_text(BROKEN_RULES)
        log = os.open(self.top / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
        ours, theirs = (end.detach() for end in socket.socketpair())
        journal = {"JOURNAL_STREAM": f"{os.fstat(theirs).st_dev}:{os.fstat(theirs).st_ino}"}
        for name, ((reader, writer), env, is_told) in {
            "terminal": (pty.openpty(), {}, True),
            "file": ((os.open(self.top / "log", os.O_RDONLY), log), {}, True),
            "journal": ((ours, theirs), journal, True),
            "pipe": (os.pipe(), {}, False),
            "client": ([end.detach() for end in socket.socketpair()], journal, False),
        }.items():
            self.complaint(writer, **env)
            self.complaint(writer, "0", **env)
            os.write(writer, b"$")
            heard = b""
            while not heard.endswith(b"$"):
                heard += os.read(reader, 4096)
            self.assertRegex(heard.decode(), rf"^\.{COMPLAINT * is_told}\.\$$", name)

    def test_a_program_without_a_tcp_socket_reads_no_rules_and_makes_nothing(self):
        program = (
            "import os, select, socket; socket.socket(type=socket.SOCK_DGRAM); "
            "server = socket.socket(socket.AF_UNIX); server.bind(''); server.listen(); "
            "socket.socket(socket.AF_UNIX).connect(server.getsockname()); server.accept(); "
            "select.epoll().poll(0)"
        )
        strace = ["strace", "-E", f"LD_PRELOAD={self.preload}", sys.executable, "-Sc"]
        traces = r"rules\.conf|rsocket/key|memfd_create|clone"
        self.assertNotRegex(run(*strace, program)[2], traces)
        self.assertRegex(run(*strace, program + "; socket.socket()")[2], traces)

    def test_rules_are_read_before_they_go_out_of_sight(self):
        (SETTINGS / "rules.conf").write_text(BROKEN_RULES)
        (self.top / "own.conf").write_text(BROKEN_RULES)
        for step, env in {
            "os.chroot('installed')": {},
            "socket.socket(); os.chroot('installed')": {},
            "os.chdir('/'); os.environ.clear()": {"RSPRELOAD_CONFIG": "own.conf"},
        }.items():
            program = f"import os, socket; {step}; os.write(2, b'.'); socket.socket()"
            python = ["env", "-C", self.top, sys.executable, "-Sc", program]
            errors = run(*python, LD_PRELOAD=str(self.preload), RSPRELOAD_LOG="error", **env)[2]
            self.assertRegex(errors, r"^(\.rspreload.*bad port.*\n|rspreload.*bad port.*\n\.)$")

    def test_rules_that_others_cannot_read_are_reported(self):
        rules = SETTINGS / "rules.conf"
        rules.write_text("auto any *:*\n")
        for path, mode, words in (
            (rules, 0o640, f"cannot read {rules}"),
            (SETTINGS.parent, 0o750, f"cannot enter {SETTINGS.parent}"),
        ):
            path.chmod(mode)
            self.assertIn(words, self.rspreload("check"))
            self.assertRegex(self.rspreload("doctor", status=1), f"PROBLEM rules: .*{words}")
            path.chmod(0o755)
        self.assertNotIn("other users", self.rspreload("check") + self.rspreload("doctor"))


class OldGlibc(Loading):
    """scripts/portable has fetched it."""

    def setUp(self):
        super().setUp()
        options = build_path("portable/meson-private/cmd_line.txt").read_text()
        root = Path(re.search(r"--sysroot=(\S+)", options)[1])
        linker = next(root.glob("lib64/ld-linux*"))
        words = ["gcc", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64"]
        for folder in ("", f"{platform.machine()}-linux-gnu"):
            words += ["-idirafter", f"/usr/include/{folder}"]
        words += [f"-Wl,--dynamic-linker={linker},-rpath={linker.parent},--disable-new-dtags"]
        self.program = self.compiled("old", words)
        self.with_dlopen = self.compiled("old-dl", [*words, "-Wl,--no-as-needed", "-ldl"])

    def test_it_runs_as_ever(self):
        self.expect_no_change([[self.program, 1], [self.with_dlopen, 1]])

    def test_the_portable_build_gives_it_lanes_and_lets_musl_be(self):
        portable = str(build_path("portable/rspreload/librspreload.so"))
        self.expect_lane(self.program, LD_PRELOAD=portable)
        musl = self.compiled("musl", OTHER_BUILDS["musl"])
        self.assertEqual(run(musl, 1, LD_PRELOAD=portable), run(musl, 1))


if __name__ == "__main__":
    main()
