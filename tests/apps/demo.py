"""What scripts/demo runs: Redis GET with one client, on kernel TCP and under the preload."""

import os
import sys

from support import LOCAL, enter_private_network, free_port, rdma_packets, tcp_segments

from .deployment import Deployment


def measure(site: Deployment, env: dict[str, str]) -> tuple[float, str]:
    """Returns the rate, and the transport that the kernel's and the device's counters show."""
    verbs = site.transport == "verbs"
    requests = 100_000 if site.client is LOCAL else 5000
    port = free_port()
    cores = sorted(os.sched_getaffinity(0))
    server = ["taskset", "-c", cores[0], "redis-server", "--bind", site.address, "--port", port]
    # The address of a real device may be open to others, so the server gets a password.
    password = os.urandom(16).hex()
    settings = f'save ""\ndir {site.folder}\nrequirepass {password}\n'
    server.insert(4, site.write("redis.conf", settings, 0o600))
    client = ["taskset", "-c", cores[-1], "redis-benchmark", "-h", site.address, "-p", port]
    client += ["-a", password, "-t", "get", "-c", 1, "-n", requests, "--csv"]
    with LOCAL.start(server, env) as redis:
        redis.wait_for_port(port)
        segments, packets = tcp_segments(), rdma_packets() if verbs else 0
        report = site.client.run(client, env, timeout=600)
        segments, packets = tcp_segments() - segments, rdma_packets() - packets if verbs else 0
    rate = float(report.splitlines()[-1].split(",")[1].strip('"'))
    counts = f"{segments:,} TCP segments" + f", {packets:,} RDMA packets" * verbs
    if segments > requests:
        transport = "tcp"
    else:
        transport = "verbs" if packets > requests else "shm"
    print(
        f"{'with' if env else 'without':>7} the preload: {rate:9,.0f} requests a second"
        f" over {transport:5} ({requests:,} requests took {counts})",
        flush=True,
    )
    return rate, transport


def main(wanted: str) -> None:
    if wanted == "shm":
        enter_private_network()
    site = Deployment(wanted)
    log = site.write("log", "")
    logging = {"RSPRELOAD_LOG": "info", "RSPRELOAD_LOG_FILE": str(log)}
    print("Redis GET, one client", flush=True)
    try:
        plain, _ = measure(site, {})
        preloaded, transport = measure(site, site.env() | logging)
        reasons = log.read_text()
    finally:
        site.remove()
    if transport != wanted:
        sys.exit(f"The connection did not move to {wanted}. The preload's log:\n{reasons}")
    print(f"{preloaded / plain:.1f} times the rate of kernel TCP")


if __name__ == "__main__":
    main(sys.argv[1])
