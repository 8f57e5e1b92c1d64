"""`rspreload probe` names each fault that is planted between two hosts."""

import json
import shutil
import unittest

from faults import fabric
from support import LOCAL, PEER, build_path, free_port, rdma_packets
from verbs.fabric_case import HOSTS, IS_IWARP, FabricCase, changed, dropping, dropping_above

STEPS = ["tcp", "rule", "key", "memory", "device", "lane", "large"]


class Probe(FabricCase):
    def run_both(self, *options, server_rule=None, client_rule=None, address=None, launcher=()):
        """Returns the server and the client, which have ended."""
        command = [build_path("preload/command/rspreload"), "probe", "--port", free_port()]
        server = self.enterContext(
            LOCAL.start(
                [*launcher, *command, "--listen", *options],
                {"RSPRELOAD_RULES": server_rule or self.rule},
            )
        )
        server.wait_for_output("waiting")
        client = self.enterContext(
            PEER.start(
                [*command, address or self.site.address, *options],
                {"RSPRELOAD_RULES": client_rule or self.rule},
            )
        )
        for end in (client, server):
            end.wait()
        return server, client

    def expect(self, step, fault, *options, **planted):
        for end in self.run_both("--json", *options, **planted):
            result = json.loads(end.output)
            self.assertEqual(
                (result["step"], result["fault"], result["ok"], end.status),
                (step, fault, not fault, int(bool(fault))),
                end.describe(),
            )
            self.assertEqual(bool(result["remedy"]), bool(fault))

    def test_a_good_path(self):
        before = rdma_packets()
        for end in self.run_both(server_rule=f"{self.rule} dscp=26"):
            self.assertEqual(end.status, 0, end.describe())
            lines = end.output.splitlines()
            self.assertEqual([line.split()[1] for line in lines[:-1:2]], STEPS)
            self.assertRegex(end.output, r"lane +\w+ +\w+ port 1, MTU 4096, class 104")
        self.assertGreater(rdma_packets() - before, 256)

    def test_nobody_listens(self):
        command = [build_path("preload/command/rspreload"), "probe", self.site.client_address]
        with LOCAL.start(command) as client:
            self.assertEqual(client.wait(), 1)
            self.assertRegex(client.output, "(?s)FAILED +tcp .*refused.*To mend: run")

    def test_no_device(self):
        with fabric.no_device(PEER):
            self.expect("device", "no-device")

    def test_a_wrong_key(self):
        other = f"auto any *:* key={self.site.new_key('other')}"
        self.expect("lane", "wrong-key", client_rule=other)

    def test_no_key(self):
        self.expect("key", "no-key", client_rule="auto any *:*")

    def test_no_rule(self):
        narrow = self.rule.replace("*:*", "*:6379")
        self.expect("rule", "no-rule", server_rule=narrow)
        self.expect(None, None, "--service", 6379, server_rule=narrow)

    def test_another_subnet(self):
        for host, own, other in ((LOCAL, 1, 2), (PEER, 2, 1)):
            address, route = f"10.{own}.0.1/24 dev eth0", f"10.{other}.0.0/24 dev eth0"
            self.enterContext(
                changed(
                    host,
                    f"ip address add {address} && ip route add {route} src 10.{own}.0.1",
                    f"ip address delete {address}",
                )
            )
        self.expect("lane", "off-subnet", address="10.1.0.1")
        self.rule += " peer=10.0.0.0/8"
        self.expect(None, None, address="10.1.0.1")

    def test_large_packets_dropped(self):
        """On iWARP the packets are TCP's, and none of these rules meets them."""
        self.rule += " timeout=20s"
        for host, size, step in zip(HOSTS, (1500, 600), ("large", "lane"), strict=True):
            with self.subTest(size), dropping_above(host, size):
                self.expect(*((None, None) if IS_IWARP else (step, "large-packets")))

    def test_all_packets_dropped(self):
        with dropping(PEER, "tcp flags syn" if IS_IWARP else "udp dport 4791"):
            if IS_IWARP:
                PEER.run("nft insert rule inet path input tcp flags syn,ack / syn,ack accept")
            self.expect("lane", "peer-silent")

    def test_no_locked_memory(self):
        limited = ["prlimit", "--memlock=65536", shutil.which("setpriv")]
        self.expect("memory", "no-locked-memory", launcher=[*limited, "--bounding-set=-ipc_lock"])


if __name__ == "__main__":
    unittest.main()
