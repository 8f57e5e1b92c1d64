"""A container that is given the device gets verbs, and doctor says what it lacks."""

import os
import re
import unittest
from pathlib import Path

from apps.deployment import Deployment
from containers.harness import HERE, PYTHON, SHAPES, report_of
from containers.namespaces import NAMESPACES
from containers.talker import BLOCK_BYTES, BLOCKS
from support import LOCAL, PEER, build_path, free_port, preload_env, rdma_packets, wait_until

LARGEST_RDMA_PACKET = 4096
CONTAINER = ["unshare", "--map-root-user", *NAMESPACES]


class Verbs(unittest.TestCase):
    def setUp(self):
        self.site = Deployment("verbs")
        self.addCleanup(self.site.remove)
        # Neither end is told to use verbs, so both look in their own directory first.
        rules = self.site.rules.replace("via=verbs", "")
        self.env = preload_env(rules, RSPRELOAD_DIR=str(self.site.folder), RSPRELOAD_LOG="info")

    def test_a_lane_to_another_host(self):
        port, packets = free_port(), rdma_packets()
        talker = [PYTHON, "-IS", HERE / "talker.py", "--patience=120"]
        near, far = SHAPES["upload"]
        with PEER.start([*talker, "listen", "0.0.0.0", port, *far], self.env) as server:
            server.wait_for_port(port, 300)
            command = [*talker, "connect", os.environ["TEST_PEER_ADDRESS"], port, *near]
            settings = [f"{name}={value}" for name, value in self.env.items()]
            with LOCAL.start([*CONTAINER, "env", *settings, *command]) as client:
                report_of(client)
            server.finish()
        self.assertIn("has a lane over verbs", client.errors, server.errors)
        carried = (rdma_packets() - packets) * LARGEST_RDMA_PACKET
        self.assertGreater(carried, BLOCKS * BLOCK_BYTES // 8)

    def problems_of(self, setup, *options):
        script = f"{setup} && echo ready && exec sleep 600"
        with LOCAL.start([*CONTAINER, *options, "sh", "-c", script]) as container:
            container.wait_for_output("ready")
            children = Path(f"/proc/{container.pid}/task/{container.pid}/children")
            pid = wait_until(children.read_text, "the container").split()[0]
            settings = {"RSPRELOAD_RULES": self.env["RSPRELOAD_RULES"]}
            with LOCAL.start(
                [build_path("preload/command/rspreload"), "doctor", pid], settings
            ) as it:
                it.wait()
        return "\n".join(re.findall(r"(?m)^(?:PROBLEM|note) +((?:device|sandbox): .*)", it.output))

    def test_doctor_names_what_is_missing(self):
        self.assertNotRegex(self.problems_of("true"), "device:|cannot see")
        self.assertIn("no address in this network namespace", self.problems_of("true", "--net"))
        for folder, expected in (
            ("/dev/infiniband", "cannot see /dev/infiniband"),
            ("/sys/class", "cannot see it in /sys"),
        ):
            self.assertIn(expected, self.problems_of(f"mount -t tmpfs none {folder}"))


if __name__ == "__main__":
    unittest.main()
