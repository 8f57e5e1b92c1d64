"""One end of a checked stream, or a proxy between two. It prints what it saw, as JSON.

A sender trickles zeros until the kernel's count of its bytes stands still, or its patience ends,
and then sends blocks that are made from its tag. So all streams begin alike.
"""

import argparse
import ctypes
import json
import os
import random
import socket
import struct
import tempfile
import threading
import time

BLOCKS, BLOCK_BYTES = 24, 65536
TRICKLE = bytes(256)
GREETING_DELAY = 0.05
SO_ORIGINAL_DST = 80
TCP_INFO_BYTES = struct.Struct("=120xQQ")  # acknowledged, received


def payload(tag: str) -> bytes:
    return (b"\1" + random.Random(tag).randbytes(BLOCK_BYTES - 1)) * BLOCKS


def kernel_counts(connection: socket.socket) -> tuple[int, int]:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO_BYTES.size)
    acknowledged, received = TCP_INFO_BYTES.unpack(info)
    return acknowledged, received


def by_send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)


def by_sendfile(connection: socket.socket, data: bytes) -> None:
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        connection.sendfile(file, 0)


def send(connection: socket.socket, options: argparse.Namespace) -> None:
    write = by_sendfile if options.sendfile else by_send
    deadline, still, acknowledged = time.monotonic() + options.patience, 0, 0
    while still < 50 and time.monotonic() < deadline:
        write(connection, TRICKLE)
        time.sleep(0.002)
        before, acknowledged = acknowledged, kernel_counts(connection)[0]
        still = still + 1 if before == acknowledged else 0
    # A writer that outruns its reader goes on over TCP.
    data = payload(options.sends)
    for start in range(0, len(data), BLOCK_BYTES):
        write(connection, data[start : start + BLOCK_BYTES])
        time.sleep(0.003)


def receive(connection: socket.socket, tag: str) -> None:
    expected, data = payload(tag), bytearray()
    while len(data) < len(expected):
        piece = connection.recv(1 << 20)
        assert piece, f"the stream ended after {len(data)} bytes"
        data += piece if data else piece.lstrip(b"\0")
    assert data == expected, "these are not the peer's bytes"


def talk(connection: socket.socket, options: argparse.Namespace) -> dict[str, object]:
    if options.request and options.role == "connect":
        connection.sendall(b"?")
    elif options.request:
        assert connection.recv(1) == b"?"
    if options.greeting and options.role == "listen":
        time.sleep(GREETING_DELAY)
        connection.sendall(b"!")
    sender = threading.Thread(target=send, args=(connection, options), daemon=True)
    if options.sends:
        sender.start()
    if options.expects:
        receive(connection, options.expects)
    if options.sends:
        sender.join()
    if options.greeting and options.role == "connect":
        assert connection.recv(1) == b"!"
    if not options.expects:
        assert not connection.recv(1)
    return {"on_tcp": max(kernel_counts(connection)) / (BLOCKS * BLOCK_BYTES)}


def original_port(connection: socket.socket) -> int:
    level = socket.IPPROTO_IPV6 if connection.family == socket.AF_INET6 else socket.IPPROTO_IP
    return int.from_bytes(connection.getsockopt(level, SO_ORIGINAL_DST, 28)[2:4], "big")


def forward(near: socket.socket, options: argparse.Namespace) -> dict[str, object]:
    if options.spoof:
        with open(f"/proc/{options.spoof}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
    far = socket.socket(near.family)
    if options.spoof:
        far.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        far.bind(near.getpeername())
    far.connect((options.upstream[0], int(options.upstream[1])))
    counts = []

    def pump(source: socket.socket, sink: socket.socket) -> None:
        total = 0
        while piece := source.recv(1 << 20):
            sink.sendall(piece)
            total += len(piece)
        counts.append(total)
        sink.shutdown(socket.SHUT_WR)

    back = threading.Thread(target=pump, args=(far, near), daemon=True)
    back.start()
    pump(near, far)
    back.join()
    return {
        "forwarded": sum(counts),
        "on_tcp": max(*kernel_counts(near), *kernel_counts(far)) / (BLOCKS * BLOCK_BYTES),
        "original_port": near.getsockname()[1] if options.transparent else original_port(near),
    }


def open_connection(options: argparse.Namespace) -> socket.socket:
    end = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    if options.device:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, options.device.encode())
    if options.role == "connect":
        if options.source_port:
            end.bind(("", options.source_port))
        while time.monotonic() < options.at:
            time.sleep(max(0, options.at - time.monotonic() - 0.002))
        end.connect((options.host, options.port))
        return end
    end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if options.transparent:
        end.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    end.bind((options.host, options.port))
    end.listen()
    return end.accept()[0]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["listen", "connect"])
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    parser.add_argument("--sends", help="the tag of this end's stream")
    parser.add_argument("--expects", help="the tag of the peer's")
    parser.add_argument("--request", action="store_true", help="the client first sends one byte")
    parser.add_argument("--sendfile", action="store_true")
    parser.add_argument("--greeting", action="store_true", help="the server says one late byte")
    parser.add_argument("--patience", type=float, default=10)
    parser.add_argument("--source-port", type=int)
    parser.add_argument("--at", type=float, default=0, help="when to connect")
    parser.add_argument("--upstream", nargs=2, help="be a proxy to this host and port")
    parser.add_argument("--transparent", action="store_true")
    parser.add_argument("--spoof", help="as the client, from the network of this process")
    parser.add_argument("--device", help="bind the socket to this interface")
    parser.add_argument("--become", nargs=2, help="once connected, call this with that user")
    options = parser.parse_args()
    with open_connection(options) as connection:
        if options.become:
            getattr(os, options.become[0])(int(options.become[1]))
        print(json.dumps((forward if options.upstream else talk)(connection, options)))


if __name__ == "__main__":
    main()
