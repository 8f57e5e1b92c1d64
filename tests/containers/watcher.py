"""Sends on new connections while another thread waits on them, and fails if it sees any error.

Each connection has a send that is stamped, if this runs under the preload with a directory.
"""

import contextlib
import select
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable

SO_TIMESTAMPING, TIMESTAMP_AT_SCHEDULER = 37, 1 << 8
TCP_SAVE_SYN, TCP_SAVED_SYN = 27, 28
PATIENCE = 20


def by_poll(end: socket.socket) -> list[int]:
    poller = select.poll()
    poller.register(end, select.POLLIN)
    return [events for _, events in poller.poll(PATIENCE * 1000)]


def by_epoll(end: socket.socket, flags: int = 0) -> list[int]:
    with select.epoll() as poller:
        poller.register(end, select.EPOLLIN | flags)
        return [events for _, events in poller.poll(PATIENCE)]


def by_select(end: socket.socket) -> list[int]:
    with selectors.SelectSelector() as selector:
        selector.register(end, selectors.EVENT_READ)
        assert selector.select(PATIENCE)
    assert end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return [select.POLLIN]


def by_error_queue(end: socket.socket) -> list[int]:
    while True:
        with contextlib.suppress(BlockingIOError):
            raise AssertionError(end.recvmsg(100, 100, socket.MSG_ERRQUEUE))
        with contextlib.suppress(BlockingIOError):
            if end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                return [select.POLLIN]
        time.sleep(0.0002)


WAITS: list[Callable[[socket.socket], list[int]]] = [
    by_poll,
    by_epoll,
    lambda end: by_epoll(end, select.EPOLLET),
    lambda end: by_epoll(end, select.EPOLLONESHOT),
    by_select,
    by_error_queue,
]


def watch(where: tuple[str, int], wait: Callable[[socket.socket], list[int]]) -> None:
    seen: list[int] = []
    with socket.create_connection(where) as end:
        waiter = threading.Thread(target=lambda: seen.extend(wait(end)))
        waiter.start()
        time.sleep(0.002)
        end.sendall(b"x")
        waiter.join()
        assert seen == [select.POLLIN], (wait, seen)
        assert end.recv(2) == b"x"
        assert end.getsockopt(socket.IPPROTO_IP, socket.IP_TTL) == 64


def ask_for_own_stamp(where: tuple[str, int]) -> None:
    with socket.create_connection(where) as end:
        end.sendall(b"x")
        assert end.recv(1) == b"x"
        end.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, TIMESTAMP_AT_SCHEDULER)
        end.sendall(b"y")
        assert end.recv(1) == b"y"
        assert by_poll(end) == [select.POLLERR]
        assert end.recvmsg(200, 200, socket.MSG_ERRQUEUE)[0].endswith(b"y")


def echo(where: tuple[str, int]) -> None:
    """It reads each SYN late, when pairing would have taken it from the kernel."""
    with socket.create_server(where) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
        while True:
            with listener.accept()[0] as end:
                while piece := end.recv(1 << 16):
                    end.sendall(piece)
                syn = end.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 200)
                again = end.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 200)
                print("SYN of", len(syn), "bytes, then", len(again), flush=True)


def chat(where: tuple[str, int]) -> None:
    with socket.create_connection(where) as end:
        for _ in range(200):
            end.sendall(b"x")
            assert end.recv(1) == b"x"
            time.sleep(0.002)


def main(role: str, host: str, port: str, rounds: str = "1") -> None:
    where = (host, int(port))
    if role == "watch":
        for wait in WAITS * int(rounds):
            watch(where, wait)
    else:
        {"echo": echo, "chat": chat, "stamp": ask_for_own_stamp}[role](where)


if __name__ == "__main__":
    main(*sys.argv[1:])
