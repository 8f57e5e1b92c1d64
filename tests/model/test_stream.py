"""Checks the stream's model exhaustively in each scenario, and that it catches planted faults."""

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
    """Of the allowed pins, shutdowns and closes, `calls` are made in all. A death is extra."""
    return {
        "LOSSY": int(lane == "lossy"),
        "ALLOWED": sum(int(DEFINITIONS["MAY_" + name.upper()]) for name in allowed.split()),
        "CALLS": calls,
        "BYTES_OUT": sent[0],
        "BYTES_BACK": sent[1],
    }


SCENARIOS = {
    "hand-back": scenario("lossless", "pin be_blind", 2, (3, 1)),
    "shutdowns": scenario("lossless", "pin shut_write shut_read", 3, (2, 0)),
    "closes": scenario("lossless", "shut_write close close_shared", 2, (2, 1)),
    "death": scenario("lossless", "pin shut_write die", 2, (2, 1)),
    "lossy hand-back": scenario("lossy", "pin", 2, (2, 1)),
    "lossy ending": scenario("lossy", "shut_write close close_shared", 2, (1, 0)),
    "lossy death": scenario("lossy", "pin shut_write die", 1, (1, 0)),
    "break": scenario("lossy", "break", 0, (2, 1)),
    "break and death": scenario("lossy", "break die", 0, (2, 0)),
    "break and hand-back": scenario("lossy", "break pin", 1, (1, 0)),
    "break and ending": scenario("lossy", "break shut_write close", 1, (1, 0)),
}

LONG_SCENARIOS = {
    "every call": scenario("lossless", "pin shut_write shut_read close close_shared", 3, (2, 1)),
    "closes and death": scenario("lossless", "pin shut_write close close_shared die", 2, (2, 1)),
    "lossy calls": scenario("lossy", "pin shut_write shut_read close", 2, (1, 0)),
    "break and both leaving": scenario("lossy", "break pin close_shared", 2, (2, 0)),
    "break and two endings": scenario("lossy", "break shut_write close", 2, (1, 0)),
    "break, call and death": scenario("lossy", "break pin shut_write close die", 1, (1, 0)),
}

FAULTS = {
    "UNCONFIRMED_SWITCH": "break",
    "RESEND_FROM_RELEASED": "lossy hand-back",
    "NO_GUARD": "death",
    "EARLY_FIN": "shutdowns",
    "NO_SKIP": "break",
    "DOUBT_IGNORED": "break and hand-back",
    "NO_ROOM_MADE": "hand-back",
    "HOLDER_FORGOTTEN": "closes",
    "EARLY_SHUT_READ": "shutdowns",
}


class Model(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = tempfile.mkdtemp()
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        for model in MODELS:
            shutil.copy(model, cls.folder)
        for command in "spin -a stream.pml", "cc -O1 -w -DSAFETY -DNOREDUCE -DNOFAIR -o pan pan.c":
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
                print(name, re.search(r"\S+ states", report[report.index("errors: 0") :])[0])

    def test_promises_hold(self):
        self.verify(LONG_SCENARIOS if os.environ.get("TEST_LONG") else SCENARIOS)

    def test_planted_faults_are_caught(self):
        for fault, name in FAULTS.items():
            with self.subTest(fault):
                report = self.pan(SCENARIOS[name] | {"FAULT": DEFINITIONS[fault]}, "-n", "-w20")
                self.assertIn("pan:1: assertion violated", report)


if __name__ == "__main__":
    unittest.main()
