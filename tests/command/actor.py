"""A server or a client for the tests here. It evaluates each line of its input, and answers."""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import random
import resource
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable

BLOCK = bytes(4096)
TCPI_BYTES_RECEIVED = 128
SYS_SETRESUID = {"x86_64": 117, "aarch64": 147}[os.uname().machine]

ends: list[socket.socket] = []
workers: list[threading.Thread] = []
checked: list[int] = []
stopping = threading.Event()
listener: socket.socket
to_receiver: socket.socket


def echo(end: socket.socket) -> None:
    with end, contextlib.suppress(ConnectionResetError):
        while data := end.recv(1 << 16):
            end.sendall(data)


def drain(end: socket.socket) -> None:
    while end.recv(1 << 20):
        pass


def read_without_waiting(end: socket.socket, size: int) -> None:
    """No call of it waits for the socket, or finds it empty."""
    while size:
        if unread := struct.unpack("i", fcntl.ioctl(end, termios.FIONREAD, bytes(4)))[0]:
            size -= len(end.recv(unread))
        else:
            time.sleep(0.001)


def limit(which: int, value: int) -> None:
    resource.setrlimit(which, (value, value))


def act_as(user: int) -> None:
    """In this thread alone, and so that it can be undone."""
    assert ctypes.CDLL(None).syscall(SYS_SETRESUID, -1, user, -1) == 0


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


def fork_for_one(first: Callable[[], None] = lambda: None) -> int:
    """Accepts a connection, and forks a worker that ends with it."""
    with listener.accept()[0] as end:
        if pid := os.fork():
            return pid
        first()
        echo(end)
    os._exit(0)


def fork_receiver() -> int:
    global to_receiver  # noqa: PLW0603
    to_receiver, own = socket.socketpair()
    if pid := os.fork():
        return pid
    echo(socket.socket(fileno=socket.recv_fds(own, 1, 1)[1][0]))
    os._exit(0)


def pass_one() -> None:
    with listener.accept()[0] as end:
        socket.send_fds(to_receiver, [b"x"], [end.fileno()])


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
