"""Gives this host a user EID. Without a common one, SMC over Soft-RoCE silently uses TCP."""

import socket
import struct

NETLINK_GENERIC = 16
REQUEST, ACKNOWLEDGE = 1, 4
CONTROLLER, GET_FAMILY, FAMILY_NAME = 16, 3, 2
ADD_UEID, EID_ENTRY, EID_BYTES = 10, 1, 32


def ask(link: socket.socket, family: int, flags: int, command: int, kind: int, text: str) -> bytes:
    value = text.encode() + b"\0"
    attribute = struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
    header = struct.pack("IHHIIBBH", 20 + len(attribute), family, flags, 0, 0, command, 1, 0)
    link.send(header + attribute)
    return link.recv(8192)


def main() -> None:
    socket.socket(43).close()  # AF_SMC, which loads the module
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as link:
        reply = ask(link, CONTROLLER, REQUEST, GET_FAMILY, FAMILY_NAME, "SMC_GEN_NETLINK")
        # The attributes are the family's name, and then its number.
        name_bytes = struct.unpack_from("H", reply, 20)[0]
        family = struct.unpack_from("H", reply, 20 + name_bytes + -name_bytes % 4 + 4)[0]
        reply = ask(
            link, family, REQUEST | ACKNOWLEDGE, ADD_UEID, EID_ENTRY, "LAB".ljust(EID_BYTES)
        )
        assert struct.unpack_from("i", reply, 16)[0] == 0, reply


if __name__ == "__main__":
    main()
