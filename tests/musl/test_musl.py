"""Programs for musl and for glibc, under one LD_PRELOAD. scripts/test has made the musl build."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

from support import LOCAL, build_path, wait_until

MUSL_LIBRARY = build_path("musl/preload/librspreload-musl.so")
ALL_BYTES = 2 << 20
ENV = {name: value for name, value in os.environ.items() if not name.startswith("RSPRELOAD_")}


class Musl(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.programs = {}
        for libc, compiler in {"glibc": "gcc", "musl": "musl-gcc"}.items():
            program = cls.programs[libc] = f"{folder.name}/{libc}"
            source = Path(__file__).with_name("peer.c")
            headers = ["-idirafter", "/usr/include/x86_64-linux-gnu", "-idirafter", "/usr/include"]
            LOCAL.run([compiler, "-D_GNU_SOURCE", *headers, source, "-o", program])

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "command").mkdir()
        self.command = shutil.copy(build_path("preload/command/rspreload"), self.folder / "command")
        for name in ("librspreload.so", "librspreload-main.so"):
            shutil.copy(build_path(f"preload/{name}"), self.folder)
        self.library = Path(shutil.copy(MUSL_LIBRARY, self.folder))

    def rspreload(self, *words):
        command = [self.command, *map(str, words)]
        return subprocess.run(command, env=ENV, capture_output=True, text=True, check=False).stdout

    def start(self, *words, **more):
        pipe = subprocess.PIPE
        command = [self.command, "run", "--", *map(str, words)]
        process = subprocess.Popen(
            command, env=ENV, stdin=pipe, stdout=pipe, stderr=pipe, text=True, **more
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def connect(self, server, client, prefix=()):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, port = listener.fileno(), listener.getsockname()[1]
            self.server = self.start(self.programs[server], "serve", fd, pass_fds=[fd])
        self.client = self.start(*prefix, self.programs[client], "talk", port)

    def bytes_on_tcp(self):
        print(file=self.client.stdin, flush=True)
        return int(self.client.stdout.readline())

    def await_lane(self):
        wait_until(lambda: self.bytes_on_tcp() == 0, "a lane")

    def finish(self, client_errors=""):
        for process, expected in ((self.client, client_errors), (self.server, "")):
            _, errors = process.communicate(timeout=60)
            self.assertEqual(process.returncode, 0, errors)
            self.assertRegex(errors, f"^{expected}$")

    def test_each_libc_pairs_with_musl(self):
        for server, client in (("musl", "musl"), ("musl", "glibc"), ("glibc", "musl")):
            with self.subTest(server=server, client=client):
                self.connect(server, client)
                self.await_lane()
                self.finish()

    def test_a_program_of_one_libc_starts_one_of_the_other(self):
        for parent, child in (("musl", "glibc"), ("glibc", "musl")):
            for way in ("exec", "spawn"):
                with self.subTest(parent=parent, way=way):
                    self.connect("glibc", child, [self.programs[parent], way])
                    self.await_lane()
                    self.finish()

    def test_loading_leaves_the_signals_as_they_were(self):
        command = [
            self.programs["musl"],
            "exec",
            shutil.which("grep"),
            "^Sig[IB]",
            "/proc/self/status",
        ]
        self.assertEqual(self.rspreload("run", "--", *command), LOCAL.run(command))

    def test_status_doctor_off_and_on(self):
        self.connect("glibc", "musl")
        self.await_lane()
        pid = self.client.pid

        def is_shown_on_lane():
            self.bytes_on_tcp()
            [connection] = json.loads(self.rspreload("status", pid, "--json"))["connections"]
            return connection["transport"] == "shm"

        wait_until(is_shown_on_lane, "status to show the lane")
        self.assertRegex(self.rspreload("doctor", pid), rf"ok +process: {pid} has loaded")
        self.assertEqual(self.rspreload("off", pid), "1 process turned off\n")
        wait_until(lambda: self.bytes_on_tcp() == ALL_BYTES, "the move to TCP")
        self.assertEqual([self.bytes_on_tcp() for _ in range(5)], [ALL_BYTES] * 5)
        self.rspreload("on", pid)
        self.await_lane()
        self.finish()

    def test_doctor_before_the_first_socket(self):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")
            listener.listen()
            fd = listener.fileno()
            pid = self.start(self.programs["musl"], "serve", fd, pass_fds=[fd]).pid
        maps = Path(f"/proc/{pid}/maps")
        wait_until(lambda: self.library.name in maps.read_text(), "the library")
        self.assertRegex(self.rspreload("doctor", pid), rf"ok +process: {pid} has loaded")

    def test_without_its_library_it_stays_on_tcp_and_run_and_doctor_say_why(self):
        self.library.unlink()
        self.connect("glibc", "musl")
        self.assertEqual([self.bytes_on_tcp() for _ in range(5)], [ALL_BYTES] * 5)
        report = self.rspreload("doctor", self.client.pid)
        self.assertRegex(report, r"PROBLEM process: \d+ .*uses musl.*\n.*scripts/musl")
        self.finish(r"rspreload.*warning: .* uses musl, .*librspreload-musl.so.*\n")

    def test_a_library_that_does_not_load_does_no_harm(self):
        for content in (b"", build_path("preload/librspreload-main.so").read_bytes()):
            self.library.write_bytes(content)
            self.connect("glibc", "musl")
            self.assertEqual([self.bytes_on_tcp() for _ in range(5)], [ALL_BYTES] * 5)
            self.finish()

    def test_the_first_stage_leads_to_all_its_wrappers(self):
        def exports(library):
            names = LOCAL.run(["nm", "--dynamic", "--defined-only", "--portability", library])
            return set(re.findall(r"^(\S+) [TW]", names, re.MULTILINE)) - {"_init", "_fini"}

        self.assertLessEqual(exports(MUSL_LIBRARY), exports(self.folder / "librspreload.so"))

    def test_the_quick_part_of_its_own_suites(self):
        env = {"LD_PRELOAD": str(self.folder / "librspreload.so"), "TEST_TRANSPORT": "shm"}
        env["RSPRELOAD_RULES"] = "auto any *:*"
        subjects = ("calls", "processes", "signals", "threads")
        for name in ("musl-differences", *(f"behaviour-{subject}" for subject in subjects)):
            with self.subTest(name=name):
                LOCAL.run([build_path(f"musl/tests/musl/suites/{name}")], env)


if __name__ == "__main__":
    unittest.main()
