"""A host of the test's own: its /etc, its processes, and the build installed in a folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path

from support import build_path

LOADER_LIST = Path("/etc/ld.so.preload")
SETTINGS = Path("/etc/rdma/rsocket")
GUEST = Path(__file__).with_name("guest.c")
HAS_MAIN_LIBRARY = 3

Word = str | Path | int


def run(*command: Word, **env: str) -> tuple[int, str, str]:
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    return done.returncode, done.stdout, done.stderr


def main() -> None:
    """Runs the tests as the first process of new namespaces, over a copy of /etc."""
    if "TEST_HOST" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
            unshare += ["--map-root-user"] * bool(os.getuid())
            env = os.environ | {"TEST_HOST": folder}
            sys.exit(subprocess.call([*unshare, sys.executable, *sys.argv], env=env))
    assert os.getpid() == 1
    top = Path(os.environ["TEST_HOST"])
    run("cp", "-a", "/etc", top)
    subprocess.run(["mount", "--bind", top / "etc", "/etc"], check=True)
    install = ["meson", "install", "--quiet", "--no-rebuild", "--destdir", f"{top}/installed"]
    subprocess.run([*install, "-C", str(build_path(""))], check=True)
    unittest.main()


class HostTest(unittest.TestCase):
    def setUp(self) -> None:
        self.top = Path(os.environ["TEST_HOST"])
        assert (self.top / "etc").samefile("/etc")
        [self.command] = self.top.glob("installed/**/bin/rspreload")
        [self.preload] = self.top.glob("installed/**/rsocket/librspreload.so")
        self.line = f"{self.preload.parent}/$LIB/librspreload.so"
        shutil.rmtree(SETTINGS, ignore_errors=True)
        SETTINGS.mkdir(parents=True)
        self.addCleanup(LOADER_LIST.unlink, missing_ok=True)

    def rspreload(self, *words: Word, status: int = 0, **env: str) -> str:
        result, output, errors = run(self.command, *words, **env)
        self.assertEqual(result, status, output + errors)
        return output + errors

    def compiled(self, name: str, compiler: Sequence[Word], source: Path = GUEST) -> Path:
        program = self.top / name
        if not program.exists():
            result, _, errors = run(compiler[0], source, "-o", program, *compiler[1:])
            self.assertEqual(result, 0, errors)
        return program
