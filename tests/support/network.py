"""Private network namespaces, ports, and waiting."""

import ctypes
import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1

T = TypeVar("T")

_ports_given: set[int] = set()


def _unshare_network() -> None:
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        raise OSError(ctypes.get_errno(), "unshare")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        # In a user namespace the overflow user stands for all strangers, and cannot pair.
        inside = 1 if uid == int(Path("/proc/sys/kernel/overflowuid").read_text()) else uid
        Path("/proc/self/uid_map").write_text(f"{inside} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def enter_private_network() -> bool:
    """Moves this process, which must have one thread, to a network with only a loopback.

    Returns False, having changed nothing, where the system does not allow it.
    """
    # Some systems grant the namespace and then refuse to set it up, so a child tries first.
    child = os.fork()
    if child == 0:
        try:
            _unshare_network()
        except OSError:
            os._exit(1)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        return False
    _unshare_network()
    return True


def free_port() -> int:
    """A TCP port that nothing here uses, and that no earlier call gave."""
    while True:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_until(condition: Callable[[], T], what: str, timeout: float = 60) -> T:
    """Returns the condition's first true value, or fails the test."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return value
