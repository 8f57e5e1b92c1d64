"""A server or a client for test_orders.py. It evaluates each line of its input, and answers."""

import contextlib
import hashlib
import json
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time

BLOCK = bytes(4096)
TCPI_BYTES_RECEIVED = 128

ends: list[socket.socket] = []
workers: list[threading.Thread] = []
checked: list[int] = []
stopping = threading.Event()
listener: socket.socket


def echo(end: socket.socket) -> None:
    with end, contextlib.suppress(ConnectionResetError):
        while data := end.recv(1 << 16):
            end.sendall(data)


def listen(host: str) -> int:
    global listener  # noqa: PLW0603
    listener = socket.create_server((host, 0))
    return int(listener.getsockname()[1])


def accept_all() -> None:
    while True:
        threading.Thread(target=echo, args=listener.accept()[:1], daemon=True).start()


def serve() -> None:
    threading.Thread(target=accept_all, daemon=True).start()


def fork_worker(root: str | None = None, user: int | None = None) -> int:
    if pid := os.fork():
        return pid
    if root:
        os.chroot(root)
    if user:
        os.setgid(user)
        os.setuid(user)
    accept_all()
    return 0


def spawn_worker() -> int:
    fd = listener.fileno()
    program = (
        f"import actor, socket; actor.listener = socket.socket(fileno={fd}); actor.accept_all()"
    )
    folder = os.path.dirname(__file__)
    return subprocess.Popen([sys.executable, "-BSc", program], cwd=folder, pass_fds=[fd]).pid


def connect(host: str, port: int) -> int:
    ends.append(socket.create_connection((host, port)))
    ends[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return len(ends) - 1


def tcp_bytes(index: int) -> int:
    info = ends[index].getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return int(struct.unpack_from("Q", info, TCPI_BYTES_RECEIVED)[0])


def tcp_share(index: int) -> float:
    """Of a few exchanges."""
    before = tcp_bytes(index)
    for _ in range(20):
        ends[index].sendall(BLOCK)
        assert ends[index].recv(len(BLOCK), socket.MSG_WAITALL) == BLOCK
    return (tcp_bytes(index) - before) / (20 * len(BLOCK))


def leaves_tcp(index: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if not tcp_share(index):
            return True
    return False


def stream(index: int, most: int) -> None:
    """Writes pieces of many sizes, and compares what comes back."""
    choice, end, total = random.Random(index), ends[index], 0
    while not stopping.is_set():
        piece = hashlib.shake_128(str(total).encode()).digest(choice.randint(1, most))
        end.sendall(piece)
        assert end.recv(len(piece), socket.MSG_WAITALL) == piece
        total += len(piece)
    end.shutdown(socket.SHUT_WR)
    assert end.recv(1) == b""
    checked.append(total)


def start_load(index: int, most: int) -> None:
    workers.append(threading.Thread(target=stream, args=(index, most), daemon=True))
    workers[-1].start()


def stop_load() -> list[int]:
    """The bytes of each stream that arrived whole."""
    stopping.set()
    for worker in workers:
        worker.join()
    return checked


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(eval(line)), flush=True)
