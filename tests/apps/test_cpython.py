"""CPython's own tests give the same results when every connection pairs from its first byte."""

import os
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from support import LOCAL, enter_private_network, loopback_bytes, preload_env

OUTCOMES = {"failure", "error", "skipped"}


def results(report):
    return {
        case.get("name"): {child.tag for child in case} & OUTCOMES or {"passed"}
        for case in ElementTree.parse(report).iter("testcase")
    }


class CPython(unittest.TestCase):
    maxDiff = None

    def run_module(self, module, env):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            # The VSOCK test leaves loopback, and hangs.
            options = ["-W", "-i", "*VSOCK*", "--timeout=400", f"--junit-xml={report}"]
            command = [sys.executable, "-m", "test", *options, f"--tempdir={folder}", module]
            before = loopback_bytes()
            with LOCAL.start(command, env) as run:
                run.wait(500)
            self.assertTrue(report.exists(), run.describe())
            return results(report), loopback_bytes() - before, run

    def compare(self, module, least_off_tcp=0):
        expected, on_tcp, _ = self.run_module(module, {})
        self.assertIn({"passed"}, expected.values())
        found, left_on_tcp, run = self.run_module(module, preload_env("auto any *:* after=0"))
        differences = {
            name: (expected.get(name), found.get(name))
            for name in expected | found
            if expected.get(name) != found.get(name)
        }
        self.assertEqual(differences, {}, run.describe())
        print(
            f"{module}: {len(found)} results are the same;",
            f"loopback carried {left_on_tcp} bytes, and {on_tcp} without the preload",
            file=sys.stderr,
        )
        if least_off_tcp:
            self.assertGreater(on_tcp - left_on_tcp, least_off_tcp, "too little went by lanes")

    def test_socket(self):
        self.compare("test_socket", least_off_tcp=10_000_000)

    def test_selectors(self):
        self.compare("test_selectors")

    def test_epoll(self):
        self.compare("test_epoll")

    def test_poll(self):
        self.compare("test_poll")

    def test_asyncio(self):
        self.compare("test_asyncio")


if __name__ == "__main__":
    if not enter_private_network():
        sys.exit("these tests run only in a private network namespace, and none is allowed here")
    os.environ.pop("PYTHONPATH")
    unittest.main(verbosity=2)
