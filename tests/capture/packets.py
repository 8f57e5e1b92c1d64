"""Reads a capture, and checks each packet's headers."""

import ipaddress
import struct
from dataclasses import dataclass, field

FIN, SYN = 1, 2
FILE_HEADER = struct.pack("=IHHIIII", 0xA1B23C4D, 2, 4, 0, 0, 65535, 101)

Address = tuple[str, int]


@dataclass
class Stream:
    """One direction of a connection. Offsets count from its SYN, or else its first packet."""

    start: int
    has_syn: bool
    has_fin: bool = False
    end: int = 0
    pieces: list[tuple[int, bytes]] = field(default_factory=list)

    @property
    def missing(self) -> int:
        return self.end - sum(len(piece) for _, piece in self.pieces)

    @property
    def whole(self) -> bytes:
        assert not self.missing, f"{self.missing} of {self.end} bytes are missing"
        return b"".join(piece for _, piece in self.pieces)


def sums_up(data: bytes) -> bool:
    return int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF == 0


def split(packet: bytes) -> tuple[bytes, bytes, bytes]:
    """The source, the destination and the segment."""
    if packet[0] == 0x45:  # noqa: PLR2004
        assert sums_up(packet[:20])
        assert int.from_bytes(packet[2:4], "big") == len(packet)
        return packet[12:16], packet[16:20], packet[20:]
    assert int.from_bytes(packet[4:6], "big") == len(packet[40:])
    return packet[8:24], packet[24:40], packet[40:]


def read_streams(capture: bytes) -> dict[tuple[Address, Address], list[Stream]]:
    """By source and destination: each connection that has had those."""
    assert capture.startswith(FILE_HEADER)
    streams: dict[tuple[Address, Address], list[Stream]] = {}
    at = len(FILE_HEADER)
    while at < len(capture):
        size = struct.unpack_from("=I", capture, at + 8)[0]
        source, target, segment = split(capture[at + 16 : at + 16 + size])
        at += 16 + size
        assert sums_up(source + target + struct.pack("!HH", 6, len(segment)) + segment)
        from_port, to_port, number, flags = struct.unpack_from("!HHI5xB", segment)
        key = (
            (str(ipaddress.ip_address(source)), from_port),
            (str(ipaddress.ip_address(target)), to_port),
        )
        if flags & SYN:
            streams.setdefault(key, []).append(Stream(number + 1, has_syn=True))
            continue
        stream = streams.setdefault(key, [Stream(number, has_syn=False)])[-1]
        offset, payload = (number - stream.start) % (1 << 32), segment[20:]
        assert offset >= stream.end, "a packet repeats bytes, or comes late"
        stream.pieces.append((offset, payload))
        stream.end = offset + len(payload)
        stream.has_fin |= bool(flags & FIN)
    return streams
