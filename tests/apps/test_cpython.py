"""CPython's own tests give the same results when every connection pairs from its first byte."""

import os
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from support import LOCAL, enter_private_network, loopback_bytes, preload_env, rdma_packets

OUTCOMES = {"failure", "error", "skipped"}
ON_VERBS = os.environ.get("TEST_TRANSPORT") == "verbs"
RULES = "auto any *:* after=0" + " via=verbs key=none" * ON_VERBS

# No device carries loopback addresses, so the tests are given the device's for their own.
AT_THE_DEVICE = """
import os, runpy
from test.support import socket_helper
socket_helper.HOST = socket_helper.HOSTv4 = os.environ["TEST_RDMA_ADDRESS"]
socket_helper.bind_port.__defaults__ = (socket_helper.HOST,)
runpy.run_module("test", run_name="__main__")
"""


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
            program = ["-c", AT_THE_DEVICE] if ON_VERBS else ["-m", "test"]
            command = [sys.executable, *program, *options, f"--tempdir={folder}", module]
            before = loopback_bytes()
            with LOCAL.start(command, env) as run:
                run.wait(500)
            self.assertTrue(report.exists(), run.describe())
            return results(report), loopback_bytes() - before, run

    def compare(self, module, least_off_tcp=0):
        expected, on_tcp, _ = self.run_module(module, {})
        self.assertIn({"passed"}, expected.values())
        packets = rdma_packets() if ON_VERBS else 0
        found, left_on_tcp, run = self.run_module(module, preload_env(RULES))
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
        if least_off_tcp and ON_VERBS:
            self.assertGreater(rdma_packets() - packets, least_off_tcp // 4096)
        elif least_off_tcp:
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
    if not ON_VERBS and not enter_private_network():
        sys.exit("these tests run only in a private network namespace, and none is allowed here")
    os.environ.pop("PYTHONPATH")
    unittest.main(verbosity=2)
