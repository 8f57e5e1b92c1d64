"""shrinking_download.py ADDRESS PORT FOLDER PATH: cuts a file short while it is downloaded.

A second visitor keeps its connection throughout. FOLDER is the server's, and holds `page`.
If PATH is not `tcp`, it tries until the kernel shows that a download has ended on a lane.
Prints the bytes moved.
"""

import http.client
import random
import socket
import struct
import sys
from pathlib import Path

# Much more than TCP's buffers hold, so that the server still has most of it to send.
FILE_BYTES = 128 << 20
PAGES = 200
TRIES = 10
LAST_BLOCKS = 40  # more than the kernel could have received ahead of the reader
BYTES_RECEIVED_OFFSET = 128  # in struct tcp_info
address, port, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
page = (folder / "page").read_bytes()
block = random.Random(1).randbytes(1 << 20)


def connect() -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address, port)
    connection.connect()
    connection.auto_open = False
    return connection


def tcp_received(sock: socket.socket) -> int:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return int(struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0])


def browse(connection: http.client.HTTPConnection) -> int:
    for _ in range(PAGES):
        connection.request("GET", "/page")
        assert connection.getresponse().read() == page, "the page differs"
    return PAGES * len(page)


def download(connection: http.client.HTTPConnection, path: Path) -> tuple[int, bool]:
    """Returns the size, and whether the last blocks came by a lane."""
    with path.open("wb") as file:
        for _ in range(FILE_BYTES // len(block)):
            file.write(block)
    connection.request("GET", f"/{path.name}")
    response = connection.getresponse()
    assert response.read(len(block)) == block, "the file differs"
    with path.open("r+b") as file:
        file.truncate(FILE_BYTES // 2)
    counts = [tcp_received(connection.sock)]
    size = len(block)
    while part := response.read(len(block)):
        assert block.startswith(part), "the file differs"
        size += len(part)
        counts.append(tcp_received(connection.sock))
    assert size <= FILE_BYTES // 2, "more came than the file holds"
    path.unlink()
    return size, counts[-1] - counts[-LAST_BLOCKS] < len(block)


bystander = connect()
moved = browse(bystander)
for turn in range(TRIES):
    visitor = connect()
    moved += browse(visitor)
    size, ended_on_lane = download(visitor, folder / f"file-{port}-{turn}")
    moved += size + browse(bystander)
    if ended_on_lane != (sys.argv[4] == "tcp"):
        break
else:
    sys.exit("no download has ended on the expected path")
print(moved)
