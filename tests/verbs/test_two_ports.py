"""When its port fails, a connection goes on over TCP, and then takes a lane on another."""

import contextlib
import os
import random
import time
import unittest

from faults import fabric
from faults.workload import Streams, finish
from support import LOCAL, PEER, free_port, wait_until
from verbs.fabric_case import HOSTS, FabricCase, changed, connections, dropping

FAILURES = int(os.environ.get("TEST_LANE_FAILURES", "4"))
IS_TIMED = "TEST_LANE_FAILURES" in os.environ
RETURN_SECONDS = 5
PACE = 2000
INTERFACES = {os.environ["TEST_RDMA_DEVICE"]: "eth0", "second": "eth2"}


def device_deleted(host, device):
    add = f"$TEST_ADD_DEVICE {device} {INTERFACES[device]}"
    return changed(host, f"rdma link delete {device}", add)


def packets_dropped(host, device):
    return dropping(host, f"iif {INTERFACES[device]} {fabric.RDMA_PACKETS}")


def link_down(host, device):
    """TCP would go down with eth0."""
    if INTERFACES[device] == "eth0":
        return packets_dropped(host, device)
    # Soft-RoCE never connects again once its connection manager has sent on a link that is down.
    mend = f"ip link set eth2 up && rdma link delete {device} && $TEST_ADD_DEVICE {device} eth2"
    return changed(host, "ip link set eth2 down", mend)


class TwoPorts(FabricCase):
    def start(self, address):
        # Only the timed run has the defaults: a busy machine can stall a host for longer.
        env = self.site.env(self.rule if IS_TIMED else f"{self.rule} timeout=10s")
        place = [address, free_port()]
        self.server = self.enterContext(Streams(["listen", *place], env))
        self.client = self.enterContext(Streams(["connect", *place], env, PEER))
        for end in (self.server, self.client):
            end.ask("pace", PACE)
        self.client.ask("open", 1)
        self.server.await_open(1)
        return self.await_lane()

    def await_lane(self, other_than=None):
        """Returns the device, once the server has received on it."""
        first = {}

        def device():
            [row] = connections(LOCAL, self.server.pid)
            if row["device"] in (None, other_than) or row["device"].startswith("#"):
                return None
            received = first.setdefault(row["device"], row["lane_received"])
            return row["lane_received"] > received and row["device"]

        try:
            # Now and then, Soft-RoCE takes 50 s to destroy a queue pair whose link went down.
            return wait_until(device, "a lane", 70)
        except AssertionError as error:
            logs = f"{self.server.log[-1500:]}\n{self.client.log[-1500:]}"
            rows = connections(LOCAL, self.server.pid) + connections(PEER, self.client.pid)
            stacks = [
                end.host.run(f"cat /proc/{end.pid}/task/*/stack; dmesg | tail -5")
                for end in (self.server, self.client)
            ]
            raise AssertionError("\n".join(map(str, (error, rows, *stacks, logs)))) from None

    def test_failures_in_mid_stream(self):
        for number, host in enumerate(HOSTS, 1):
            self.enterContext(
                changed(
                    host,
                    f"ip address add 203.0.113.{number}/24 dev eth2 && "
                    "ip link set eth2 mtu 9000 up && $TEST_ADD_DEVICE second eth2",
                    "rdma link delete second; ip address flush eth2; ip link set eth2 down",
                )
            )
        seed = int(os.environ.get("TEST_SEED", random.getrandbits(32)))
        dice = random.Random(seed)
        device = self.start(self.site.address)
        times = []
        for number in range(FAILURES):
            fault = dice.choice((device_deleted, packets_dropped, link_down))
            host = dice.choice(HOSTS)
            time.sleep(dice.uniform(0, 0.5))
            with fault(host, device):
                start = time.monotonic()
                device = self.await_lane(other_than=device)
                times.append(time.monotonic() - start)
            print(seed, number, fault.__name__, HOSTS.index(host), device, times[-1], flush=True)
        finish(self.client, self.server)
        print(f"median {sorted(times)[FAILURES // 2]:.1f} s, longest {max(times):.1f} s")
        if IS_TIMED:
            self.assertLess(max(times), RETURN_SECONDS)

    def test_a_bond_changes_its_port(self):
        """Each host's bond has two tunnels over the spare link as its ports."""
        for number, host in enumerate(HOSTS, 1):
            ports = "".join(
                f"ip link add port{n} type vxlan id {n} remote 10.9.0.{3 - number} dstport 4789; "
                f"ip link set port{n} master bond; "
                for n in (1, 2)
            )
            self.enterContext(
                changed(
                    host,
                    f"set -e; ip link set eth2 up; ip address add 10.9.0.{number}/24 dev eth2; "
                    f"ip link add bond type bond mode active-backup miimon 50; {ports}"
                    f"ip address add 203.0.113.{number}/24 dev bond; ip link set bond up; "
                    "$TEST_ADD_DEVICE bonded bond",
                    "rdma link delete bonded; for link in bond port1 port2; do "
                    "ip link delete $link; done; ip address flush eth2; ip link set eth2 down",
                )
            )
        self.assertEqual(self.start("203.0.113.1"), "bonded")
        for port in ("port1", "port2"):
            with contextlib.ExitStack() as stack:
                for host in HOSTS:
                    link = f"ip link set {port}"
                    stack.enter_context(changed(host, f"{link} down", f"{link} up"))
                    # Long enough, the first time, for the lane to fail.
                    time.sleep(3 * (port == "port1" and host is LOCAL))
                self.server.await_bytes(10 * PACE)
                self.await_lane()
        finish(self.client, self.server)


if __name__ == "__main__":
    unittest.main()
