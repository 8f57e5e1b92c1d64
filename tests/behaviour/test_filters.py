"""Programs that inherit a seccomp filter, and limits set through syscall(), at default settings.

A filter is "seen" if the program that installs it runs the preload too, as on a whole host.
"""

import ctypes
import errno
import os
import re
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support import LOCAL, build_path, free_port, preload_env

VERBS = os.environ["TEST_TRANSPORT"] == "verbs"
HOST = os.environ["TEST_RDMA_ADDRESS"] if VERBS else "127.0.0.1"
PRELOAD = preload_env("auto any *:* via=verbs key=none" if VERBS else "")
FILTERED = build_path("tests/behaviour/filtered")
# How long to talk if a lane is expected, and if not.
PATIENT, BRIEF = 30, 0.8 if VERBS else 0.04

ALLOW, KILL, KILL_THREAD, TRAP, ERRNO = 0x7FFF0000, 0x80000000, 0, 0x30000, 0x50000
EQUAL, MASKED_EQUAL = 4, 7
CLONE_NAMESPACES = 0x7E020000
# These come before a trial's end, so a filter that kills for them has to be seen.
TRIAL_CALLS = {"clone", "getpid", "getrandom", "rt_sigaction", "rt_sigprocmask"}

ECHO = """
import socket, sys, threading
def serve(end):
    with end:
        while data := end.recv(65536): end.sendall(data)
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
while True: threading.Thread(target=serve, args=listener.accept()[:1]).start()
"""

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("test", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


def number_of(name):
    return seccomp.seccomp_syscall_resolve_name(name.encode())


def systemd_calls(group):
    listing = LOCAL.run(["systemd-analyze", "--no-pager", "syscall-filter", group])
    names = re.findall(r"^ +([@a-z_0-9-]+)$", listing, re.MULTILINE)
    return {call for name in names for call in (systemd_calls(name) if "@" in name else [name])}


class Filters(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.port = free_port()
        server = LOCAL.start([sys.executable, "-Sc", ECHO, HOST, cls.port], PRELOAD)
        cls.addClassCleanup(server.stop)
        server.wait_for_port(cls.port)

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def compile(self, rules, otherwise):
        """A rule is an action, a call's name, and comparisons of its arguments."""
        context = ctypes.c_void_p(seccomp.seccomp_init(otherwise))
        for action, name, *tests in rules:
            array = (Comparison * len(tests))(*tests)
            if number_of(name) >= 0:
                added = seccomp.seccomp_rule_add_array(
                    context, action, number_of(name), len(tests), array
                )
                self.assertEqual(added, 0, name)
        with (self.folder / "filter").open("wb") as file:
            self.assertEqual(seccomp.seccomp_export_bpf(context, file.fileno()), 0)
        seccomp.seccomp_release(context)

    def run_here(self, *words, **env):
        done = subprocess.run(
            [str(word) for word in words],
            env=os.environ | env,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return done.stdout

    def talk(self, rules, seconds, otherwise=ALLOW, seen=False, **env):
        """Returns "lane" or "tcp"."""
        self.compile(rules, otherwise)
        talking = [FILTERED, "talk", HOST, self.port, seconds]
        if seen:
            return self.run_here(FILTERED, "install", "filter", *talking, **PRELOAD, **env)
        loader = re.search(r"/\S*/ld-linux\S*", Path("/proc/self/maps").read_text())[0]
        loading = [loader, "--preload", PRELOAD["LD_PRELOAD"]]
        env["RSPRELOAD_RULES"] = PRELOAD["RSPRELOAD_RULES"]
        return self.run_here(FILTERED, "install", "filter", *loading, *talking, **env)

    def calls_made(self, seconds, env):
        settings = [f"--env={name}={value}" for name, value in env.items()]
        strace = ["strace", "-f", "-qq", "-o", "trace", *settings]
        path = self.run_here(*strace, FILTERED, "talk", HOST, self.port, seconds)
        self.assertEqual(path, "lane" if env else "tcp")
        return set(re.findall(r"^\d+ +(\w+)\(", (self.folder / "trace").read_text(), re.MULTILINE))

    def test_no_call_that_only_we_make_is_fatal(self):
        programs = self.calls_made(0.01, {})
        ours = self.calls_made(PATIENT, PRELOAD) - programs
        self.assertLessEqual({"memfd_create", "eventfd2", "getpid"}, ours)
        for name in sorted(ours | TRIAL_CALLS | {"exit", "wait4", "prctl"}):
            for action in [KILL] if VERBS else [KILL, TRAP, ERRNO | errno.EPERM]:
                with self.subTest(name=name, action=hex(action)):
                    self.talk([(action, name)], BRIEF, seen=name in TRIAL_CALLS)
        with self.subTest("all of them"):
            allowed = [(ALLOW, name) for name in programs | {"clock_gettime"}]
            self.assertEqual(self.talk(allowed, BRIEF, KILL, seen=True), "tcp")

    def test_an_unseen_filter_may_trap_or_refuse_clone(self):
        for action in (TRAP, ERRNO | errno.EPERM, ERRNO | errno.EAGAIN, ERRNO):
            with self.subTest(hex(action)):
                self.assertEqual(self.talk([(action, "clone")], BRIEF), "tcp")

    def test_arguments_count(self):
        for family in (socket.AF_UNIX, socket.AF_NETLINK):
            with self.subTest(family):
                self.talk([(KILL, "socket", (0, EQUAL, family, 0))], BRIEF)

    def test_the_trial_leaves_no_trace(self):
        for action in (KILL, KILL_THREAD, TRAP):
            for names in (["eventfd2"], ["prctl"], ["memfd_create", "getdents64"]):
                with self.subTest(action=hex(action), names=names):
                    rules = [(action, name) for name in names]
                    self.assertEqual(self.talk(rules, BRIEF, WATCH_FOR_TRACES="1"), "tcp")
                    self.assertEqual(os.listdir(self.folder), ["filter"])

    def test_a_forbidden_call_costs_only_what_needs_it(self):
        name = "memfd_create" if VERBS else "mlock"
        self.assertEqual(self.talk([(KILL, name)], PATIENT), "lane")

    def test_systemds_usual_filters_get_lanes(self):
        calls = systemd_calls("@system-service")
        calls -= systemd_calls("@privileged") | systemd_calls("@resources")
        for seen in (False, True):
            with self.subTest(seen=seen):
                rules = [(ALLOW, name) for name in calls]
                self.assertEqual(self.talk(rules, PATIENT, KILL, seen), "lane")

    def test_a_filter_like_dockers_gets_lanes(self):
        refused = "bpf io_uring_setup keyctl mount perf_event_open setns unshare userfaultfd"
        rules = [(ERRNO | errno.EPERM, name) for name in refused.split()]
        rules.append((ERRNO | errno.ENOSYS, "clone3"))
        flags = [1 << bit for bit in range(32) if CLONE_NAMESPACES >> bit & 1]
        rules += [(ERRNO | errno.EPERM, "clone", (0, MASKED_EQUAL, flag, flag)) for flag in flags]
        self.assertEqual(self.talk(rules, PATIENT, WATCH_FOR_TRACES="1"), "lane")

    def test_without_a_filter_there_is_no_trial(self):
        self.calls_made(PATIENT, PRELOAD)
        self.assertNotIn("CLONE_VFORK", (self.folder / "trace").read_text())

    def test_a_limit_set_through_syscall_is_seen(self):
        """Once forks are forbidden no thread can start, so our two have to start first."""
        program = """if True:
            import ctypes, os, resource, socket, sys
            listener = socket.create_server((sys.argv[1], 0))
            none = bytes(16)
            ctypes.CDLL(None).syscall(*map(int, sys.argv[2:]), resource.RLIMIT_NPROC, none, None)
            print(resource.getrlimit(resource.RLIMIT_NPROC), len(os.listdir("/proc/self/task")))
        """
        for call in ([number_of("setrlimit")], [number_of("prlimit64"), 0]):
            with self.subTest(call):
                output = self.run_here(sys.executable, "-Sc", program, HOST, *call, **PRELOAD)
                self.assertEqual(output, "(0, 0) 3\n")


if __name__ == "__main__":
    unittest.main()
