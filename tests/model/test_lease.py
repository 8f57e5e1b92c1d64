"""Checks the lease's model exhaustively in each scenario, and that it catches planted faults."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

MODELS = sorted(Path(__file__).parent.glob("*.pml"))
DEFINITIONS = dict(
    re.findall(r"#define (\w+) (\d+)", "".join(model.read_text() for model in MODELS))
)


def scenario(lane, allowed, calls, sent):
    """Of the allowed calls, `calls` are made in all. A death and a break are extra."""
    return {
        "LOSSY": int(lane == "lossy"),
        "ALLOWED": sum(int(DEFINITIONS["MAY_" + name.upper()]) for name in allowed.split()),
        "CALLS": calls,
        "BYTES_OUT": sent[0],
        "BYTES_BACK": sent[1],
    }


SCENARIOS = {
    "switching": scenario("lossless", "exec shut_write close begin_early be_blind", 2, (1, 0)),
    "both leaving": scenario("lossless", "stall spawn exec", 2, (1, 1)),
    "full leg": scenario("lossless", "stall exec", 1, (3, 0)),
    "shutdowns": scenario("lossless", "shut_write shut_read", 3, (2, 0)),
    "closes": scenario("lossless", "stall shut_write close close_shared", 2, (1, 1)),
    "death": scenario("lossless", "spawn exec close die", 1, (2, 1)),
    "early death": scenario("lossless", "exec die begin_early", 1, (1, 1)),
    "three leases": scenario("lossless", "stall spawn renew", 2, (2, 0)),
    "lossy hand-over": scenario("lossy", "spawn", 1, (2, 0)),
    "lossy leaving": scenario("lossy", "stall exec close", 2, (1, 0)),
    "lossy half-close": scenario("lossy", "stall shut_write", 2, (1, 0)),
    "lossy switching": scenario("lossy", "exec begin_early", 1, (1, 0)),
    "lossy ending": scenario("lossy", "shut_write close close_shared", 2, (1, 0)),
    "lossy death": scenario("lossy", "exec shut_write die", 1, (1, 0)),
    "lossy leases": scenario("lossy", "stall renew", 1, (2, 0)),
    "break and death": scenario("lossy", "break die", 0, (2, 1)),
    "early break": scenario("lossy", "break begin_early", 0, (2, 0)),
    "break and hand-over": scenario("lossy", "break stall spawn exec", 1, (1, 0)),
    "break and ending": scenario("lossy", "break shut_write close", 2, (1, 0)),
}

LONG_SCENARIOS = {
    "every call": scenario(
        "lossless", "stall spawn exec shut_write shut_read close close_shared", 2, (1, 1)
    ),
    "early calls and death": scenario(
        "lossless", "spawn exec shut_write close die begin_early", 1, (1, 1)
    ),
    "leases and endings": scenario("lossless", "stall spawn renew close", 2, (1, 1)),
    "lossy calls": scenario("lossy", "shut_write shut_read close_shared", 2, (1, 0)),
    "lossy early calls": scenario("lossy", "spawn shut_write close die begin_early", 1, (1, 0)),
    "break and both leaving": scenario("lossy", "break stall exec", 2, (1, 0)),
    "break and early leaving": scenario("lossy", "break exec begin_early", 1, (1, 0)),
    "break, call and death": scenario("lossy", "break exec shut_write close die", 1, (1, 0)),
    "break and leases": scenario("lossy", "break stall renew", 1, (1, 0)),
}

FAULTS = {
    "NEWS_BEFORE_DELIVERY": "both leaving",
    "POSITION_BEFORE_FOLLOW": "lossy hand-over",
    "NO_GUARD": "death",
    "NO_GUARDING_HEADER": "death",
    "HEADER_BEFORE_REACHED": "lossy switching",
    "EARLY_FIN": "shutdowns",
    "NO_SKIP": "break and death",
    "DOUBT_IGNORED": "break and hand-over",
    "NO_ROOM_MADE": "full leg",
    "HOLDER_FORGOTTEN": "closes",
    "EARLY_SHUT_READ": "shutdowns",
    "UNSURE_REPORT": "lossy hand-over",
    "LEADER_WAITS": "both leaving",
    "NO_EPOCHS": "three leases",
    "UNREAD_KEPT": "three leases",
    "EARLY_RENEW": "three leases",
    "NO_LOOK_AFTER_SEND": "death",
    "CREDIT_FORGOTTEN": "break and hand-over",
    "RESEND_DROPPED": "lossy hand-over",
    "ERROR_USED_UP": "early death",
    "COPY_KEPT_TOO_LONG": "lossy hand-over",
    "NO_PROBES": "early break",
    "FIN_OVERTAKES": "lossy half-close",
}


class Model(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = tempfile.mkdtemp()
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        for model in MODELS:
            shutil.copy(model, cls.folder)
        for command in "spin -a lease.pml", "cc -O1 -w -DSAFETY -DNOREDUCE -DNOFAIR -o pan pan.c":
            subprocess.run(command.split(), cwd=cls.folder, check=True)

    def pan(self, settings, *options):
        environment = os.environ | {"FAULT": "0"} | {k: str(v) for k, v in settings.items()}
        return subprocess.run(
            ["./pan", *options], cwd=self.folder, env=environment, capture_output=True, text=True
        ).stdout

    def verify(self, scenarios):
        for name, settings in scenarios.items():
            with self.subTest(name):
                report = self.pan(settings, "-n", "-w22")
                if "errors: 0" not in report:
                    trail = self.pan(settings, "-r", "-S")
                    self.fail("\n".join(re.findall(r"pan:1.*|.* at [01]:.*", report + trail)))
                self.assertNotRegex(report, "not completed|depth too small")
                states = re.search(r"\S+ states", report[report.index("errors: 0") :])[0]
                print(name, states, flush=True)

    def test_promises_hold(self):
        self.verify(LONG_SCENARIOS if os.environ.get("TEST_LONG") else SCENARIOS)

    def test_planted_faults_are_caught(self):
        for fault, name in FAULTS.items():
            with self.subTest(fault):
                report = self.pan(SCENARIOS[name] | {"FAULT": DEFINITIONS[fault]}, "-n", "-w20")
                self.assertIn("pan:1: assertion violated", report)


if __name__ == "__main__":
    unittest.main()
