"""Redis, nginx and PostgreSQL, without privileges, have over 95% of their bytes off TCP."""

import contextlib
import hashlib
import random
import sys

from containers import layouts, services
from containers.harness import ContainerTest, main
from containers.layouts import PORT, PROXY_PORT
from containers.services import postgresql_tool

KIB, MIB = 1 << 10, 1 << 20
WORK = 256 * MIB


class Apps(ContainerTest):
    def serve(self, layout, command):
        server = self.start(layout.server, command)
        server.wait_for_port(PORT)
        if layout.proxy:
            proxy = self.start(layout.proxy, services.sidecar(self.site, layout))
            proxy.wait_for_port(PROXY_PORT)
        return server

    @contextlib.contextmanager
    def on_lanes(self, payload):
        """Headers count against it, and so does each leg of a proxy."""
        before = self.site.tcp_bytes()
        yield
        share = (self.site.tcp_bytes() - before) / payload
        print(f"{self.id()}: {share:.2%} on TCP", file=sys.stderr)
        self.assertLess(share, 0.05)

    def redis(self, layout):
        self.serve(layout, services.redis_server(layout))
        size = 8 * KIB
        options = ["-t", "set,get", "-c", 2, "-d", size, "-n", WORK // size // 2]
        with self.on_lanes(WORK):
            self.start(layout.client, services.redis_benchmark(layout, *options)).finish()
        ask = ["redis-cli", "-h", layout.address, "-p", layout.port, "info", "commandstats"]
        self.assertIn(f"cmdstat_get:calls={options[-1]},", layout.client.run(ask))

    def nginx(self, layout):
        page = random.Random(1).randbytes(64 * KIB)
        self.site.write("page", page)
        self.serve(layout, services.nginx(self.site, layout))
        count = WORK // len(page)
        url = services.url(layout, f"page?[1-{count}]")
        with self.on_lanes(WORK):
            client = self.start(layout.client, f"curl -sSf --noproxy '*' '{url}' | sha1sum")
            digest = client.finish().split()[0]
        self.assertEqual(digest, hashlib.sha1(page * count).hexdigest())

    def postgresql(self, layout):
        data = self.site.folder / "data"
        initdb = [
            postgresql_tool("initdb"),
            "--no-sync",
            "--no-locale",
            "-A",
            "trust",
            "-U",
            "test",
        ]
        layout.server.run([*initdb, data])
        with (data / "pg_hba.conf").open("a") as access:
            print("host all all all trust", file=access)
        where = ["-h", layout.wildcard, "-p", PORT, "-k", ""]
        server = self.serve(layout, [postgresql_tool("postgres"), "-D", data, "-F", *where])
        server.wait_for_output("ready to accept")
        size = 32 * KIB
        script = self.site.write("query.sql", f"select repeat('12345678', {size // 8});")
        where = ["-h", layout.address, "-p", layout.port, "-U", "test", "postgres"]
        pgbench = [postgresql_tool("pgbench"), "-n", "-f", script, "-t", WORK // size, *where]
        with self.on_lanes(WORK):
            report = self.start(layout.client, pgbench).finish()
        self.assertIn(f"actually processed: {WORK // size}/", report)


def add_test(app, maker, v6):
    def test(self):
        app(self, maker(self.site, v6))

    setattr(Apps, f"test_{app.__name__}_{maker.__name__}_ipv{6 if v6 else 4}", test)


for each_app in (Apps.redis, Apps.nginx, Apps.postgresql):
    for each_maker in layouts.DIRECT + layouts.PROXIED:
        add_test(each_app, each_maker, False)
        add_test(each_app, each_maker, True)

if __name__ == "__main__":
    main()
