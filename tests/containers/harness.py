"""The base of the container tests."""

import json
import re
import sys
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from support import Host, Process
from support.hosts import Command, Environment

from .layouts import PORT, PROXY_PORT, Layout
from .namespaces import Site, become_router

HERE = Path(__file__).parent
PYTHON = "/usr/bin/python3"
RUNS = 8
# For a stream that must stay on TCP: long enough for an attempt to pair to end.
BRIEFLY = ["--patience", "1.5"]

# The options of the client, and of the server.
SHAPES = {
    "both": (["--sends=up", "--expects=down"], ["--sends=down", "--expects=up"]),
    "upload": (["--sends=up"], ["--expects=up"]),
    "download": (["--expects=down"], ["--sends=down"]),
    "request": (["--request", "--expects=down"], ["--request", "--sends=down"]),
    "sendfile": (["--sendfile", "--sends=up"], ["--expects=up"]),
}


def report_of(process: Process) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(process.finish(300))
    return report


def reasons_of(process: Process) -> list[str]:
    return re.findall(r"stays on tcp: (\S+)", process.errors)


class ContainerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.site = self.enterContext(Site())

    def start(self, host: Host, command: Command, env: Environment = None) -> Process:
        """Under the preload, with the directory, unless `env` is given."""
        process = host.start(command, self.site.env() if env is None else env)
        self.site.callback(self._stop, process)
        return process

    def _stop(self, process: Process) -> None:
        process.stop()
        # The runner shows this only when the test has failed.
        print(f"--- {process.name[-200:]}\n{process.errors[-2000:]}", file=sys.stderr)

    def script(self, name: str, *arguments: object) -> list[object]:
        return [PYTHON, "-IS", self.site.copy(HERE / name), *arguments]

    def listen(
        self, host: Host, where: str, port: int, *options: object, env: Environment = None
    ) -> Process:
        server = self.start(host, self.script("talker.py", "listen", where, port, *options), env)
        server.wait_for_port(port)
        return server

    def start_proxy(self, layout: Layout, *options: object, env: Environment = None) -> Process:
        assert layout.proxy
        assert layout.upstream
        options += ("--upstream", *layout.upstream)
        options += ("--transparent",) * layout.proxy.keeps_privileges
        return self.listen(layout.proxy, layout.wildcard, PROXY_PORT, *options, env=env)

    def connect(self, layout: Layout, *options: object, env: Environment = None) -> Process:
        command = self.script("talker.py", "connect", layout.address, layout.port, *options)
        return self.start(layout.client, command, env)

    def stream(
        self,
        layout: Layout,
        shape: str,
        *options: object,
        client_env: Environment = None,
        server_env: Environment = None,
    ) -> tuple[Process, Process]:
        """Starts both ends. Returns the client and the server."""
        near, far = SHAPES[shape]
        server = self.listen(layout.server, layout.wildcard, PORT, *far, *options, env=server_env)
        return self.connect(layout, *near, *options, env=client_env), server

    def expect_lanes(
        self, start: Callable[..., Sequence[Process]], *arguments: object, **named: object
    ) -> Sequence[Process]:
        """Every run must pair. One is redone if a starved reader had its bytes by TCP."""
        for _ in range(RUNS):
            ends = start(*arguments, **named)
            worst = max(report_of(end)["on_tcp"] for end in ends)
            for end in ends:
                self.assertIn("has a lane", end.errors)
            if worst < 0.05:
                return ends
        self.fail(f"{worst:.0%} of the bytes were on TCP")

    def assert_on_tcp(self, *ends: Process) -> None:
        for end in ends:
            self.assertGreaterEqual(report_of(end)["on_tcp"], 1, end.errors)


def main() -> None:
    become_router()
    unittest.main(verbosity=2)
