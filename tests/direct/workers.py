"""Workers that block in accept() on one listener, and clients of both kinds in turn.

Run it under rules that make only connections to 127.0.0.1 direct. It goes on until ROUNDS of
them have been rsockets, and prints that count.
"""

import os
import signal
import socket
import sys
import threading
import time

SOL_RDMA = 0x10000
WORKERS = 3
ROUNDS = 1000
LIMIT_SECONDS = 100


def serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(b"!")
            connection.recv(1)


def greeted(host: str, port: int) -> socket.socket:
    connection = socket.create_connection((host, port), timeout=30)
    assert connection.recv(1) == b"!"
    return connection


def is_rsocket(connection: socket.socket) -> bool:
    try:
        return connection.getsockopt(SOL_RDMA, 0) > 0
    except OSError:
        return False


def main(kind: str) -> None:
    listener = socket.create_server(("0.0.0.0", 0))
    port = listener.getsockname()[1]
    children = []
    for _ in range(WORKERS):
        if kind == "threads":
            threading.Thread(target=serve, args=[listener], daemon=True).start()
        elif child := os.fork():
            children.append(child)
        else:
            serve(listener)
    rsockets, deadline = 0, time.monotonic() + LIMIT_SECONDS
    try:
        while rsockets < ROUNDS and time.monotonic() < deadline:
            # Only one process has the rsocket, so it must not be kept busy.
            with greeted("127.0.0.2", port) as first:
                if kind != "threads":
                    first.close()
                with greeted("127.0.0.1", port) as second:
                    rsockets += is_rsocket(second)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
    print(rsockets)


if __name__ == "__main__":
    main(sys.argv[1])
