"""Public tools over shared memory, against kernel TCP and a bare ring."""

import functools
import json
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from apps.deployment import Deployment
from apps.test_postgresql import tool as postgresql_tool
from apps.web import NGINX_CONFIGURATION
from support import LOCAL, build_path, free_port, wait_until

from .contest import OURS, TCP, Contest, Sample, metered, number

RING = "bare ring"
IPERF_WRITE_BYTES = 128 * 1024
# sockperf sizes its table of times by this rate, which must be one that it cannot reach.
SOCKPERF_RATE_LIMIT = 5_000_000


class OtherBuild(Deployment):
    def __init__(self, library: Path) -> None:
        super().__init__("shm")
        self.library = library.resolve(strict=True)

    def env(self, rules: str | None = None) -> dict[str, str]:
        return super().env(rules) | {"LD_PRELOAD": str(self.library)}


class OneHost:
    def __init__(self, seconds: int, against: Sequence[Path] = ()) -> None:
        self.seconds = seconds
        self.sites = {TCP: Deployment("tcp"), OURS: Deployment("shm")}
        self.sites |= {str(library): OtherBuild(library) for library in against}
        cores = sorted(os.sched_getaffinity(0))
        self.server_core, self.client_core = str(cores[0]), str(cores[-1])
        self.both_cores = f"{self.server_core},{self.client_core}"

    def remove(self) -> None:
        for site in self.sites.values():
            site.remove()

    @contextmanager
    def serving(self, over, port, command, cores=None, env=None):
        pinned = ["taskset", "-c", cores or self.server_core, *command]
        with LOCAL.start(pinned, self.sites[over].env() if env is None else env) as server:
            server.wait_for_port(port)
            yield server

    def start_client(self, over, command, cores=None):
        return LOCAL.start(
            ["taskset", "-c", cores or self.client_core, *command], self.sites[over].env()
        )

    def run_client(self, over, command, cores=None):
        """Returns its report, and the costs."""
        with metered() as costs, self.start_client(over, command, cores) as client:
            report = client.finish()
        return report, costs

    def ring(self, mode):
        """Returns messages a second, and a sample without its value."""
        command = [build_path("tests/bench/bare_ring"), mode, self.seconds]
        with metered() as costs:
            report = LOCAL.run([*command, self.server_core, self.client_core])
        count, seconds = map(float, report.split())
        return count / seconds, functools.partial(Sample, operations=count, costs=costs)

    def sockperf(self, over, *options):
        port = free_port()
        where = ["--tcp", "-i", "127.0.0.1", "-p", port]
        with self.serving(over, port, ["sockperf", "server", *where]):
            return self.run_client(
                over, ["sockperf", *options, *where, "-m", 64, "-t", self.seconds]
            )

    def ping_pong(self, over):
        if over == RING:
            rate, sample = self.ring("ping-pong")
            return sample(1e6 / rate)
        report, costs = self.sockperf(over, "ping-pong", "--full-rtt", "--mps", SOCKPERF_RATE_LIMIT)
        return Sample(
            number(r"percentile 50.000 = *([\d.]+)", report),
            number(r"SentMessages=(\d+)", report),
            costs,
            {"p99": number(r"percentile 99.000 = *([\d.]+)", report)},
        )

    def messages(self, over):
        if over == RING:
            rate, sample = self.ring("messages")
            return sample(rate)
        report, costs = self.sockperf(over, "throughput")
        return Sample(
            number(r"Message Rate is (\d+)", report), number(r"Total of (\d+)", report), costs
        )

    def bulk(self, over):
        if over == RING:
            rate, sample = self.ring("bulk")
            return sample(rate * IPERF_WRITE_BYTES * 8 / 1e9)
        port = free_port()
        with self.serving(over, port, ["iperf3", "-s", "-B", "127.0.0.1", "-p", port]):
            report, costs = self.run_client(
                over, ["iperf3", "-c", "127.0.0.1", "-p", port, "-t", self.seconds, "--json"]
            )
        received = json.loads(report)["end"]["sum_received"]
        return Sample(
            received["bits_per_second"] / 1e9, received["bytes"] / IPERF_WRITE_BYTES, costs
        )

    def redis_command(self, port):
        return ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]

    def redis(self, over, clients=1, pairs=1, cores=None):
        """The count of requests is sized by a short trial, since the tool has no time limit."""
        ports = [free_port() for _ in range(pairs)]

        def run(requests):
            with ExitStack() as stack, metered() as costs:
                command = ["redis-benchmark", "-t", "get", "-c", clients, "-n", requests, "--csv"]
                running = [
                    stack.enter_context(self.start_client(over, [*command, "-p", port], cores))
                    for port in ports
                ]
                rates = [number(r'"GET","([\d.]+)"', client.finish()) for client in running]
            # Together they are as fast as the last to finish.
            return Sample(min(rates) * pairs, requests * pairs, costs)

        with ExitStack() as stack:
            for port in ports:
                stack.enter_context(self.serving(over, port, self.redis_command(port), cores))
            return run(int(run(20_000 // pairs).value * self.seconds / pairs))

    def nginx_command(self, over, port, size=1024, requests=None):
        """It serves /page, and closes a connection after that many requests."""
        site = self.sites[over]
        site.write("page", "x" * size)
        configuration = NGINX_CONFIGURATION.format(
            user="" if os.geteuid() else "user nobody nogroup;",
            folder=site.folder,
            address=site.address,
            port=port,
            listen="",
            http="open_file_cache max=10;",
            server=f"keepalive_requests {requests};" if requests else "",
        ).replace("worker_processes 2", "worker_processes 1")
        return ["nginx", "-e", "stderr", "-c", site.write("nginx.conf", configuration)]

    def nginx(self, over, *options, **settings):
        port = free_port()
        with self.serving(over, port, self.nginx_command(over, port, **settings)):
            url = f"http://{self.sites[over].address}:{port}/page"
            report, costs = self.run_client(
                over, ["wrk", "-t1", "-c10", f"-d{self.seconds}", *options, url]
            )
        assert "Socket errors" not in report and "Non-2xx" not in report, report
        return Sample(
            number(r"Requests/sec: *([\d.]+)", report), number(r"(\d+) requests in", report), costs
        )

    def pgbench(self, over):
        site, port = self.sites[over], free_port()
        data = site.folder / "data"
        is_new = not data.exists()
        if is_new:
            initdb = [postgresql_tool("initdb"), "--no-sync", "-A", "trust", "-U", "bench", data]
            LOCAL.run(site.as_user(*initdb))
        postgres = [postgresql_tool("postgres"), "-D", data, "-F", "-k", site.folder, "-p", port]
        pgbench = [postgresql_tool("pgbench"), "-h", site.address, "-p", port, "-U", "bench"]
        with self.serving(
            over, port, site.as_user(*postgres, "-h", site.address), env={}
        ) as server:
            wait_until(lambda: "ready to accept" in server.errors, "PostgreSQL")
            if is_new:
                LOCAL.run([*pgbench, "-i", "postgres"])
            report, costs = self.run_client(over, [*pgbench, "-nS", "-T", self.seconds, "postgres"])
            server.stop(signal.SIGINT)
        return Sample(number(r"tps = ([\d.]+)", report), number(r"processed: (\d+)", report), costs)

    def contests(self) -> list[Contest]:
        two, three, partial = [*self.sites], [*self.sites, RING], functools.partial
        rate = "requests/s"
        closing = ("-H", "Connection: close")
        return [
            Contest("ping-pong", "sockperf ping-pong, 64 B", "µs", three, self.ping_pong, 15, True),
            Contest("messages", "sockperf, 64 B one way", "messages/s", three, self.messages, 20),
            Contest("bulk", "iperf3, one stream", "Gbit/s", three, self.bulk, 2.5),
            Contest("redis-1", "Redis GET, 1 client", rate, two, self.redis, 5),
            Contest(
                "redis-50", "Redis GET, 50 clients", rate, two, partial(self.redis, clients=50), 5
            ),
            Contest("nginx", "nginx, keep-alive, 1 KiB", rate, two, self.nginx, 2),
            Contest("pgbench", "pgbench -S, 1 client", "transactions/s", two, self.pgbench, 1.3),
            Contest(
                "short",
                "nginx, a connection per request",
                rate,
                two,
                lambda over: self.nginx(over, *closing),
                0.95,
                needs_lanes=False,
            ),
            Contest(
                "one-core",
                "Redis GET, both ends on one core",
                rate,
                two,
                partial(self.redis, cores=self.server_core),
                1,
            ),
            Contest(
                "crowded",
                "Redis GET, 16 processes on two cores",
                rate,
                two,
                partial(self.redis, pairs=8, cores=self.both_cores),
                1,
            ),
        ]
