"""A process that is off can be dumped and restored by CRIU. It needs the lab's root."""

import os
import signal
import sys
import tempfile
import unittest
from pathlib import Path

from command.harness import RSPRELOAD, Actor
from support import LOCAL, free_port, preload_env, wait_until

PATIENT = 40
SERVER = """
import os, socket, sys
from command import actor
os.setsid()
for stream in range(3):
    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
actor.listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
actor.accept_all()
"""


def has_device(pid):
    return "/dev/infiniband" in LOCAL.run(f"ls -l /proc/{pid}/fd; cat /proc/{pid}/maps")


class Checkpoint(unittest.TestCase):
    def expect_lane(self, client, end):
        has_left = client(f"leaves_tcp({end}, {PATIENT})")
        self.assertTrue(has_left, LOCAL.run([RSPRELOAD, "status"]))

    def dump_and_restore(self, host, rules):
        env, port = os.environ | preload_env(rules), free_port()
        words = [sys.executable, "-BSc", SERVER, host, str(port)]
        server = os.posix_spawn(sys.executable, words, env)
        self.addCleanup(LOCAL.kill, server, signal.SIGKILL)
        wait_until(lambda: LOCAL.is_listening(port), "the server", PATIENT)
        client = Actor(env)
        self.addCleanup(client.end)
        end = client(f"connect({host!r}, {port})")
        self.expect_lane(client, end)

        LOCAL.run([RSPRELOAD, "off", server])
        wait_until(lambda: not has_device(server), "the devices to be closed", PATIENT)
        images = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for verb, *more in (["dump", "--tree", server], ["restore", "--restore-detached"]):
            options = ["--images-dir", images, "--tcp-established", "--network-lock", "nftables"]
            with LOCAL.start(["/usr/sbin/criu", verb, *more, *options]) as criu:
                self.assertEqual(criu.wait(PATIENT), 0, criu.describe())
            if verb == "dump":
                os.waitpid(server, 0)

        self.assertEqual(client(f"tcp_share({end})"), 1)
        self.assertRegex(LOCAL.run([RSPRELOAD, "status", server]), rf"\n{server} +\S+ +off ")
        LOCAL.run([RSPRELOAD, "on", server])
        self.expect_lane(client, client(f"connect({host!r}, {port})"))
        # The kernel's counts of its bytes have begun anew, so the first one may stay on TCP.
        client(f"tcp_share({end})")

    def test_after_shared_memory(self):
        self.dump_and_restore("127.0.0.1", "auto any *:*")

    def test_after_verbs(self):
        rules = "auto any *:* via=verbs key=none timeout=20s"
        self.dump_and_restore(os.environ["TEST_RDMA_ADDRESS"], rules)


if __name__ == "__main__":
    unittest.main()
