"""service_client.py etcd|nats BYTES ADDRESS:PORT...

Sends seeded values to the first server, checks them at the others, and prints their bytes.
"""

import base64
import http.client
import json
import random
import socket
import sys
from collections.abc import Iterator
from typing import Any

VALUE_BYTES = 32 * 1024


def values(work: int) -> Iterator[bytes]:
    chance = random.Random(1)
    return (chance.randbytes(VALUE_BYTES) for _ in range(work // VALUE_BYTES))


def call(member: http.client.HTTPConnection, verb: str, **fields: bytes) -> Any:
    body = {name: base64.b64encode(value).decode() for name, value in fields.items()}
    member.request("POST", f"/v3/kv/{verb}", json.dumps(body).encode())
    answer = member.getresponse()
    assert answer.status == 200, answer.read()
    return json.load(answer)


def etcd(work: int, addresses: list[str]) -> None:
    members = [http.client.HTTPConnection(address) for address in addresses]
    for value in values(work):
        call(members[0], "put", key=b"key", value=value)
        for member in members:
            assert base64.b64decode(call(member, "range", key=b"key")["kvs"][0]["value"]) == value


def nats(work: int, addresses: list[str]) -> None:
    places = (address.split(":") for address in addresses)
    sender, receiver = (socket.create_connection((host, int(port))) for host, port in places)
    for end in (sender, receiver):
        end.sendall(b'CONNECT {"verbose":false}\r\n')
    receiver.sendall(b"SUB values 1\r\nSUB hello 2\r\n")
    # Until the subscriptions have crossed the route, messages are dropped.
    receiver.settimeout(0.05)
    heard = b""
    while b"MSG hello" not in heard:
        sender.sendall(b"PUB hello 0\r\n\r\n")
        try:
            heard += receiver.recv(1 << 16)
        except TimeoutError:
            continue
    receiver.settimeout(None)
    lines = receiver.makefile("rb")
    for value in values(work):
        sender.sendall(b"PONG\r\nPUB values %d\r\n%s\r\n" % (len(value), value))
        while not (line := lines.readline()).startswith(b"MSG values"):
            assert line, "the server has gone"
            if line.startswith(b"PING"):
                receiver.sendall(b"PONG\r\n")
        assert lines.read(len(value)) == value


{"etcd": etcd, "nats": nats}[sys.argv[1]](int(sys.argv[2]), sys.argv[3:])
print(int(sys.argv[2]) // VALUE_BYTES * VALUE_BYTES)
