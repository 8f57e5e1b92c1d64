"""Ways of moving bytes, for an actor (command/actor.py) whose peer echoes them."""

import contextlib
import itertools
import os
import random
import socket
import tempfile
import threading
from collections.abc import Callable

SIZE = 9000
RECORD = 64
THREADS = 3


def block(seed: int) -> bytes:
    return random.Random(seed).randbytes(SIZE)


def send_vector(end: socket.socket, data: bytes) -> None:
    done = os.writev(end.fileno(), [data[:1], b"", data[1:5000], data[5000:]])
    end.sendall(data[done:])


def send_file(end: socket.socket, data: bytes) -> None:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"skipped" + data)
        done = os.sendfile(end.fileno(), file.fileno(), len("skipped"), 100)
        file.seek(len("skipped") + done)
        while os.sendfile(end.fileno(), file.fileno(), None, SIZE):
            pass


def take_whole(end: socket.socket, size: int) -> int:
    return len(end.recv(size, socket.MSG_WAITALL))


def take_vector(end: socket.socket, size: int) -> int:
    return os.readv(end.fileno(), [bytearray(1), bytearray(), bytearray(size - 1)])


def take_after_peek(end: socket.socket, size: int) -> int:
    return len(end.recv(len(end.recv(size, socket.MSG_PEEK))))


def discard(end: socket.socket, size: int) -> int:
    return end.recv_into(bytearray(size), size, socket.MSG_TRUNC)


def overwrite(end: socket.socket, size: int) -> int:
    return os.readv(end.fileno(), [bytearray((size + 1) // 2)] * 2)


Taker = Callable[[socket.socket, int], int]
SENDERS: list[Callable[[socket.socket, bytes], None]] = [
    socket.socket.sendall,
    send_vector,
    send_file,
]
TAKERS: list[Taker] = [take_whole, take_vector, take_after_peek]


def exchange(end: socket.socket, seeds: range, takers: list[Taker] = TAKERS) -> None:
    """A block for each seed, by each pair of ways in turn."""
    for seed, (send, take) in zip(seeds, itertools.cycle(itertools.product(SENDERS, takers))):
        send(end, block(seed))
        left = SIZE
        while left:
            taken = take(end, left)
            assert taken
            left -= taken


def exchange_in_threads(end: socket.socket, records: int) -> str:
    """Several threads write records at once, and one reads. Returns what came back, in hex."""

    def write(name: int) -> None:
        for number in range(records):
            end.sendall(f"{name} {number}".encode().ljust(RECORD))

    writers = [threading.Thread(target=write, args=(name,)) for name in range(THREADS)]
    for writer in writers:
        writer.start()
    echoed = end.recv(THREADS * records * RECORD, socket.MSG_WAITALL)
    for writer in writers:
        writer.join()
    return echoed.hex()


def ask(end: socket.socket, request: bytes, reply_end: bytes) -> str:
    """Returns the reply, in hex."""
    end.sendall(request)
    reply = b""
    while not reply.endswith(reply_end):
        more = end.recv(1 << 16)
        assert more
        reply += more
    return reply.hex()


def fork_for_each(listener: socket.socket) -> None:
    """From a thread: a worker echoes each connection, and exits."""

    def accept_all() -> None:
        while True:
            with listener.accept()[0] as end:
                if os.fork():
                    continue
                with contextlib.suppress(OSError):
                    while data := end.recv(1 << 16):
                        end.sendall(data)
            os._exit(0)

    threading.Thread(target=accept_all, daemon=True).start()
