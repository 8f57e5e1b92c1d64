"""Traffic classes, MTUs and hosts that do not pair, judged by the RoCE packets on the wire."""

import collections
import contextlib
import os
import signal
import socket
import struct
import time
import unittest

from faults.workload import Streams, finish
from support import LOCAL, PEER, free_port, wait_until
from verbs.fabric_case import (
    HOSTS,
    FabricCase,
    capture,
    changed,
    connections,
    dropping,
    dropping_above,
)

ROCE_PORT = 4791
MANAGEMENT_QUEUE = 1
CONNECT_REQUEST = b"\x00\x10"
# Of IP, UDP and RoCE, at most.
HEADER_BYTES = 100
PACE = 6000

Packet = collections.namedtuple("Packet", "outgoing traffic_class size queue is_request")

ECHO = """
import signal, socket, sys, time
role, host, port, tos = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
v6 = ":" in host
s = socket.socket(socket.AF_INET6 if v6 else socket.AF_INET)
option = (socket.IPPROTO_IPV6, socket.IPV6_TCLASS) if v6 else (0, socket.IP_TOS)
s.setsockopt(*option, tos)
signal.signal(signal.SIGUSR1, lambda *_: s.setsockopt(*option, tos + 8))
if role == "serve":
    s.bind((host, port))
    s.listen()
    s = s.accept()[0]
else:
    s.connect((host, port))
    s.send(b"x")
while s.send(s.recv(1)):
    time.sleep(0.01)
"""


def parse(frame, outgoing):
    packet = frame[14:]
    if frame[12:14] == b"\x08\x00" and packet[9] == socket.IPPROTO_UDP:
        traffic_class, udp = packet[1], packet[20:]
    elif frame[12:14] == b"\x86\xdd" and packet[6] == socket.IPPROTO_UDP:
        traffic_class, udp = int.from_bytes(packet[:2], "big") >> 4 & 0xFF, packet[40:]
    else:
        return None
    port, size = struct.unpack_from("!HH", udp, 2)
    queue = int.from_bytes(udp[13:16], "big")
    is_request = queue == MANAGEMENT_QUEUE and udp[44:46] == CONNECT_REQUEST
    return Packet(outgoing, traffic_class, size, queue, is_request) if port == ROCE_PORT else None


@contextlib.contextmanager
def captured():
    """The list has the RoCE packets of eth0 once the block has ended."""
    packets = []
    with capture() as frames:
        yield packets
    packets += filter(None, (parse(*frame) for frame in frames))


def on_verbs(host, process):
    rows = connections(host, process.pid)
    return [row for row in rows if row["transport"] == "verbs" and row["lane_received"]]


class Classes(FabricCase):
    def expect(self, expected, server=("", 0), client=("", 0), address=None, raises=False):
        """Each end has its rule's options, and its socket's class, which the server may raise."""
        command = ["/usr/bin/python3", "-IS", "-c", ECHO]
        place = [address or self.site.address, free_port()]
        with contextlib.ExitStack() as stack:
            ends = []
            for host, role, (options, tos) in ((LOCAL, "serve", server), (PEER, "call", client)):
                env = self.site.env(f"{self.rule} {options}")
                ends.append(stack.enter_context(host.start([*command, role, *place, tos], env)))
                ends[0].wait_for_port(place[1])
            if raises:
                wait_until(lambda: on_verbs(LOCAL, ends[0]), "the first lane")
                os.kill(ends[0].pid, signal.SIGUSR1)
                wait_until(
                    lambda: expected in [r["traffic_class"] for r in on_verbs(LOCAL, ends[0])],
                    "the second lane",
                )
            for host, end in zip(HOSTS, ends, strict=True):
                [row] = wait_until(lambda host=host, end=end: on_verbs(host, end), "a lane")
                self.assertEqual(
                    [row[name] for name in ("device", "port", "mtu", "traffic_class")],
                    ["rxe0", 1, 4096, expected],
                )
            with captured() as packets:
                time.sleep(1)
        seen = {(p.outgoing, p.traffic_class) for p in packets if p.queue != MANAGEMENT_QUEUE}
        self.assertEqual(seen, {(False, expected), (True, expected)})

    def test_none_is_asked_for(self):
        self.expect(0)

    def test_either_rule_marks_both_directions(self):
        self.expect(104, server=("dscp=26", 0))
        self.expect(106, client=("tos=0x6a", 0))

    def test_either_socket_marks_both_directions(self):
        self.expect(96, server=("", 96))
        self.expect(72, client=("", 72), address=os.environ["TEST_RDMA_ADDRESS6"])

    def test_a_class_that_is_set_on_a_lane(self):
        self.expect(104, server=("", 96), raises=True)

    def test_a_rule_beats_a_socket_and_a_server_beats_a_client(self):
        self.expect(104, server=("", 96), client=("dscp=26", 72))
        self.expect(40, server=("dscp=10", 0), client=("dscp=26", 0))


class Paths(FabricCase):
    def start(self, client_env=None):
        env = self.site.env(self.rule)
        place = [self.site.address, free_port()]
        self.server = self.enterContext(Streams(["listen", *place], env))
        client_env = env if client_env is None else client_env
        self.client = self.enterContext(Streams(["connect", *place], client_env, PEER))
        for end in (self.server, self.client):
            end.ask("pace", PACE)

    def one_connection(self, condition):
        """Returns its RoCE packets, and what the condition gave."""
        with captured() as packets:
            self.client.ask("open", 1)
            self.server.await_open(1)
            result = wait_until(condition, "an outcome")
            self.server.await_bytes(3 * PACE)
            finish(self.client, self.server)
        self.assertNotIn("lane-failed", self.server.reasons() + self.client.reasons())
        return packets, result

    def expect_lane_with(self, mtu):
        packets, rows = self.one_connection(
            lambda: on_verbs(PEER, self.client) and on_verbs(LOCAL, self.server)
        )
        self.assertEqual(rows[0]["mtu"], mtu)
        return max(packet.size for packet in packets)

    def reason_is(self, reason):
        return lambda: connections(LOCAL, self.server.pid)[0]["reason"] == reason

    def test_unequal_mtus(self):
        for host in HOSTS:
            with changed(host, "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"):
                self.start()
                self.assertIn(self.expect_lane_with(1024), range(1024, 1024 + HEADER_BYTES))

    def test_a_path_that_drops_jumbo_frames(self):
        for host in HOSTS:
            with dropping_above(host, 1500):
                self.start()
                self.expect_lane_with(1024)
                self.assertLess(self.expect_lane_with(1024), 1500)

    def test_a_path_that_drops_even_standard_frames(self):
        with dropping_above(PEER, 600):
            self.start()
            for _ in range(3):
                packets, _ = self.one_connection(self.reason_is("large-packets"))
            self.assertEqual(packets, [])

    def test_one_trial_that_fails_bans_nobody(self):
        """Two packets are lost, so that Soft-RoCE resends as late as an adapter does after one."""
        with (
            changed(PEER, "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"),
            dropping(PEER, "udp dport 4791 udp length > 1000 quota until 2500 bytes"),
        ):
            self.start()
            self.expect_lane_with(1024)

    def test_a_plain_host_soon_gets_few_claims(self):
        self.start(client_env={})
        counts = []
        for _ in range(6):
            packets, _ = self.one_connection(self.reason_is("peer-silent"))
            counts.append(sum(packet.is_request for packet in packets))
        self.assertGreater(counts[0], 1)
        self.assertLessEqual(sum(counts[-3:]), 3, counts)


if __name__ == "__main__":
    unittest.main()
