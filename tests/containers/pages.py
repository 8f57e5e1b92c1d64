"""A cache, and a web stack that connects to it anew for each page. Every reply is checked.

Usage: pages.py serve HOST PORT, or pages.py visit HOST PORT. For each page the visitor prints the
server's token in hexadecimal, and how many of the replies came over TCP.
"""

import os
import socket
import struct
import sys
import time

QUERIES, QUERY_BYTES, TOKEN_BYTES = 30, 32, 4
REPLY_BYTES = TOKEN_BYTES + QUERY_BYTES
MOST_PAGES = 20000
TCP_INFO_RECEIVED = struct.Struct("=128xQ")


def serve(host: str, port: int) -> None:
    token = os.urandom(TOKEN_BYTES)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    while True:
        with listener.accept()[0] as connection:
            while query := connection.recv(QUERY_BYTES, socket.MSG_WAITALL):
                connection.sendall(token + query)


def visit(host: str, port: int) -> None:
    for _ in range(MOST_PAGES):
        with socket.create_connection((host, port)) as connection:
            tokens = set()
            for _ in range(QUERIES):
                query = os.urandom(QUERY_BYTES)
                connection.sendall(query)
                reply = connection.recv(REPLY_BYTES, socket.MSG_WAITALL)
                assert reply[TOKEN_BYTES:] == query, "this answers another query"
                tokens.add(reply[:TOKEN_BYTES].hex())
            assert len(tokens) == 1, "two servers have answered"
            info = connection.getsockopt(
                socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO_RECEIVED.size
            )
        print(*tokens, TCP_INFO_RECEIVED.unpack(info)[0] // REPLY_BYTES, flush=True)
        time.sleep(0.001)


if __name__ == "__main__":
    {"serve": serve, "visit": visit}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
