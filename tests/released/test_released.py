"""A peer that runs a released version works, and what that version reported is still reported."""

import json
import os
import re
import unittest
from pathlib import Path

from apps.deployment import Deployment
from faults.workload import Streams, finish
from support import LOCAL, build_path, free_port, wait_until

RELEASE = os.environ["TEST_RELEASE"]
SOURCE = Path(__file__).parents[2]
RELEASED = build_path(f"released-{RELEASE}")
LIBRARY = "preload/librspreload.so"
COMMAND = "preload/command/rspreload"
OLD, NEW = RELEASED / "build", build_path("")
CONNECTIONS = 2
SETTLED = {"lane", "peer-version", "peer-silent"}


def setUpModule():
    if (OLD / COMMAND).exists() and (OLD / LIBRARY).exists():
        return
    RELEASED.mkdir(exist_ok=True)
    archive = RELEASED / "source.tar"
    LOCAL.run(["git", "-C", SOURCE, "archive", "-o", archive, RELEASE])
    LOCAL.run(["tar", "-xf", archive, "-C", RELEASED])
    LOCAL.run(["meson", "setup", "-Dtests=false", OLD, RELEASED], timeout=600)
    LOCAL.run(["ninja", "-C", OLD, LIBRARY, COMMAND], timeout=1200)


def members(value, path=""):
    """Every member's place in a JSON value, with its type. One that is null shows no type."""
    if isinstance(value, dict):
        return {each for name in value for each in members(value[name], f"{path}.{name}")}
    if isinstance(value, list):
        return {each for item in value for each in members(item, f"{path}[]")}
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


def series(metrics):
    """Each metric's type, and each series without its value."""
    types = re.findall(r"^# TYPE .*", metrics, re.MULTILINE)
    return {*types, *re.findall(r"^(\w.*) \S+$", metrics, re.MULTILINE)}


class Released(unittest.TestCase):
    def start(self, server_build, client_build):
        deployment = Deployment(os.environ["TEST_TRANSPORT"])
        self.addCleanup(deployment.remove)
        place = [deployment.address, free_port()]
        server, client = (
            self.enterContext(
                Streams(
                    [role, *place], deployment.env() | {"LD_PRELOAD": str(build / LIBRARY)}, host
                )
            )
            for role, build, host in (
                ("listen", server_build, LOCAL),
                ("connect", client_build, deployment.client),
            )
        )
        for end in (server, client):
            end.ask("pace", 300)
        client.ask("open", CONNECTIONS)
        server.await_open(CONNECTIONS)
        return server, client

    def status(self, build, end, form):
        return end.host.run([build / COMMAND, "status", end.pid, form])

    def outcomes(self, end):
        connections = json.loads(self.status(NEW, end, "--json"))["connections"]
        return [each["reason"] if each["transport"] == "tcp" else "lane" for each in connections]

    def meet(self, server_build, client_build):
        ends = self.start(server_build, client_build)
        for end, build in zip(ends, (server_build, client_build), strict=True):
            wait_until(
                lambda end=end: (
                    [each in SETTLED for each in self.outcomes(end)] == [True] * CONNECTIONS
                ),
                "a lane, or a reason that blames the peer",
            )
            end.await_bytes(10_000)
            [process] = json.loads(self.status(NEW, end, "--json"))["processes"]
            self.assertEqual(process["old_library"], build == OLD)
        finish(*reversed(ends))

    def test_released_server(self):
        self.meet(OLD, NEW)

    def test_released_client(self):
        self.meet(NEW, OLD)

    def test_released_processes_are_turned_off_or_named(self):
        server, client = self.start(OLD, OLD)
        server.await_lanes()
        with LOCAL.start([NEW / COMMAND, "off", server.pid]) as command:
            if command.wait():
                self.assertEqual(RELEASE, "a00dab7")
                self.assertIn("takes no orders", command.errors)
            else:
                server.await_tcp()
                self.assertEqual(self.outcomes(server), ["off"] * CONNECTIONS)
        finish(client, server)

    def test_status_fields_and_metrics_stay(self):
        reports = {}
        for library in (OLD, NEW):
            server, client = self.start(library, library)
            server.await_lanes()
            for command in {library, NEW}:
                metrics = self.status(command, server, "--prometheus")
                reports[library, command] = members(
                    json.loads(self.status(command, server, "--json"))
                ) | series(metrics.replace(f'"{server.pid}"', "PID"))
            finish(client, server)
        self.assertIn(".connections[].transport: str", reports[OLD, OLD])
        self.assertEqual(reports[OLD, OLD] - reports[OLD, NEW], set())
        self.assertEqual(reports[OLD, OLD] - reports[NEW, NEW], set())


if __name__ == "__main__":
    unittest.main()
