"""Traffic as services see it: short connections, pauses, pools, threads, and a part of capacity."""

import functools
import json
from dataclasses import dataclass

from support import build_path, free_port

from .contest import CPU, TCP, Contest, Sample
from .one_host import OneHost

UNIX = "Unix socket"
KIB = 1024
# The counts of requests below are for this value of --seconds.
FULL_SECONDS = 2
LOAD_PERCENTAGES = (10, 30, 70)
# No row may cost more than this, in CPU or in time, against TCP.
CEILING = 1.05


@dataclass
class Shape:
    name: str
    requests: int
    settings: dict[str, int]
    # Ours over TCP's, at most.
    cpu: float
    round_trip: float
    # A shorter run would change the shape: a pool's connections have to be used often enough.
    fewest_requests: int = 0
    needs_lanes: bool = True


SHAPES = [
    Shape("one-request-connections", 6000, {"lifetime": 1}, CEILING, CEILING, needs_lanes=False),
    Shape(
        "one-request-of-128k", 2500, {"lifetime": 1, "reply": 128 * KIB}, 1, 1, needs_lanes=False
    ),
    # As a web stack that opens its cache connection anew for each page.
    Shape("page-of-3-queries", 9000, {"lifetime": 3}, 1.02, CEILING, needs_lanes=False),
    Shape("page-of-20-queries", 20000, {"lifetime": 20}, 0.85, 1),
    Shape("page-of-60-queries", 30000, {"lifetime": 60}, 0.55, 1),
    Shape("ten-requests-of-32k", 8000, {"pool": 50, "lifetime": 10, "reply": 32 * KIB}, 0.75, 0.5),
    Shape("fifty-small-requests", 15000, {"pool": 50, "lifetime": 50}, 0.35, 0.2),
    # The kernel's timer slack makes a pause 50 µs longer.
    Shape("request-every-50us", 8000, {"pause": 1}, 0.9, 0.7),
    Shape("request-every-200us", 4000, {"pause": 200}, 1, 0.7),
    Shape("request-every-1ms", 1500, {"pause": 1000}, 1, 0.7),
    Shape("request-every-10ms", 300, {"pause": 10000}, 1, 0.7),
    Shape("pool-of-500-in-turn", 50000, {"pool": 500}, 0.35, 0.15, 50000),
    Shape(
        "bulk-pool-of-300", 900, {"pool": 300, "reply": KIB * KIB, "pause": 6000}, 1, 1, 600, False
    ),
    Shape("8-threads-one-epoll", 2500, {"clients": 8, "workers": 8, "pause": 300}, 0.9, 0.9),
    Shape("64-threads-one-epoll", 2500, {"clients": 8, "workers": 64, "pause": 300}, 1, 1),
]


Report = tuple[str, dict[str, float]]


def round_trips(report: Report) -> Sample:
    found = json.loads(report[0])
    costs = report[1] | {CPU: found["cpu"] * 1e6}
    return Sample(found["median"] * 1e6, found["requests"], costs, {"p99": found["p99"] * 1e6})


def rate(report: Report) -> Sample:
    found = json.loads(report[0])
    costs = report[1] | {CPU: found["cpu"] * 1e6}
    return Sample(found["requests"] / found["seconds"], found["requests"], costs)


class Everyday:
    def __init__(self, host: OneHost) -> None:
        self.host = host
        self.capacities: dict[str, float] = {}

    def run_shape(self, over: str, settings: dict[str, int]) -> Report:
        """The scheduler places the threads, on the two cores."""
        words = [f"{name}={value}" for name, value in settings.items()]
        command = [build_path("tests/bench/shape"), f"local={over == UNIX:d}", *words]
        site = TCP if over == UNIX else over
        return self.host.run_client(site, command, self.host.both_cores)

    def shape(self, shape: Shape, over: str) -> Sample:
        requests = max(shape.requests * self.host.seconds // FULL_SECONDS, shape.fewest_requests)
        return round_trips(self.run_shape(over, {"requests": requests, **shape.settings}))

    def spawning(self, over: str) -> Sample:
        settings = {"seconds": self.host.seconds + 1, "pool": 10, "spawn_every": 1000}
        return rate(self.run_shape(over, settings))

    def paced(self, service: str, over: str, requests_a_second: float) -> Report:
        port = free_port()
        if service == "redis":
            command, request = self.host.redis_command(port), "GET key\r\n"
        else:
            # One process, so that its CPU time is the whole server's.
            command = [*self.host.nginx_command(over, port), "-g", "master_process off;"]
            request = "GET /page HTTP/1.1\r\nHost: bench\r\n\r\n"
        with self.host.serving(over, port, command) as server:
            load = [port, server.pid, requests_a_second, self.host.seconds / 2, request]
            return self.host.run_client(over, [build_path("tests/bench/paced"), *load])

    def partly_loaded(self, service: str, percentage: int, over: str) -> Sample:
        if service not in self.capacities:
            self.capacities[service] = rate(self.paced(service, TCP, 0)).value
        return round_trips(self.paced(service, over, self.capacities[service] * percentage / 100))

    def contests(self) -> dict[str, list[Contest]]:
        """By group."""
        partial, two = functools.partial, [*self.host.sites]

        def timed(
            name: str,
            title: str,
            contenders: list[str],
            run,
            cpu: float,
            time: float,
            needs_lanes: bool = True,
        ):
            return Contest(name, title, "µs", contenders, run, 1 / time, True, cpu, needs_lanes)

        def web(name: str, title: str, size: int, requests: int, target: float) -> Contest:
            run = partial(self.host.nginx, size=size, requests=requests)
            return Contest(name, title, "requests/s", two, run, target, needs_lanes=requests > 1)

        shapes = [
            timed(
                s.name,
                s.name,
                [*two, UNIX],
                partial(self.shape, s),
                s.cpu,
                s.round_trip,
                s.needs_lanes,
            )
            for s in SHAPES
        ]
        loads = [
            timed(
                f"{service.lower()}-at-{percentage}",
                f"{service} at {percentage}% of TCP's capacity",
                two,
                partial(self.partly_loaded, service.lower(), percentage),
                CEILING,
                CEILING,
            )
            for service in ("Redis", "nginx")
            for percentage in LOAD_PERCENTAGES
        ]
        services = [
            web("nginx-1x128k", "nginx, 1 reply of 128 KiB a connection", 128 * KIB, 1, 1),
            web("nginx-10x32k", "nginx, 10 replies of 32 KiB a connection", 32 * KIB, 10, 1.3),
            web("nginx-50x1k", "nginx, 50 replies of 1 KiB a connection", KIB, 50, 2),
            Contest(
                "spawning",
                "a service that spawns every second",
                "requests/s",
                two,
                self.spawning,
                1,
            ),
        ]
        return {"shapes": shapes, "services": loads + services}
