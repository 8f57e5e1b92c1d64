"""Go's own tests, and each release and way of linking, with lanes as without."""

import collections
import itertools
import os
import re
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from go.common import RUN_GO
from go.scenario import WORK, GoScenario
from support import LOCAL, enter_private_network, loopback_bytes

# Go's connections are mostly too short for the default settings.
AT_ONCE = "auto any *:* after=0"
# It looks for sendfile() with strace, which misses the bytes of a lane.
SEEN_BY_STRACE = {"TestLinuxSendfile"}
# Whether it has cgo, and more flags.
LINKINGS = list(itertools.product((True, False), ([], ["-ldflags=-s -w"])))
PEER = sorted((Path(__file__).parent / "peer").glob("*.go"))
FETCHED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rspreload/go")
TOOLS = {"debian": "go"} | {path.name: path / "bin/go" for path in sorted(FETCHED.glob("*"))}


def run_go_tool(go, *arguments, cgo):
    """It uses only what is on this machine."""
    env = {"CGO_ENABLED": str(int(cgo)), "CC": "gcc", "GOPROXY": "off", "GOTOOLCHAIN": "local"}
    env |= {"GOFLAGS": "-buildvcs=false"}
    return LOCAL.run([go, *arguments], env, timeout=1200)


class Building(GoScenario):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)


class OwnTests(Building):
    def results(self, command, folder, env):
        """Returns each test's verdict, and the bytes that TCP carried."""
        before = loopback_bytes()
        # As a session's leader, it would be hung up on by the terminals that it opens.
        command = ["timeout", 900, "env", f"--chdir={folder}", *command, "-test.short", "-test.v"]
        with LOCAL.start(command, env | {"PWD": str(folder)}) as tests:
            tests.wait(1000)
            verdicts = re.findall(r"^ *--- (PASS|FAIL|SKIP): (\S+)", tests.output, re.MULTILINE)
            self.assertTrue(re.search(r"(?m)^(PASS|FAIL)$", tests.output), tests.describe())
        return {name: verdict for verdict, name in verdicts}, loopback_bytes() - before

    def compare(self, go, package, cgo, flags, busy_tests):
        program = self.folder / "tests"
        run_go_tool(go, "test", "-c", "-vet=off", *flags, "-o", program, package, cgo=cgo)
        folder = Path(run_go_tool(go, "env", "GOROOT", cgo=cgo).strip(), "src", package)

        alone = self.results([program], folder, {})[0]
        counts = collections.Counter(alone.values())
        print(dict(counts), file=sys.stderr)
        self.assertGreater(counts["PASS"], 10)
        for rules, forced in ((None, set()), (AT_ONCE, SEEN_BY_STRACE)):
            ours = self.results([*RUN_GO, program], folder, self.site.env(rules))[0]
            # Go 1.19 may lose the line of a parallel subtest. Its failure shows in its parent's.
            names = {name for name in alone | ours if "/" not in name} | (alone.keys() & ours)
            different = {name for name in names if alone.get(name) != ours.get(name)}
            self.assertEqual({name: ours.get(name) for name in different - forced}, {}, rules)
        if busy_tests:
            command = [program, f"-test.run={busy_tests}", "-test.count=10"]
            tcp_alone = self.results(command, folder, {})[1]
            tcp = self.results([*RUN_GO, *command], folder, self.site.env(AT_ONCE))[1]
            print(f"{tcp} bytes on TCP instead of {tcp_alone}", file=sys.stderr)
            self.assertLess(tcp, 0.9 * tcp_alone)

    def compare_all(self, package, busy_tests=None):
        """`busy_tests` always move the same bytes, so that TCP's counters show the lanes."""
        for maker, (cgo, flags) in itertools.product(("debian", "newest"), LINKINGS):
            with self.subTest(maker, cgo=cgo, flags=flags):
                print(f"{package}, {maker}, cgo {cgo}, {flags}: ", end="", file=sys.stderr)
                self.compare(TOOLS[maker], package, cgo, flags, busy_tests)

    def test_net(self):
        self.compare_all("net", "^Test(Buffers|TCP)")

    def test_http(self):
        self.compare_all("net/http", "^Test(TransportGzip|TransportConcurrency)")

    def test_exec(self):
        self.compare_all("os/exec")

    def test_signal(self):
        self.compare_all("os/signal")


class Builds(Building):
    def exercise(self, go, *flags, cgo):
        program = self.folder / "peer"
        run_go_tool(go, "build", *flags, "-o", program, *PEER, cgo=cgo)
        server = self.echo_server(*RUN_GO, program)
        for mode in ("children", "signals", "profile", "threads"):
            self.expect_lanes([*RUN_GO, program, mode, *server, WORK], share=0.5)
        self.run_client([*RUN_GO, program, "rights", *server, 20])
        self.server.stop()

    def test_releases(self):
        for name, go in TOOLS.items():
            for cgo in (True, False):
                with self.subTest(name, cgo=cgo):
                    self.exercise(go, cgo=cgo)

    def test_other_ways_of_linking(self):
        for maker in ("debian", "newest"):
            for cgo, *flags in (
                (False, "-buildmode=pie"),
                (True, "-buildmode=pie"),
                (True, "-ldflags=-linkmode=external"),
                (True, "-buildmode=pie", "-ldflags=-s -linkmode=external"),
            ):
                with self.subTest(maker, cgo=cgo, flags=flags):
                    self.exercise(TOOLS[maker], *flags, cgo=cgo)

    def test_a_static_c_library_is_refused(self):
        program, flags = self.folder / "peer", "-ldflags=-linkmode=external -extldflags=-static"
        run_go_tool(TOOLS["debian"], "build", flags, "-o", program, *PEER, cgo=True)
        server = self.echo_server(*RUN_GO, program)
        errors = self.expect_tcp([*RUN_GO, program, "client", *server, WORK])
        self.assertIn("statically linked C library", errors)


if __name__ == "__main__":
    assert "newest" in TOOLS, "run tests/go/fetch-toolchains first"
    assert enter_private_network(), "Go's own tests must reach nothing but a private loopback"
    unittest.main(verbosity=2)
