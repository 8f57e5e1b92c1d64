"""The command on a host with an RDMA device."""

import os
import unittest

from command.harness import BLOCK, CommandTest
from support.network import wait_until


class Verbs(CommandTest):
    def setUp(self):
        super().setUp()
        self.rspreload("keygen", "key")
        self.rule = f"auto any *:* via=verbs after=0 key={self.folder}/key"

    def test_status_and_summary_show_verbs(self):
        self.start_talker("--summary", "--rule", self.rule, host=os.environ["TEST_RDMA_ADDRESS"])
        wait_until(lambda: self.talk()["lane_received"], "bytes on the lane")
        row = self.talk()
        self.assertEqual(row["transport"], "verbs")
        self.assertEqual(row["lane_sent"] + row["tcp_sent"], self.blocks * BLOCK)
        self.assertIn("2 verbs", self.rspreload("doctor", self.pid)[0])
        self.assertRegex(self.talker.communicate("")[1], r"verbs +2 ")

    def test_doctor_finds_the_device(self):
        output = self.rspreload("doctor", RSPRELOAD_RULES=self.rule)[0]
        self.assertRegex(output, r"ok +device: \S+ port \d .* is active")
        self.assertIn("rdma_ucm is loaded", output)

    def test_doctor_finds_a_sandbox(self):
        hide = "mount -t tmpfs none /dev/infiniband && ulimit -l 64 && echo && read line"
        process = self.start("run", "--rule", self.rule, "unshare", "-rm", "sh", "-c", hide)
        self.assertEqual(process.stdout.readline(), "\n")
        output = self.rspreload("doctor", str(process.pid), status=1)[0]
        self.assertRegex(output, r"PROBLEM sandbox: it cannot see /dev/infiniband.*\n +to mend")
        self.assertIn("PROBLEM locked memory: 64 KiB", output)
        self.assertIn("PrivateUsers", output)

    def test_libibverbs_warns_in_our_log_alone(self):
        for level in ("error", "info"):
            log = self.folder / level
            settings = [
                "RDMAV_DRIVERS=absent",
                f"RSPRELOAD_LOG={level}",
                f"RSPRELOAD_LOG_FILE={log}",
            ]
            rule = ("--rule", "auto any *:* via=verbs key=none timeout=20s")
            self.start_talker(
                *rule, host=os.environ["TEST_RDMA_ADDRESS"], prefix=["env", *settings]
            )
            wait_until(lambda: self.talk()["lane_received"], "bytes on the lane")
            self.assertEqual(self.talker.communicate("")[1], "")
        self.assertIn("couldn't load driver", log.read_text())


if __name__ == "__main__":
    unittest.main()
