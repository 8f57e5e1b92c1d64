"""Builds the packages here, and has a lab host of their own try them (lab_host.py)."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]


class InLab(unittest.TestCase):
    def test_installed(self):
        with tempfile.TemporaryDirectory() as name:
            folder, build = Path(name), Path(name, "build")
            for options in ([], ["--rpm"]):
                subprocess.run(
                    [ROOT / "scripts/package", *options, "--build", build, folder], check=True
                )
            system = ["--prefix=/usr", "-Dtests=false", "-Dreplace_system=true"]
            subprocess.run(["meson", "setup", *system, folder / "replacing", ROOT], check=True)
            install = ["meson", "install", "--quiet", "--destdir", folder / "system"]
            subprocess.run([*install, "-C", folder / "replacing"], check=True)
            guest = ["env", f"PYTHONPATH={ROOT}/tests", f"PACKAGES={folder}", sys.executable]
            guest += ["-m", "unittest", "-v", "install.lab_host"]
            lab = subprocess.run([ROOT / "scripts/lab", "--timeout", "1500", *guest], check=False)
            self.assertEqual(lab.returncode, 0)


if __name__ == "__main__":
    unittest.main()
