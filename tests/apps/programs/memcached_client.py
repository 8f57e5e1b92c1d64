"""memcached_client.py ADDRESS PORT THREADS BYTES: stores values, and reads each one back.

Prints the bytes of the values that it moved.
"""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

address = sys.argv[1]
port, threads, work_bytes = map(int, sys.argv[2:])


def work(seed):
    chance = random.Random(seed)
    moved = 0
    with socket.create_connection((address, port)) as server, server.makefile("rb") as replies:
        while moved < work_bytes / threads:
            key = b"%d-%d" % (seed, chance.randrange(50))
            value = chance.randbytes(chance.randrange(1, 30_000))
            server.sendall(b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value))
            assert replies.readline() == b"STORED\r\n"
            server.sendall(b"get %s\r\n" % key)
            expected = b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
            assert replies.read(len(expected)) == expected
            moved += 2 * len(value)
    return moved


with ThreadPoolExecutor(threads) as pool:
    print(sum(pool.map(work, range(threads))))
