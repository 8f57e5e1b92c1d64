"""A scripted client that offers a shared-memory lane, and then does with it what a test likes."""

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import unittest

GREETING = struct.Struct("=IIQQII")  # magic, version, ring bytes; the bell's name, secret, number
MAGIC = 0x6D687372
REFUSAL = GREETING.pack(MAGIC, 4, 0, 0, 0, 0)
RING_BYTES = 16384
HEADER_BYTES = 65536
REGION_BYTES = HEADER_BYTES + 2 * RING_BYTES
SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL

# Offsets in the header of each end. The offering end's comes first.
END_BYTES = 512
WRITTEN, BASE, WINDOW, CONSUMED, NEWS, NOTES, WANTS = 0, 8, 16, 128, 256, 264, 384
NOTE_COUNT = 9
END, CLOSED, READY, SWITCH, REACHED, LEAVE, FOLLOW, RESEND, RENEW = range(NOTE_COUNT)
# Where the notes that have a value keep it, in even epochs.
VALUES = {SWITCH: NOTES, RESEND: NOTES + 16}
BROKEN = 16
FIELDS = [WRITTEN, BASE, WINDOW, CONSUMED, NEWS, WANTS, *VALUES.values()]


def offer_name(client_port: int | str, server_port: int) -> str:
    return f"\0rspreload/127.0.0.1:{client_port}-127.0.0.1:{server_port}"


def unix_socket(kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    result = socket.socket(socket.AF_UNIX, kind)
    result.settimeout(20)
    return result


def region(size: int = REGION_BYTES, seals: int = SEALS) -> int:
    fd = os.memfd_create("scripted", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def lingering_socket(test: unittest.TestCase) -> int:
    """Whoever closes it last waits, until the test has ended."""
    listener = test.enterContext(socket.create_server(("127.0.0.1", 0)))
    with socket.create_connection(listener.getsockname()) as result:
        result.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while result.send(bytes(1 << 16)):
                pass
        result.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 300))
        return result.detach()


def greeting(magic: int = MAGIC, version: int = 4, ring_bytes: int = RING_BYTES) -> bytes:
    return GREETING.pack(magic, version, ring_bytes, 1, 0, 0)


class ShmPeer:
    def __init__(self, server_port: int) -> None:
        self.leg = socket.socket()
        self.leg.settimeout(20)
        self.leg.bind(("127.0.0.1", 0))
        self.port = self.leg.getsockname()[1]
        self.name = offer_name(self.port, server_port)
        self.bell = unix_socket(socket.SOCK_DGRAM)
        self.leg.connect(("127.0.0.1", server_port))
        self.await_claim()

    def await_claim(self) -> None:
        with unix_socket() as listener:
            listener.bind(self.name)
            listener.listen()
            self.claim = listener.accept()[0]
        self.claim.settimeout(20)

    def __enter__(self) -> "ShmPeer":
        return self

    def __exit__(self, *_: object) -> None:
        for each in (self.leg, self.claim, self.bell):
            each.close()

    def give(self, message: bytes, *fds: int) -> None:
        socket.send_fds(self.claim, [message], fds)
        for fd in fds:
            os.close(fd)

    def offer(self, message: bytes, *fds: int) -> bytes:
        """Returns the answer, which is empty if the claim hangs up."""
        self.give(message, *fds)
        with contextlib.suppress(ConnectionResetError):
            return self.claim.recv(GREETING.size)
        return b""

    def pair(self) -> None:
        fd = region()
        self.memory = mmap.mmap(fd, REGION_BYTES)
        *_, name, self.secret, self.number = GREETING.unpack(self.offer(greeting(), fd))
        self.bell.connect("\0rspreload/bell/" + f"{name:016x}"[::-1])

    def ring(self) -> None:
        self.bell.send(struct.pack("=II", self.secret, self.number))

    def load(self, offset: int) -> int:
        return struct.unpack_from("=Q", self.memory, offset)[0]

    def store(self, offset: int, value: int) -> None:
        struct.pack_into("=Q", self.memory, offset, value % 2**64)

    def tell(self, note: int, value: int = 0) -> None:
        if note in VALUES:
            self.store(VALUES[note], value)
        self.store(NEWS, self.load(NEWS) | 1 << note)
        self.ring()
