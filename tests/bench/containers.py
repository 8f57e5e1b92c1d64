"""Two containers, joined by a published port, against kernel TCP on the same path."""

import functools
import os
from contextlib import contextmanager

from containers import layouts, services
from containers.layouts import PORT
from containers.namespaces import Site

from .contest import ON_NETWORK, OURS, SEGMENTS, TCP, Contest, Sample, metered, number
from .one_host import SOCKPERF_RATE_LIMIT

BOTH = ("client", "server")
# At most 1.05 times TCP's cost.
NO_WORSE = 0.952


class Containers:
    def __init__(self, site: Site, seconds: int) -> None:
        self.site, self.seconds = site, seconds
        self.layout = layouts.published(site, False)
        # A connection for each request would use up the ports.
        self.layout.client.network.run("echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets")
        cores = sorted(os.sched_getaffinity(0))
        self.cores = {"server": cores[0], "client": cores[-1]}

    def start(self, end, over, preloaded, command):
        env = self.site.env({"RSPRELOAD_LOG": "error"}) if over == OURS and end in preloaded else {}
        return getattr(self.layout, end).start(["taskset", "-c", self.cores[end], *command], env)

    @contextmanager
    def serving(self, over, preloaded, command):
        """Gives a function that runs a client, and returns its report and the costs."""

        def run(client_command):
            before = self.site.tcp_bytes()
            with (
                metered() as costs,
                self.start("client", over, preloaded, client_command) as client,
            ):
                report = client.finish()
            # The router has no TCP of its own.
            del costs[SEGMENTS]
            return report, costs | {ON_NETWORK: self.site.tcp_bytes() - before}

        with self.start("server", over, preloaded, command) as server:
            server.wait_for_port(PORT)
            yield run

    def ping_pong(self, over):
        where = ["--tcp", "-i", self.layout.address, "-p", self.layout.port]
        options = ["--full-rtt", "--mps", SOCKPERF_RATE_LIMIT, "-m", 64, "-t", self.seconds]
        with self.serving(over, BOTH, ["sockperf", "server", "--tcp", "-p", PORT]) as run:
            report, costs = run(["sockperf", "ping-pong", *where, *options])
        median = number(r"percentile 50.000 = *([\d.]+)", report)
        return Sample(median, number(r"SentMessages=(\d+)", report), costs)

    def redis(self, over, preloaded=BOTH, options=()):
        """The count of requests is sized by a short trial, since the tool has no time limit."""
        command = services.redis_benchmark(self.layout, "-t", "get", "-c", 1, *options, "-n")
        requests = 5000
        with self.serving(over, preloaded, services.redis_server(self.layout)) as run:
            for _ in ("trial", "measurement"):
                report, costs = run([*command, requests])
                sample = Sample(number(r'"GET","([\d.]+)"', report), requests, costs)
                requests = int(sample.value * self.seconds)
        return sample

    def nginx(self, over):
        self.site.write("page", "x" * 1024)
        server = services.nginx(self.site, self.layout, "keepalive_requests 50;")
        client = ["wrk", "-t1", "-c10", f"-d{self.seconds}", services.url(self.layout, "page")]
        with self.serving(over, BOTH, [*server, "-g", "master_process off;"]) as run:
            report, costs = run(client)
        assert "Socket errors" not in report and "Non-2xx" not in report, report
        rate = number(r"Requests/sec: *([\d.]+)", report)
        return Sample(rate, number(r"(\d+) requests in", report), costs)

    def contests(self) -> list[Contest]:
        two, rate = [TCP, OURS], "requests/s"
        contests = [
            Contest("ping-pong", "sockperf ping-pong, 64 B", "µs", two, self.ping_pong, 10, True),
            Contest("redis", "Redis GET, 1 client", rate, two, self.redis, 5),
            Contest("nginx", "nginx, 50 replies of 1 KiB a connection", rate, two, self.nginx, 2),
        ]
        for plain, preloaded in (BOTH, BOTH[::-1]):
            for suffix, title, options in (
                ("", "Redis GET", ()),
                ("-short", "Redis, a connection per request", ("-k", 0)),
            ):
                run = functools.partial(self.redis, preloaded=[preloaded], options=options)
                name = f"plain-{plain}{suffix}"
                title = f"{title}, plain {plain}"
                contests.append(Contest(name, title, rate, two, run, NO_WORSE, needs_lanes=False))
        return contests
