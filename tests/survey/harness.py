"""Echo services and their clients, on a host of their own."""

import json
import os
import pty
import subprocess
import sys
import unittest
from typing import Any

from command.harness import RSPRELOAD, CommandTest, environment
from containers.namespaces import become_router
from support import LOCAL, Host, Process, build_path, free_port
from support.hosts import Environment

ECHO = build_path("tests/survey/echo")
STATIC_ECHO = build_path("tests/survey/static_echo")


class ServiceTest(CommandTest):
    def setUp(self) -> None:
        super().setUp()
        self.started: list[Process] = []
        self.addCleanup(self.stop_all)

    def stop_all(self) -> None:
        while self.started:
            self.started.pop().stop()

    def run_on(self, host: Host, command: list[object], env: Environment) -> Process:
        process = host.start(command, env)
        self.started.append(process)
        return process

    def serve(
        self,
        *options: str,
        env: Environment = None,
        host: Host = LOCAL,
        program: object = ECHO,
        port: int = 0,
    ) -> tuple[Process, int]:
        port = port or free_port()
        server = self.run_on(host, [program, "serve", port, *options], env)
        server.wait_for_port(port)
        return server, port

    def ask(
        self,
        port: int,
        shape: tuple[int, int, int],
        env: Environment = None,
        to: str = "127.0.0.1",
        host: Host = LOCAL,
        program: object = ECHO,
    ) -> Process:
        """`shape` is the connections, the requests on each, and the gap in microseconds."""
        client = self.run_on(host, [program, "ask", to, port, *shape], env)
        client.wait_for_output("asking")
        return client

    def report(self, *words: object, status: int = 0, **env: str) -> Any:
        output, errors = self.rspreload(*map(str, words), "--json", status=status, **env)
        self.assertNotIn("\r", errors)
        self.assertEqual(output.count("\n"), 1)
        return json.loads(output)

    def on_terminal(self, *words: object) -> tuple[str, str]:
        """The output, and what a terminal gets as standard error."""
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        command = [RSPRELOAD, *map(str, words)]
        done = subprocess.run(
            command, env=environment(), stdout=subprocess.PIPE, stderr=theirs, check=False
        )
        os.write(theirs, b"$")
        shown = b""
        while not shown.endswith(b"$"):
            shown += os.read(ours, 1 << 16)
        return done.stdout.decode(), shown[:-1].decode()


def main() -> None:
    """In namespaces where the command sees no process and no socket of another test."""
    if "Verbs" not in sys.argv:
        if os.getpid() != 1:
            as_root = ["--map-root-user"] if os.geteuid() else []
            kinds = ["--pid", "--fork", "--kill-child", "--mount-proc"]
            os.execvp("unshare", ["unshare", *as_root, *kinds, *sys.orig_argv])
        become_router()
    unittest.main(verbosity=2)
