"""Ways to break the lab's fabric under running lanes. Each mends it again on leaving."""

import contextlib
import os
from collections.abc import Iterator

from support import Host

from .workload import Streams

# The lab marks siw's connections.
RDMA_PACKETS = "ct mark 1" if os.environ.get("TEST_RDMA_KIND") == "siw" else "udp dport 4791"
# Removal waits for every holder of the device, so a process that clings to it shows here.
REMOVAL_SECONDS = 90


@contextlib.contextmanager
def no_device(host: Host) -> Iterator[None]:
    host.run(["rdma", "link", "delete", os.environ["TEST_RDMA_DEVICE"]], timeout=REMOVAL_SECONDS)
    try:
        yield
    finally:
        host.run("$TEST_ADD_DEVICE $TEST_RDMA_DEVICE eth0")


def device_deleted(end: Streams) -> contextlib.AbstractContextManager[None]:
    return no_device(end.host)


@contextlib.contextmanager
def packets_dropped(end: Streams) -> Iterator[None]:
    """Only those that come in: the other host goes on receiving, and is never acknowledged."""
    chain = f"chain input {{ type filter hook input priority 0; {RDMA_PACKETS} drop; }}"
    end.host.run(["nft", f"table inet faults {{ {chain}; }}"])
    try:
        yield
    finally:
        end.host.run(["nft", "delete table inet faults"])


@contextlib.contextmanager
def queue_pair_errors(end: Streams) -> Iterator[None]:
    end.ask("break-queue-pairs")
    yield


FAULTS = (device_deleted, packets_dropped, queue_pair_errors)
