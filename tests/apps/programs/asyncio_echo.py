"""asyncio_echo.py server ADDRESS PORT, or client ADDRESS PORT BYTES.

The client sends seeded writes of mixed sizes on several connections, half-closes, checks the
echoes, and prints the bytes moved.
"""

import asyncio
import hashlib
import random
import sys

CONNECTIONS = 2
WINDOW = 256 * 1024


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve(address, port):
    await (await asyncio.start_server(echo, address, port)).serve_forever()


async def converse(address, port, work, seed):
    reader, writer = await asyncio.open_connection(address, port)
    chance = random.Random(seed)
    sent, received = hashlib.sha256(), hashlib.sha256()
    total = in_flight = 0
    while 2 * total < work / CONNECTIONS:
        data = chance.randbytes(chance.randint(1, 1 << chance.randint(0, 17)))
        writer.write(data)
        sent.update(data)
        total += len(data)
        in_flight += len(data)
        while in_flight > WINDOW:
            data = await reader.read(1 << 16)
            assert data, "the echo ended early"
            received.update(data)
            in_flight -= len(data)
    writer.write_eof()
    received.update(await reader.read())
    writer.close()
    await writer.wait_closed()
    assert sent.digest() == received.digest(), "the echo differs"
    return 2 * total


async def call(address, port, work):
    conversations = (converse(address, port, int(work), seed) for seed in range(CONNECTIONS))
    print(sum(await asyncio.gather(*conversations)))


role, *arguments = sys.argv[1:]
asyncio.run(serve(*arguments) if role == "server" else call(*arguments))
