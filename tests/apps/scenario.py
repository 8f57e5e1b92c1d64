"""The base of the application tests.

$TEST_TRANSPORT is shm, verbs or tcp. With tcp nothing is preloaded, which checks the scenario
itself: then every byte that it claims to have moved must show in TCP's counters.
"""

import contextlib
import hashlib
import os
import random
import re
import sys
import unittest
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from support import (
    LOCAL,
    Host,
    Process,
    enter_private_network,
    free_port,
    loopback_bytes,
    rdma_packets,
)
from support.hosts import Command, Environment

from .deployment import Deployment

TRANSPORT = os.environ.get("TEST_TRANSPORT", "shm")
PROGRAMS = Path(__file__).parent / "programs"
KIB, MIB = 1 << 10, 1 << 20
LARGEST_RDMA_PACKET = 4096

# Soft-RoCE's packets are in the interface's and IP's counters too, so TCP gets its own. Small
# segments keep TCP's buffers small: what they hold when the lane comes stays on TCP.
COUNTING_TABLE = """
table inet tcp_bytes {{
    counter total {{}}
    chain measure {{
        meta mark 0 counter name total
        tcp flags syn tcp option maxseg size set 536
    }}
    chain input {{
        type filter hook input priority 0; ip saddr {peer} ip protocol tcp jump measure
    }}
    chain output {{
        type filter hook output priority 0; ip daddr {peer} ip protocol tcp jump measure
    }}
}}
"""

# Emulated TCP is much faster than emulated RDMA, and would do a good part of the work while the
# ends pair. Held to a trickle, its share no longer depends on how busy the machine is.
SLOW_TCP = """
qdisc add dev eth0 root handle 1: htb
class add dev eth0 parent 1: classid 1:1 htb rate 4mbit
filter add dev eth0 parent 1: protocol ip u32 match ip protocol 6 0xff match mark 0 0xff flowid 1:1
"""


def amount(native: int, emulated: int) -> int:
    """The lab is some tens of times slower."""
    return emulated if TRANSPORT == "verbs" else native


# Work is counted in bytes rather than seconds, so that a busy machine changes no share.
WORK = amount(256, 32) * MIB
# For a writer that outruns its reader on one host. TCP takes its buffers' worth before there is a
# lane, and again if the reader lacks a core while the lane is full. They grow to tens of MiB.
ONE_WAY_WORK = 1536 * MIB
PATIENCE = amount(120, 600)


def number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    assert match, f"no {pattern!r} in:\n{text}"
    return int(match[1])


@dataclass
class Traffic:
    payload: int = 0  # the scenario sets it: no more than its programs are known to have moved
    tcp_bytes: int = 0
    rdma_packets: int = 0


class Scenario(unittest.TestCase):
    site: Deployment

    @classmethod
    def setUpClass(cls) -> None:
        cls.site = Deployment(TRANSPORT)
        cls.addClassCleanup(cls.site.remove)
        if cls.site.client is not LOCAL:
            table = COUNTING_TABLE.format(peer=cls.site.client_address)
            LOCAL.run(["nft", "-f", "-"], stdin=table.encode())
            cls.addClassCleanup(LOCAL.run, "nft delete table inet tcp_bytes")

    def start(self, host: Host, command: Command, env: Environment = None) -> Process:
        """Starts a program, under the preload unless `env` is given, until the test ends."""
        process = host.start(command, self.site.env() if env is None else env)
        self.addCleanup(self.stop, process)
        return process

    def stop(self, process: Process) -> None:
        process.stop()
        # The runner shows this only when the test has failed.
        print(f"--- {process.name[:200]}\n{process.errors[-3000:]}", file=sys.stderr)

    def serve(
        self, port: int, command: Command, host: Host = LOCAL, env: Environment = None
    ) -> Process:
        server = self.start(host, command, env)
        server.wait_for_port(port, PATIENCE)
        return server

    def start_client(self, command: Command, env: Environment = None) -> Process:
        return self.start(self.site.client, command, env)

    def run_client(self, command: Command, env: Environment = None) -> str:
        return self.start_client(command, env).finish(PATIENCE)

    def run_counting_client(self, program: str, *arguments: object) -> None:
        """One of PROGRAMS, which checks its work and prints the bytes that it has moved."""
        with self.on_lanes() as traffic:
            traffic.payload = int(self.run_client([sys.executable, PROGRAMS / program, *arguments]))

    def serve_configured(self, configuration: str, *command: object, **values: object) -> int:
        """Starts a server, not as root, with its file as the last argument. Returns the port."""
        port = free_port()
        text = configuration.format(
            address=self.site.address, port=port, folder=self.site.folder, **values
        )
        path = self.site.write(f"{port}.conf", text)
        self.serve(port, self.site.as_user(*command, path), env={})
        return port

    def random_file(self, name: str, size: int) -> tuple[Path, str]:
        """Returns its path and its SHA-256."""
        data = random.Random(name).randbytes(size)
        return self.site.write(name, data), hashlib.sha256(data).hexdigest()

    def _count(self) -> tuple[int, int]:
        tcp = loopback_bytes()
        if self.site.client is not LOCAL:
            tcp += number(r"bytes (\d+)", LOCAL.run("nft list counter inet tcp_bytes total"))
        return tcp, rdma_packets() if TRANSPORT == "verbs" else 0

    @contextlib.contextmanager
    def on_any_path(self) -> Iterator[Traffic]:
        """Only measures: for work that has to be right, on a lane or not."""
        traffic = Traffic()
        before = self._count()
        yield traffic
        after = self._count()
        traffic.tcp_bytes, traffic.rdma_packets = after[0] - before[0], after[1] - before[1]
        self.assertGreater(traffic.payload, 0)
        share = traffic.tcp_bytes / traffic.payload
        print(f"{self.id()}: {traffic}, {share:.2%} on TCP", file=sys.stderr)

    @contextlib.contextmanager
    def _slow_tcp(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for host in () if self.site.client is LOCAL else (LOCAL, self.site.client):
                host.run(["tc", "-batch", "-"], stdin=SLOW_TCP.encode())
                stack.callback(host.run, "tc qdisc delete dev eth0 root")
            yield

    @contextlib.contextmanager
    def on_tcp(self) -> Iterator[Traffic]:
        """TCP must carry all of the payload."""
        with self.on_any_path() as traffic:
            yield traffic
        self.assertGreaterEqual(traffic.tcp_bytes, traffic.payload, traffic)

    @contextlib.contextmanager
    def on_lanes(self) -> Iterator[Traffic]:
        """Over 95% of the payload must leave TCP, even with TCP's headers counted against it."""
        measured = self.on_tcp() if TRANSPORT == "tcp" else self.on_any_path()
        with self._slow_tcp(), measured as traffic:
            yield traffic
        if TRANSPORT != "tcp":
            self.assertLess(traffic.tcp_bytes, 0.05 * traffic.payload, traffic)
        if TRANSPORT == "verbs":
            carried = traffic.rdma_packets * LARGEST_RDMA_PACKET
            self.assertGreater(carried, 0.95 * traffic.payload, traffic)


class EchoScenario(Scenario):
    def echo(
        self,
        server: Sequence[object],
        client: Sequence[object],
        work: int,
        path: Callable[[], contextlib.AbstractContextManager[Traffic]],
    ) -> None:
        """For those of PROGRAMS that take `server ADDRESS PORT` or `client ADDRESS PORT BYTES`."""
        port = free_port()
        self.serve(port, [*server, "server", self.site.address, port])
        with path() as traffic:
            words = [*client, "client", self.site.address, port, work]
            traffic.payload = int(self.run_client(words))


def main() -> None:
    if TRANSPORT != "verbs" and not enter_private_network():
        print("no private network: other loopback traffic counts as ours", file=sys.stderr)
    unittest.main(verbosity=2)
