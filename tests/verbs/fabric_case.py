"""What the tests of a whole fabric share. The server is here, and the client on the second host."""

import contextlib
import json
import os
import unittest
from collections.abc import Iterator

from apps.deployment import Deployment
from support import LOCAL, PEER, Host, build_path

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
