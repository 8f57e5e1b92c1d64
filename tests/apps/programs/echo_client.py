"""echo_client.py ADDRESS PORT BYTES: seeded writes of mixed sizes to an echo server.

Checks each echo, and prints the bytes moved.
"""

import random
import socket
import sys

chance = random.Random(1)
moved = 0
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
    while moved < int(sys.argv[3]):
        data = chance.randbytes(chance.randint(1, 1 << chance.randint(0, 16)))
        server.sendall(data)
        assert server.recv(len(data), socket.MSG_WAITALL) == data, "the echo differs"
        moved += 2 * len(data)
    server.shutdown(socket.SHUT_WR)
    assert server.recv(1) == b"", "more came than was sent"
print(moved)
