"""etcd, NATS and Caddy, with each other and with peers that use libc."""

import hashlib
import sys
from pathlib import Path

from apps.scenario import KIB, MIB, PATIENCE, amount, main
from apps.web import WebScenario
from go.common import RUN_GO
from support import LOCAL, free_port, wait_until

CLIENTS = [sys.executable, Path(__file__).parent / "service_client.py"]

CADDY = """
{{
    admin off
    auto_https off
}}
http://{address}:{port} {{
    bind {address}
    reverse_proxy {origin}
}}
"""


class Services(WebScenario):
    def start_etcd(self, count):
        """Returns the members' addresses for clients."""
        clients, peers = (
            [f"{self.site.address}:{free_port()}" for _ in range(count)] for _ in range(2)
        )
        cluster = ",".join(f"m{i}=http://{peer}" for i, peer in enumerate(peers))
        members = []
        for i, (client, peer) in enumerate(zip(clients, peers, strict=True)):
            options = {
                "name": f"m{i}",
                "data-dir": self.site.folder / f"etcd-{i}",
                "listen-client-urls": f"http://{client}",
                "advertise-client-urls": f"http://{client}",
                "listen-peer-urls": f"http://{peer}",
                "initial-advertise-peer-urls": f"http://{peer}",
                "initial-cluster": cluster,
                "election-timeout": amount(3000, 10000),
            }
            flags = [f"--{name}={value}" for name, value in options.items()]
            members.append(self.start(LOCAL, [*RUN_GO, "etcd", *flags]))
        for member in members:
            member.wait_for_output("ready to serve client requests", PATIENCE)
        return clients

    def test_etcd_replicates(self):
        members = self.start_etcd(3)
        with self.on_lanes() as traffic:
            stored = int(self.run_client([*CLIENTS, "etcd", amount(96, 8) * MIB, *members]))
            # To one member, from there to two more, and back from each of the three.
            traffic.payload = 6 * stored
        # etcd's own client speaks gRPC.
        value = hashlib.sha256(b"value").hexdigest() * KIB
        etcdctl = ["env", "ETCDCTL_API=3", *RUN_GO, "etcdctl", "--command-timeout=60s"]
        self.run_client([*etcdctl, f"--endpoints={members[0]}", "put", "last", value])
        read = self.run_client([*etcdctl, f"--endpoints={members[2]}", "get", "last"])
        self.assertEqual(read.split(), ["last", value])

    def test_nats_routes(self):
        ports, route = [free_port(), free_port()], f"nats://{self.site.address}:{free_port()}"
        other = f"nats://{self.site.address}:{free_port()}"
        servers = [
            self.serve(
                port,
                [*RUN_GO, "nats-server", "-a", self.site.address, "-p", port]
                + ["--cluster_name", "test", "--cluster", *cluster],
            )
            for port, cluster in zip(ports, ([route], [other, "--routes", route]), strict=True)
        ]
        wait_until(lambda: all("Route connection created" in it.errors for it in servers), "routes")
        with self.on_lanes() as traffic:
            addresses = [f"{self.site.address}:{port}" for port in ports]
            sent = self.run_client([*CLIENTS, "nats", amount(256, 16) * MIB, *addresses])
            traffic.payload = 3 * int(sent)

    def test_caddy_between_wrk_and_nginx(self):
        origin, port = self.start_nginx()[1], free_port()
        text = CADDY.format(address=self.site.address, port=port, origin=origin)
        options = ["--adapter=caddyfile", "--config", self.site.write("Caddyfile", text)]
        folders = dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(self.site.folder))
        self.serve(port, [*RUN_GO, "caddy", "run", *options], env=self.site.env() | folders)
        self.load(f"http://{self.site.address}:{port}", legs=2)


if __name__ == "__main__":
    main()
