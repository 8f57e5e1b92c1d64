"""Checks the lease's model exhaustively in each scenario, and that its claims can fail."""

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
    "switching": scenario("lossless", "exec shut_write close begin_early lack_evidence", 1, (1, 0)),
    "early leaving": scenario("lossless", "stall begin_early", 1, (2, 0)),
    "both leaving": scenario("lossless", "stall exec stop", 2, (1, 1)),
    "full leg": scenario("lossless", "stall exec", 1, (3, 0)),
    "dropping": scenario("lossless", "stall drop_lane", 2, (2, 0)),
    "reading in turn": scenario("lossless", "spawn take_turns", 1, (2, 0)),
    "shutdowns": scenario("lossless", "shut_write shut_read", 2, (2, 0)),
    "close": scenario("lossless", "stall close", 2, (1, 1)),
    "death": scenario("lossless", "stall spawn exec shut_write close die", 1, (2, 1)),
    "death after a stop": scenario("lossless", "spawn exec drop_lane stop die", 1, (2, 0)),
    "early death": scenario("lossless", "spawn die begin_early", 1, (1, 1)),
    "three leases": scenario("lossless", "stall spawn renew", 2, (2, 0)),
    "stale bytes": scenario("lossless", "age renew", 0, (2, 0)),
    "unseen reader": scenario("lossless", "age read_unseen shut_write close", 2, (1, 0)),
    "early unseen reader": scenario("lossless", "age read_unseen begin_early", 1, (2, 0)),
    "spare": scenario("lossless", "shut_write close reuse", 1, (1, 1)),
    "spare or next lease": scenario("lossless", "stall close renew reuse", 2, (1, 0)),
    "lossy hand-over": scenario("lossy", "spawn stop", 1, (2, 0)),
    "lossy switching": scenario("lossy", "exec begin_early", 1, (1, 0)),
    "lossy death": scenario("lossy", "exec close die", 1, (1, 0)),
    "lossy death at rest": scenario("lossy", "rest die", 0, (1, 0)),
    "break at rest": scenario("lossy", "rest break", 0, (1, 0)),
    "lossy unseen reader": scenario("lossy", "age read_unseen close", 2, (1, 0)),
    "lossy ending": scenario("lossy", "shut_write close", 1, (1, 0)),
    "lossy spare": scenario("lossy", "close reuse", 1, (1, 0)),
    "break and death": scenario("lossy", "break die", 0, (2, 1)),
    "early break": scenario("lossy", "break begin_early", 0, (2, 0)),
    "break and hand-over": scenario("lossy", "break spawn", 1, (1, 0)),
}

LONG_SCENARIOS = {
    "every call": scenario("lossless", "age spawn exec stop shut_write shut_read close", 2, (1, 1)),
    "early calls": scenario(
        "lossless", "exec shut_write close begin_early lack_evidence", 2, (1, 1)
    ),
    "early calls and death": scenario(
        "lossless", "spawn exec shut_write close die begin_early lack_evidence", 1, (1, 1)
    ),
    "two calls and death": scenario("lossless", "stall shut_write close die", 2, (2, 1)),
    "three shutdowns": scenario("lossless", "shut_write shut_read", 3, (2, 0)),
    "leases and endings": scenario("lossless", "age spawn renew close reuse", 2, (1, 1)),
    "unseen reader and endings": scenario(
        "lossless", "age read_unseen shut_write shut_read close", 3, (1, 0)
    ),
    "lossy shutdown": scenario("lossy", "spawn shut_read", 2, (1, 0)),
    "lossy half-close": scenario("lossy", "stall shut_write", 2, (1, 0)),
    "lossy leases": scenario("lossy", "age renew", 0, (2, 0)),
    "closes": scenario("lossless", "spawn stop close", 2, (1, 1)),
    "lossy calls": scenario("lossy", "exec stop shut_write shut_read close", 2, (1, 0)),
    "lossy calls and death": scenario("lossy", "exec stop shut_write close die", 1, (1, 0)),
    "calls at rest": scenario("lossy", "rest spawn shut_write close die", 1, (1, 0)),
    "break and calls at rest": scenario("lossy", "rest break shut_write close", 1, (1, 0)),
    "lossy leaving": scenario("lossy", "stall spawn close stop", 2, (1, 0)),
    "lossy stale bytes": scenario("lossy", "age read_unseen shut_write", 2, (2, 0)),
    "break and a stopped peer": scenario("lossy", "break spawn shut_write close stop", 1, (1, 0)),
    "lossy early calls": scenario("lossy", "spawn shut_write close die begin_early", 1, (1, 0)),
    "lossy spare or next lease": scenario("lossy", "stall close renew reuse", 2, (1, 0)),
    "break and both leaving": scenario("lossy", "break stall exec stop", 2, (1, 0)),
    "break and both ending": scenario("lossy", "break shut_write close", 2, (1, 0)),
    "break and early leaving": scenario("lossy", "break exec begin_early", 1, (1, 0)),
    "break, call and death": scenario("lossy", "break exec shut_write close die", 1, (1, 0)),
    "break and leases": scenario("lossy", "break stall renew", 1, (1, 0)),
}

# Each difference from TCP that the claims allow, and a scenario that needs it.
FORCED = {
    "STOPPED_WRITER": "both leaving",
    "DEAD_WRITER": "death after a stop",
    "KILLED_OVER_VERBS": "lossy death",
    "BROKEN_WHILE_CHANGING": "break and hand-over",
}

# The product breaks a claim in each of these, and docs/protocols/leases.md says how. Once it is
# mended, the scenario moves to those above.
OPEN_FAULTS = {
    "unseen reader, killed writer": scenario("lossless", "age read_unseen die", 1, (1, 0)),
    "unguarded holder, killed writer": scenario(
        "lossless", "exec stop die begin_early lack_evidence", 1, (1, 0)
    ),
    "unseen reader meets the header": scenario("lossy", "age read_unseen close stop", 2, (1, 0)),
    "seen and unseen reads": scenario("lossless", "age read_unseen take_turns", 1, (2, 0)),
    "both holders read": scenario("lossless", "spawn stop take_turns", 1, (2, 0)),
    "writer stopped halfway": scenario("lossless", "stall spawn stop stop_long", 2, (2, 0)),
    "killed while leaving": scenario("lossless", "spawn die die_midway", 1, (2, 0)),
    "unseen reader closes early": scenario("lossless", "age read_unseen close", 2, (2, 0)),
}

PLANTED_FAULTS = {
    "NEWS_BEFORE_DELIVERY": "both leaving",
    "POSITION_BEFORE_FOLLOW": "lossy hand-over",
    "NO_GUARD": "lossy death",
    "NO_GUARDING_HEADER": "death after a stop",
    "HEADER_BEFORE_REACHED": "early break",
    "EARLY_FIN": "shutdowns",
    "NO_SKIP": "break and death",
    "DOUBT_IGNORED": "break and hand-over",
    "NO_ROOM_MADE": "full leg",
    "HOLDER_FORGOTTEN": "closes",
    "EARLY_SHUT_READ": "lossy shutdown",
    "UNSURE_REPORT": "lossy hand-over",
    "LEADER_WAITS": "both leaving",
    "NO_EPOCHS": "three leases",
    "UNREAD_KEPT": "spare",
    "EARLY_RENEW": "three leases",
    "NO_LOOK_AFTER_SEND": "death",
    "CREDIT_FORGOTTEN": "break and hand-over",
    "RESEND_DROPPED": "lossy hand-over",
    "ERROR_USED_UP": "lossy death",
    "NO_PROBES": "early break",
    "FIN_OVERTAKES": "lossy half-close",
    "COPY_DROPPED_EARLY": "death",
    "READER_IGNORES_AGE": "lossy leases",
    "WRITER_IGNORES_AGE": "stale bytes",
    "UNSEEN_READ_IGNORED": "unseen reader",
    "STAND_IN_COPIES": "death",
    "CLOSED_COMES_LAST": "spare or next lease",
    "NO_ABORT": "closes",
    "LATE_RESEND_IGNORED": "death",
    "NO_CROSSING": "lossy unseen reader",
    "SKIP_BEFORE_RESEND": "death after a stop",
    "RESEND_POSITION_GUESSED": "early leaving",
    "NO_END": "lossy ending",
    "CLOSED_END_WAITS": "break, call and death",
    "RESTS_WITH_KEPT_BYTES": "lossy death at rest",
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
        settings = {"FAULT": 0, "FORBIDDEN": 0} | settings
        environment = os.environ | {name: str(value) for name, value in settings.items()}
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

    def refute(self, name, settings):
        with self.subTest(name):
            self.assertIn("pan:1: assertion violated", self.pan(settings, "-n", "-w20"))

    def test_planted_faults_are_caught(self):
        for fault, name in PLANTED_FAULTS.items():
            self.refute(fault, (SCENARIOS | LONG_SCENARIOS)[name] | {"FAULT": DEFINITIONS[fault]})

    def test_forced_differences_are_reachable(self):
        for difference, name in FORCED.items():
            self.refute(difference, SCENARIOS[name] | {"FORBIDDEN": DEFINITIONS[difference]})

    def test_open_faults_are_still_open(self):
        for name, settings in OPEN_FAULTS.items():
            self.refute(name, settings)
            print("open fault:", name, flush=True)


if __name__ == "__main__":
    unittest.main()
