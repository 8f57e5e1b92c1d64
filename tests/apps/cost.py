"""Measures each service's CPU for a request, on TCP and under the preload, for scripts/services.

It runs the service's own test, so the work is checked and its path is proved.
"""

import argparse
import fnmatch
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .postgres import TRANSACTION_BYTES
from .scenario import KIB, MIB, Traffic

PAGE = 32 * KIB
ECHO = 2 * 16 * KIB
DOCUMENT = Path(__file__).resolve().parents[2] / "docs/compatibility.md"


@dataclass
class Service:
    name: str  # as in the first column of the document's table
    script: str
    case: str
    request_bytes: int  # what one request adds to the test's payload


SERVICES = [
    Service("Redis", "redis", "test_benchmark", 16 * KIB),
    Service("memcached", "memcached", "test_threads", 15_000),
    Service("PostgreSQL", "postgresql", "test_pgbench", TRANSACTION_BYTES),
    Service("pgbouncer", "pgbouncer", "test_pgbench", 2 * TRANSACTION_BYTES),
    Service("MariaDB", "mariadb", "test_rows", 4 * KIB),
    Service("nginx", "nginx", "test_files", PAGE),
    Service("Apache", "web_servers", "test_apache_event", PAGE),
    Service("lighttpd", "web_servers", "test_lighttpd", PAGE),
    Service("php-fpm", "web_servers", "test_php_fpm", 2 * PAGE),
    Service("gunicorn", "web_servers", "test_gunicorn", PAGE),
    Service("uvicorn", "web_servers", "test_uvicorn", PAGE),
    Service("haproxy", "haproxy", "test_http", 2 * PAGE),
    Service("Varnish", "proxies", "test_varnish", PAGE),
    Service("Squid", "proxies", "test_squid", PAGE),
    Service("stunnel", "proxies", "test_stunnel", 2 * PAGE),
    Service("Tinyproxy", "proxies", "test_tinyproxy", 2 * MIB),
    Service("gRPC", "grpc", "test_unary", ECHO),
    Service("RabbitMQ", "messaging", "test_rabbitmq", ECHO),
    Service("mosquitto", "messaging", "test_mosquitto", ECHO),
    Service("beanstalkd", "messaging", "test_beanstalkd", ECHO),
    Service("ZeroMQ", "messaging", "test_zeromq", ECHO),
    Service("Open MPI", "messaging", "test_open_mpi", ECHO),
    Service("Python", "runtimes", "test_python", MIB),
    Service("Node", "runtimes", "test_node", 100_000),
    Service("Java", "runtimes", "test_java_nio", MIB),
    Service("curl", "curl", "test_download", MIB),
    Service("iperf3", "iperf3", "test_one_stream", MIB),
    Service("sockperf", "sockperf", "test_blocking", 2 * KIB),
    Service("socat", "proxies", "test_socat", 2 * MIB),
    Service("rsync", "rsync", "test_pull", MIB),
    Service("OpenSSH", "inheritors", "test_ssh_stays", MIB),
]


def run(service: Service, transport: str) -> Traffic:
    script = Path(__file__).with_name(f"test_{service.script}.py")
    with tempfile.NamedTemporaryFile("r") as report:
        subprocess.run(
            [sys.executable, script, "-k", service.case],
            env=os.environ | {"TEST_TRANSPORT": transport, "TEST_TRAFFIC_REPORT": report.name},
            capture_output=True,
            text=True,
            check=True,
        )
        return Traffic(**json.load(report))


def measure(service: Service, rounds: int) -> list[str]:
    """The row's measured cells. The two take turns to go first."""
    runs: dict[str, list[Traffic]] = {"tcp": [], "shm": []}
    for turn in range(rounds):
        for transport in sorted(runs, reverse=turn % 2 == 0):
            runs[transport].append(run(service, transport))
    tcp, ours = (
        1e6 * service.request_bytes * statistics.median(t.cpu_seconds / t.payload for t in turns)
        for turns in runs.values()
    )
    share = max(traffic.tcp_bytes / traffic.payload for traffic in runs["shm"])
    shown_share = "all" if share >= 1 else f"{share:.1%}"
    return [shown_share, f"{tcp:,.0f}", f"{ours:,.0f}", f"{ours / tcp:.2f}"]


def revise(document: str, service: Service, cells: list[str]) -> tuple[str, str]:
    """Puts the cells at the end of the service's row. Returns the document, and that row."""
    old = next(line for line in document.splitlines() if line.startswith(f"| {service.name} |"))
    kept = old.removesuffix(" |").split(" | ")[: -len(cells)]
    row = " | ".join(kept + cells) + " |"
    return document.replace(old, row, 1), row


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/services")
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_intermixed_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen: list[Service] = []
    for name in options.names:
        matches = [each for each in SERVICES if fnmatch.fnmatch(each.name.lower(), name.lower())]
        if not matches:
            parser.error(f"{name!r} is none of: {', '.join(each.name for each in SERVICES)}")
        chosen += matches

    status = 0
    for service in chosen:
        try:
            cells = measure(service, options.rounds)
        except subprocess.CalledProcessError as failure:
            print(f"{service.name} failed:\n{failure.stderr}", file=sys.stderr)
            status = 1
            continue
        document, row = revise(DOCUMENT.read_text(), service, cells)
        print(row, flush=True)
        if options.write:
            DOCUMENT.write_text(document)
    return status


if __name__ == "__main__":
    sys.exit(main())
