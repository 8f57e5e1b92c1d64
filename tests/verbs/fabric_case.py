"""What the tests of a whole fabric share. The server is here, and the client on the second host."""

import contextlib
import json
import os
import socket
import unittest
from collections.abc import Iterator

from apps.deployment import Deployment
from support import LOCAL, PEER, Host, build_path

ALL_PROTOCOLS = 3
SO_RCVBUFFORCE = 33
HOSTS = (LOCAL, PEER)
IS_IWARP = os.environ.get("TEST_RDMA_KIND") == "siw"


def connections(host: Host, pid: int) -> list[dict]:
    command = [build_path("preload/command/rspreload"), "status", "--json", pid]
    rows: list[dict] = json.loads(host.run(command))["connections"]
    return rows


@contextlib.contextmanager
def changed(host: Host, change: str, undo: str) -> Iterator[None]:
    host.run(change)
    try:
        yield
    finally:
        host.run(undo)


@contextlib.contextmanager
def capture() -> Iterator[list[tuple[bytes, bool]]]:
    """Once the block has ended, the list has each frame of eth0, and whether it went out."""
    frames: list[tuple[bytes, bool]] = []
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        tap.bind(("eth0", 0))
        yield frames
        tap.bind(("lo", ALL_PROTOCOLS))
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, source = tap.recvfrom(9100, socket.MSG_DONTWAIT)
                if source[0] == "eth0":
                    frames.append((frame, source[2] == socket.PACKET_OUTGOING))


def dropping(host: Host, match: str) -> contextlib.AbstractContextManager[None]:
    chain = f"chain input {{ type filter hook input priority 0; {match} counter drop; }}"
    return changed(host, f"nft 'table inet path {{ {chain}; }}'", "nft delete table inet path")


def dropping_above(host: Host, size: int) -> contextlib.AbstractContextManager[None]:
    return dropping(host, f"udp dport 4791 udp length > {size}")


class FabricCase(unittest.TestCase):
    def setUp(self) -> None:
        self.site = Deployment("verbs")
        self.addCleanup(self.site.remove)
        self.key = self.site.folder / "key"
        self.rule = f"auto any *:* key={self.key}"
