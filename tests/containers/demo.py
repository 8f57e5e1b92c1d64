"""What `scripts/demo --containers` runs: Redis GET between two containers, through a NAT."""

import os
import sys

from . import layouts, services
from .layouts import PORT, Layout
from .namespaces import Site, become_router

REQUESTS = 50_000


def measure(site: Site, layout: Layout, env: dict[str, str]) -> float:
    cores = sorted(os.sched_getaffinity(0))
    server = ["taskset", "-c", cores[0], *services.redis_server(layout)]
    client = services.redis_benchmark(layout, "-t", "get", "-c", 1, "-n", REQUESTS)
    with layout.server.start(server, env) as redis:
        redis.wait_for_port(PORT)
        before = site.tcp_bytes()
        with layout.client.start(["taskset", "-c", cores[-1], *client], env) as benchmark:
            report = benchmark.finish(600)
        count = site.tcp_bytes() - before
    rate = float(report.splitlines()[-1].split(",")[1].strip('"'))
    # Each request on TCP takes over a hundred bytes, with its reply and their headers.
    transport = "tcp" if count > 50 * REQUESTS else "shm"
    print(
        f"{'with' if env else 'without':>7} the preload: {rate:9,.0f} requests a second"
        f" over {transport} ({REQUESTS:,} requests put {count:,} bytes on the network)",
        flush=True,
    )
    if env and transport != "shm":
        sys.exit(f"The connection did not move. The preload's log:\n{benchmark.errors}")
    return rate


def main() -> None:
    become_router()
    print("Redis GET, one client, between two containers without privileges, by a published port")
    with Site() as site:
        layout = layouts.published(site, False)
        plain = measure(site, layout, {})
        print(f"{measure(site, layout, site.env()) / plain:.1f} times the rate of kernel TCP")


if __name__ == "__main__":
    main()
