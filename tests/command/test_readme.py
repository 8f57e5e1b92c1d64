"""Runs the README's commands as they stand, on this build."""

import re
import unittest
from pathlib import Path

from support import LOCAL, build_path, enter_private_network, tcp_segments

ROOT = Path(__file__).parents[2]
SCRIPTS, SERVICE = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


class Readme(unittest.TestCase):
    def test_the_scripts(self):
        demo, test = (line.split()[0] for line in SCRIPTS.splitlines())
        report = LOCAL.run([ROOT / demo, "--build", build_path("")])
        self.assertRegex(report, r"without the preload: .* over tcp")
        self.assertRegex(report, r"with the preload: .* over shm")
        # The other is what runs this test.
        self.assertIn(f"stage {test} ", (ROOT / ".ci/run").read_text())

    def test_a_service_under_the_command(self):
        commands = SERVICE.replace("$PWD/build", str(build_path("")))
        self.addCleanup(LOCAL.run, f"({commands.splitlines()[-1]}) 2>/dev/null || true")
        segments = tcp_segments()
        report = LOCAL.run(f"set -e; exec 2>&1; {commands}")
        self.assertIn("requests per second", report)
        self.assertIn("shm", report)
        # On TCP, its 100,000 requests take 400,000.
        self.assertLess(tcp_segments() - segments, 100_000)


if __name__ == "__main__":
    enter_private_network()
    unittest.main()
