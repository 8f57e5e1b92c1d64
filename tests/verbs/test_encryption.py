"""What the kernel encrypts stays encrypted, judged by a capture of the wire between two hosts."""

import functools
import os
import secrets
import socket
import time
import unittest

from support import LOCAL, PEER, free_port, wait_until
from verbs.fabric_case import HOSTS, FabricCase, capture, changed, connections

V4 = (os.environ["TEST_RDMA_ADDRESS"], os.environ["TEST_PEER_ADDRESS"])
V6 = (os.environ["TEST_RDMA_ADDRESS6"], os.environ["TEST_PEER_ADDRESS6"])
TAKE_BACK_SECONDS = 5

# The caller makes one connection after another, and repeats its word on each.
TALK = """
import socket, sys, time
role, host, port, device = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[5].encode()
def new():
    s = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
    return s
if role == "serve":
    listener = new()
    listener.bind((host, port))
    listener.listen()
    while True:
        with listener.accept()[0] as s:
            while s.send(s.recv(100)):
                pass
while True:
    with new() as s:
        s.connect((host, port))
        for _ in range(int(sys.argv[6])):
            s.send(sys.argv[4].encode())
            s.recv(100)
            time.sleep(0.005)
"""


def esp(ends, selector, tunnel=""):
    """Returns the commands that protect the traffic between two addresses, at the first."""
    commands = []
    for direction, (source, target) in (("out", ends), ("in", ends[::-1])):
        way = f"src {source} dst {target} proto esp spi {256 + (source < target)}"
        way += " mode tunnel" if tunnel else " mode transport"
        cipher = f"aead 'rfc4106(gcm(aes))' 0x{'5a' * 20} 128"
        commands.append(f"ip xfrm state add {way} {cipher} {tunnel}")
        commands += [
            f"ip xfrm policy add {each} dir {direction} {tunnel} tmpl {way}"
            for each in selector(source, target)
        ]
    return " && ".join(commands)


class Encryption(FabricCase):
    def talk(self, address=V4[0], port=None, options="", device="", rounds=10**9):
        """Returns the word that the two ends exchange, and the ends."""
        word, port = secrets.token_hex(12), port or free_port()
        env = self.site.env(f"{self.rule} timeout=10s {options}")
        ends = []
        for host, role in ((LOCAL, "serve"), (PEER, "call")):
            arguments = [role, address, port, word, device, rounds]
            command = ["/usr/bin/python3", "-IS", "-c", TALK, *arguments]
            ends.append(self.enterContext(host.start(command, env)))
            ends[0].wait_for_port(port)
        return word.encode(), ends

    def protect(self, addresses, port):
        def selector(source, target):
            return [f"src {source} dst {target} proto tcp {end}port {port}" for end in "sd"]

        for host, ends in zip(HOSTS, (addresses, addresses[::-1]), strict=True):
            self.enterContext(changed(host, esp(ends, selector), self.unprotect))

    unprotect = "ip xfrm policy flush; ip xfrm state flush"

    def await_all(self, ends, condition, what):
        for host, end in zip(HOSTS, ends, strict=True):
            rows = functools.partial(connections, host, end.pid)
            try:
                wait_until(lambda rows=rows: any(map(condition, rows())), what, 25)
            except AssertionError as error:
                raise AssertionError(f"{error}: {rows()}\n{end.describe()}") from None

    def await_lane(self, ends):
        self.await_all(ends, lambda row: row["transport"] == "verbs" and row["lane_sent"], "a lane")

    def await_refusal(self, ends):
        self.await_all(ends, lambda row: row["reason"] == "encrypted", "the reason")

    def assert_hidden(self, word, frames):
        self.assertTrue(any(map(is_esp, frames)))
        self.assertFalse(any(word in frame for frame in frames))

    def test_esp_beside_an_unprotected_connection(self):
        for addresses in (V4, V6):
            port = free_port()
            self.protect(addresses, port)
            with capture() as frames:
                hidden, protected = self.talk(addresses[0], port)
                shown, unprotected = self.talk(addresses[0])
                self.await_refusal(protected)
                self.await_lane(unprotected)
            self.assert_hidden(hidden, [frame for frame, _ in frames])
            self.assertTrue(any(shown in frame and is_roce(frame) for frame, _ in frames))
            for end in protected[::-1] + unprotected[::-1]:
                end.stop()

    def test_a_route_through_a_tunnel(self):
        for host, own, other in ((LOCAL, 1, 2), (PEER, 2, 1)):
            outer = (f"10.8.0.{own}", f"10.8.0.{other}")
            change = (
                f"ip address add {outer[0]}/24 dev eth0 && "
                "ip link add tunnel up type xfrm dev eth0 if_id 7 && "
                f"{esp(outer, lambda *_: ['src 0.0.0.0/0 dst 0.0.0.0/0'], 'if_id 7')} && "
                f"ip route add {V4[other - 1]} dev tunnel src {V4[own - 1]}"
            )
            undo = f"ip link delete tunnel; ip address delete {outer[0]}/24 dev eth0"
            self.enterContext(changed(host, change, f"{undo}; {self.unprotect}"))
        with capture() as frames:
            word, ends = self.talk()
            self.await_refusal(ends)
        self.assert_hidden(word, [frame for frame, _ in frames])

    def test_a_rule_may_allow_cleartext(self):
        port = free_port()
        self.protect(V4, port)
        self.await_lane(self.talk(port=port, options="cleartext=yes")[1])

    def test_a_later_policy_takes_the_lane_back(self):
        port = free_port()
        word, ends = self.talk(port=port)
        self.await_lane(ends)
        self.protect(V4, port)
        time.sleep(TAKE_BACK_SECONDS)
        with capture() as frames:
            time.sleep(1)
        self.assert_hidden(word, [frame for frame, _ in frames])
        self.await_refusal(ends)

    def test_a_spare_lane_is_not_taken(self):
        port = free_port()
        word, ends = self.talk(port=port, rounds=100)
        seen = set()

        def lanes_are_reused():
            rows = connections(LOCAL, ends[0].pid)
            seen.update(row["peer"] for row in rows if row["transport"] == "verbs")
            return len(seen) > 3

        wait_until(lanes_are_reused, "several connections on lanes")
        self.protect(V4, port)
        time.sleep(TAKE_BACK_SECONDS)
        with capture() as frames:
            time.sleep(2)
        self.assert_hidden(word, [frame for frame, _ in frames])

    def test_another_port_on_the_subnet_is_no_tunnel(self):
        for host, own, other in ((LOCAL, 1, 2), (PEER, 2, 1)):
            change = (
                f"ip address add 192.0.2.1{own}/24 dev eth2 metric 9 && ip link set eth2 up && "
                f"ip route add {V4[other - 1]} dev eth2 src {V4[own - 1]}"
            )
            self.enterContext(changed(host, change, "ip address flush eth2; ip link set eth2 down"))
        self.await_lane(self.talk()[1])

    def test_a_socket_that_is_bound_to_its_interface(self):
        self.await_lane(self.talk(device="eth0")[1])


def protocol(frame):
    return {b"\x08\x00": frame[23], b"\x86\xdd": frame[20]}.get(frame[12:14])


def is_esp(frame):
    return protocol(frame) == socket.IPPROTO_ESP


def is_roce(frame):
    return protocol(frame) == socket.IPPROTO_UDP


if __name__ == "__main__":
    unittest.main()
