"""Runtimes whose calls do not simply pass through libc's names."""

import os
import shutil
import sys
from pathlib import Path

from apps.scenario import PROGRAMS, WORK, EchoScenario, main

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rspreload")
BUN = shutil.which("bun") or CACHE / "bun/bin/bun"
PYTHON = [sys.executable, PROGRAMS / "asyncio_echo.py"]


class Bun(EchoScenario):
    """It waits by the system call instruction, so what it reads must stay on TCP."""

    def test_sockets(self):
        program = [BUN, PROGRAMS / "bun_echo.js"]
        self.echo(program, program, WORK // 2, self.on_any_path)

    def test_sockets_with_a_peer_that_can_have_lanes(self):
        program = [BUN, PROGRAMS / "bun_echo.js"]
        self.echo(PYTHON, program, WORK // 2, self.on_any_path)

    def test_http(self):
        program = [BUN, PROGRAMS / "http_echo.js"]
        self.echo(program, program, WORK, self.on_any_path)


class Php(EchoScenario):
    """It loads its extensions with RTLD_DEEPBIND, which binds them to libc itself."""

    def test_sockets_extension(self):
        program = ["php", "-n", "-d", "extension=sockets", PROGRAMS / "socket_echo.php"]
        self.echo(program, program, 2 * WORK, self.on_lanes)


if __name__ == "__main__":
    main()
