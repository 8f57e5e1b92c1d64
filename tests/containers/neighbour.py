"""A process that has the directory and no connection. It reports what came of meddling, as JSON."""

import contextlib
import json
import os
import socket
import stat
import sys
import time
from collections import Counter
from pathlib import Path

# A valid point, so that the other end goes through with the exchange: the group's generator.
POINT = bytes.fromhex("e2f2ae0a6abc4e71a884a961c500515f58e30b6aa582dd8db6a65945e08d2d76")

seen: Counter[str] = Counter()


def unix_socket() -> socket.socket:
    result = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    result.settimeout(0.1)
    return result


def hear(end: socket.socket) -> tuple[bytes, list[int]]:
    message, fds, _, _ = socket.recv_fds(end, 256, 4)
    if not message:
        raise ConnectionResetError
    seen["messages"] += 1
    seen["memories"] += sum(stat.S_ISREG(os.fstat(fd).st_mode) for fd in fds)
    return message, fds


def guess(offer: Path) -> None:
    with unix_socket() as end:
        end.connect(str(offer))
        hear(end)
        socket.send_fds(end, [POINT + os.urandom(32)], [os.open(offer, os.O_PATH)])
        while True:
            hear(end)


def stall(offer: Path) -> None:
    with unix_socket() as end:
        end.connect(str(offer))
        hear(end)
        end.settimeout(5)
        end.recv(1)


def relay(offer: Path) -> None:
    """As the offer's own user can, it takes the offer's name, and passes every message on."""
    moved = offer.with_name("moved")
    offer.rename(moved)
    with unix_socket() as listener, unix_socket() as to_offer:
        listener.bind(str(offer))
        offer.chmod(0o666)
        listener.listen()
        listener.settimeout(2)
        print("in place", file=sys.stderr, flush=True)
        with listener.accept()[0] as to_claim:
            to_claim.settimeout(1)
            to_offer.settimeout(1)
            to_offer.connect(str(moved))
            for source, sink in [(to_offer, to_claim), (to_claim, to_offer)] + [
                (to_offer, to_claim)
            ] * 2:
                message, fds = hear(source)
                socket.send_fds(sink, [message], fds)


def main(trick: str, directory: str, stop: str) -> None:
    print("ready", file=sys.stderr, flush=True)
    while not Path(stop).exists():
        for offer in Path(directory).glob("offer-*"):
            with contextlib.suppress(OSError):
                {"guess": guess, "stall": stall, "relay": relay}[trick](offer)
        time.sleep(0.001)
    print(json.dumps({name: seen[name] for name in ("messages", "memories")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
