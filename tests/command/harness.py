"""Runs the command, and a small pair of programs under it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.product import build_path, preload_env

RSPRELOAD = str(build_path("preload/command/rspreload"))

# For each line of input it echoes a block over one connection; it prints its port first.
TALKER = """
import os, socket, sys
block = bytes(8192)
def take(end): return end.recv(len(block), socket.MSG_WAITALL)
listener = socket.create_server((sys.argv[1], 0))
address = listener.getsockname()
if os.fork() == 0:
    served = listener.accept()[0]
    while data := take(served): served.sendall(data)
    os._exit(0)
client = socket.create_connection(address)
print(os.getpid(), address[1], client.getsockname()[1], flush=True)
for line in sys.stdin:
    client.sendall(block)
    print(take(client) == block, flush=True)
client.close()
os.wait()
"""
BLOCK = 8192


def environment(**more: str) -> dict[str, str]:
    """A sanitizer's runtime stays in LD_PRELOAD, ahead of what the command adds."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RSPRELOAD_")}
    if runtime := os.environ.get("TEST_SANITIZER_RUNTIME"):
        env |= preload_env() | {"LD_PRELOAD": runtime}
    return env | more


class Actor(subprocess.Popen[str]):
    """A running actor.py. Calling it gives an expression's value there."""

    def __init__(self, env: dict[str, str], folder: Path | None = None) -> None:
        command = [sys.executable, "-S", str(Path(__file__).with_name("actor.py"))]
        pipe = subprocess.PIPE
        super().__init__(
            command, env=env, cwd=folder, stdin=pipe, stdout=pipe, text=True, start_new_session=True
        )
        self("0")

    def __call__(self, expression: str) -> Any:
        assert self.stdout
        print(expression, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())

    def end(self) -> None:
        os.killpg(self.pid, signal.SIGKILL)
        self.communicate()


class CommandTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name: str, text: str, mode: int = 0o644) -> str:
        path = self.folder / name
        path.write_text(text)
        path.chmod(mode)
        return str(path)

    def rspreload(self, *words: str, status: int = 0, **env: str) -> tuple[str, str]:
        done = subprocess.run(
            [RSPRELOAD, *words],
            env=environment(**env),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout, done.stderr

    def start(self, *words: str) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [RSPRELOAD, *words], env=environment(), stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def start_talker(
        self, *options: str, host: str = "127.0.0.1", prefix: Sequence[str] = ()
    ) -> None:
        self.talker = self.start(
            "run", *options, "--", *prefix, sys.executable, "-Sc", TALKER, host
        )
        assert self.talker.stdout
        self.pid, self.port, self.client_port = self.talker.stdout.readline().split()
        self.blocks = 0

    def talk(self) -> dict[str, Any]:
        """Moves one block, and returns the client's connection as `status` shows it."""
        assert self.talker.stdin
        assert self.talker.stdout
        print(file=self.talker.stdin, flush=True)
        self.assertEqual(self.talker.stdout.readline(), "True\n")
        self.blocks += 1
        connections = json.loads(self.rspreload("status", self.pid, "--json")[0])["connections"]
        [own] = [
            row
            for row in connections
            if row["pid"] == int(self.pid) and row["peer"].endswith(f":{self.port}")
        ]
        return dict(own)
