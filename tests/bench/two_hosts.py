"""Verbs between two hosts, against upstream's libraries, the kernel's SMC-R and TCP.

Servers run here and clients on the peer. Counts are this host's.
"""

import functools
import glob
import os
import pwd
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apps.deployment import Deployment
from support import LOCAL, PEER, Process, build_path, free_port, rdma_packets, wait_until
from support.interop import wait_for_listener

from .contest import OURS, TCP, Contest, Fact, Sample, metered, number, progress

SMC, SYSTEM = "SMC-R", "upstream"
AUTO = f"{OURS}, auto"
CONNECTIONS = 50
LOCKED_MEMORY = 8 << 20
PATIENCE = 120
UNENDING = 10**9
TRACING = Path("/sys/kernel/tracing")


def helper(name: str) -> str:
    return str(build_path(f"tests/bench/lib{name}.so"))


def upstream_preload(path: Path) -> dict[str, str]:
    """Older ones lack epoll and accept4(), which memcached can be made to do without."""
    if b"epoll_wait" in path.read_bytes():
        return {"LD_PRELOAD": str(path)}
    return {"LD_PRELOAD": f"{helper('no_accept4')} {path}", "EVENT_NOEPOLL": "1"}


def queue_pairs(pid: int) -> int:
    """The kernel lists each under the thread that made it."""
    pairs = LOCAL.run(["rdma", "resource", "show", "qp"])
    return sum(pairs.count(f" pid {thread} ") for thread in os.listdir(f"/proc/{pid}/task"))


def next_memcaslap_totals(client: Process) -> tuple[float, float]:
    def totals() -> list[tuple[str, str]]:
        return re.findall(r"Total Statistics\n.*\n.*\nGlobal +(\d+) +(\d+) ", client.output)

    seen = len(totals())
    wait_until(lambda: len(totals()) > seen, "memcaslap's next report", PATIENCE)
    seconds, operations = totals()[-1]
    return float(seconds), float(operations)


@contextmanager
def system_call_trace() -> Iterator[Path]:
    """The kernel's, which needs root. strace would slow the traffic, and so change its calls."""
    LOCAL.run(f"mountpoint -q {TRACING} || mount -t tracefs none {TRACING}")
    folder = TRACING / f"instances/rspreload-{os.getpid()}"
    folder.mkdir()
    try:
        # An empty list would mean every process. The one to be traced replaces this.
        (folder / "set_event_pid").write_text("1")
        (folder / "options/event-fork").write_text("1")
        (folder / "events/raw_syscalls/sys_enter/enable").write_text("1")
        yield folder
    finally:
        folder.rmdir()


class TwoHosts:
    def __init__(self, seconds: int, other_upstream: Path | None) -> None:
        self.seconds = seconds
        self.site = Deployment("verbs")
        self.address = self.site.address
        self.redis_socket = self.site.folder / "redis"
        preload = glob.glob("/usr/lib/*-gnu/rsocket/librspreload.so.1")[0]
        self.libraries = {SYSTEM: {"LD_LIBRARY_PATH": str(Path(preload).parents[1])}}
        self.preloads = {SYSTEM: upstream_preload(Path(preload))}
        if other_upstream:
            name, folder = f"upstream, {other_upstream.name}", other_upstream / "lib"
            self.libraries[name] = {"LD_LIBRARY_PATH": str(folder)}
            self.preloads[name] = upstream_preload(folder / "rsocket/librspreload.so")
            self.preloads[name] |= self.libraries[name]
        self.upstreams = list(self.libraries)
        self.libraries[OURS] = {"LD_LIBRARY_PATH": str(build_path("lib"))}
        self.preloads |= {
            OURS: self.site.env(),
            TCP: {},
            SMC: {"LD_PRELOAD": helper("smc_sockets")},
        }

    def remove(self) -> None:
        self.site.remove()

    @contextmanager
    def metered(self):
        packets = rdma_packets()
        with metered() as costs:
            yield costs
        costs["RDMA packets"] = rdma_packets() - packets

    def run_rstream(self, over, shape, **more):
        """Returns the server's report, and the costs."""
        port, env = free_port(), self.libraries[over]
        options = ["-p", port, *shape]
        with LOCAL.start(["rstream", "-b", self.address, *options], env | more) as server:
            wait_for_listener(server, port)
            with self.metered() as costs:
                PEER.run(["rstream", "-s", self.address, *options], env, timeout=600)
            return server.finish() + server.errors, costs

    def rstream(self, over, size, burst, per_second, column):
        rounds = max(per_second * self.seconds // burst, 1)
        shape = ["-S", size, "-C", burst, "-I", rounds]
        report, costs = self.run_rstream(over, shape, LD_PRELOAD=helper("count_verbs"))
        for name in ("work requests", "completions"):
            costs[name] = number(rf"{name}: (\d+)", report)
        # The report's own columns have too few digits for an emulated device.
        microseconds = number(r"(?m)^custom.* ([\d.]+)$", report)
        value = microseconds if column == "latency" else size / microseconds
        return Sample(value, 2 * burst * rounds, costs)

    @contextmanager
    def serving(self, over, port, command):
        with LOCAL.start(command, self.preloads[over]) as server:
            if over in self.upstreams:
                wait_for_listener(server, port)
            else:
                server.wait_for_port(port)
            yield server

    def steady(self, over, server, load, tally):
        """The rate once all are connected. `tally` gives the time, and the operations so far."""
        with PEER.start(load, self.preloads[over]) as client:
            if over in (OURS, *self.upstreams):
                wait_until(lambda: queue_pairs(server.pid) >= CONNECTIONS, "RDMA", PATIENCE)
            wait_until(lambda: tally(client)[1] > CONNECTIONS, "the first requests", PATIENCE)
            time.sleep(self.seconds)
            start, before = tally(client)
            with self.metered() as costs:
                time.sleep(4 * self.seconds)
                end, after = tally(client)
        sample = Sample((after - before) / (end - start), after - before, costs)
        # Each of these falls back to TCP without a word.
        assert over == TCP or costs["TCP segments"] < sample.operations, (over, sample)
        return sample

    def memcached(self, over):
        port = free_port()
        # Upstream's listener would not survive a change of user.
        user = pwd.getpwuid(os.geteuid()).pw_name
        command = ["memcached", "-u", user, "-l", self.address, "-p", port, "-t", 1]
        load = ["stdbuf", "-oL", "memcaslap", "-s", f"{self.address}:{port}", "-c", CONNECTIONS]
        load += ["-T", 1, "-X", 64, "-S", "1s", "-t", "1h"]
        with self.serving(over, port, command) as server:
            return self.steady(over, server, load, next_memcaslap_totals)

    def redis_server(self, port):
        where = ["--bind", self.address, "--port", port, "--unixsocket", self.redis_socket]
        return ["redis-server", *where, "--save", "", "--protected-mode", "no"]

    def redis_client(self, port, clients, requests=UNENDING):
        where = ["-h", self.address, "-p", port]
        return ["redis-benchmark", *where, "-t", "get", "--csv", "-c", clients, "-n", requests]

    def redis_totals(self, _client):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(self.redis_socket))
            link.sendall(b"INFO stats\r\n")
            misses = number(r"keyspace_misses:(\d+)", link.recv(65536).decode())
        return time.monotonic(), misses

    def redis(self, over):
        port = free_port()
        with self.serving(over, port, self.redis_server(port)) as server:
            load = self.redis_client(port, CONNECTIONS)
            return self.steady(over, server, load, self.redis_totals)

    def short(self, over):
        port, requests = free_port(), 1000 * self.seconds
        with self.serving(over, port, self.redis_server(port)), self.metered() as costs:
            command = [*self.redis_client(port, CONNECTIONS, requests), "-k", 0]
            report = PEER.run(command, self.preloads[over], timeout=600)
        return Sample(number(r'"GET","([\d.]+)"', report), requests, costs)

    def contests(self) -> list[Contest]:
        against_upstream, partial = [*self.upstreams, OURS], functools.partial
        latency = partial(self.rstream, size=64, burst=1, per_second=1000, column="latency")
        bandwidth = partial(self.rstream, size=65536, burst=100, per_second=100, column="rate")
        rate = "requests/s"
        return [
            Contest("latency", "rstream latency, 64 B", "µs", against_upstream, latency, 1, True),
            Contest(
                "bandwidth", "rstream bandwidth, 64 KiB", "MB/s", against_upstream, bandwidth, 1
            ),
            Contest(
                "memcached",
                "memcached, 50 connections",
                rate,
                against_upstream,
                self.memcached,
                1.2,
            ),
            Contest("redis", "Redis GET, 50 connections", rate, [SMC, OURS, TCP], self.redis, 1),
            Contest(
                "short",
                "Redis, a connection per request",
                rate,
                [TCP, OURS],
                self.short,
                0.95,
                needs_lanes=False,
            ),
        ]

    def round_trips(self, over, stages, *tool):
        """Returns the server's output, and the tool's."""
        port, auto = free_port(), over == AUTO
        env = self.preloads[OURS] if auto else self.libraries[over]
        program = [build_path("tests/bench/round_trips"), "sockets" if auto else "rsockets"]
        place = [self.address, port, stages]
        counter = [helper("count_verbs")] if tool[0] != "valgrind" else []
        counted = env | {"LD_PRELOAD": " ".join([env.get("LD_PRELOAD", ""), *counter])}
        settings = [f"{name}={value}" for name, value in counted.items()]
        with LOCAL.start([*tool, "env", *settings, *program, "serve", *place]) as server:
            if auto:
                server.wait_for_port(port, PATIENCE)
            else:
                wait_for_listener(server, port)
            PEER.run([*program, "call", *place], env, timeout=600)
            report = server.finish() + server.errors
        assert not re.search("small bytes on TCP: [1-9]", report), report[-3000:]
        return report

    def counts_of(self, over) -> dict[str, float]:
        """The server's, with all of its threads."""
        stages = ["small", "medium", "large", "threads"]
        with system_call_trace() as folder:
            tool = ["sh", "-c", f'echo $$ >{folder}/set_event_pid && exec "$@"', "sh"]
            report = self.round_trips(over, ",".join(stages), *tool)
            parts = (folder / "trace").read_text().split("(bad0bad,")
        traces = dict(zip(stages, parts[1::2], strict=True))
        callgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
        callgrind += ["--trace-children=yes", "--toggle-collect=counted_send"]
        profile = self.round_trips(over, "small", *callgrind)

        def each(stage: str, name: str, unit: str = "trips") -> float:
            return number(rf"{stage} {name}: (\d+)", report) / number(
                rf"{stage} {unit}: (\d+)", report
            )

        def calls(stage: str, pattern: str) -> float:
            found = re.findall(rf"sys_enter: NR \d+ \({pattern}", traces[stage])
            return len(found) / number(rf"{stage} trips: (\d+)", report)

        trips = number(r"small trips: (\d+)", profile)
        return {
            "instructions in a send of 64 B": number(r"Collected : (\d+)", profile) / trips,
            "system calls for a blocking round trip": calls("small", ""),
            "completions for a round trip of 64 B": each("small", "completions"),
            "share of 200 B messages that go inline": each("medium", "inline", "messages"),
            "bytes before the first doorbell of 64 KiB": number(
                r"large first bytes: (\d+)", report
            ),
            "doorbells for a round trip of 64 KiB": each("large", "doorbells"),
            # The arguments of FUTEX_WAIT_PRIVATE on a contended lock, ours or libc's.
            "waits for a lock for a request, 4 threads": calls("threads", r"\w+, 80, 2,"),
        }

    def counts(self) -> list[Fact]:
        found = {}
        for over in (*self.libraries, AUTO):
            found[over] = self.counts_of(over)
            progress(f"counts: {over}: {found[over]}")
        return [
            Fact(f"{what}: {over}", counts[what], "")
            for what in found[AUTO]
            for over, counts in found.items()
        ]

    def capacity(self) -> list[Fact]:
        progress("capacity")
        port, clients = free_port(), 260
        self.site.rules += " after=0"
        limit = ["prlimit", f"--memlock={LOCKED_MEMORY}"]
        with LOCAL.start([*limit, *self.site.as_user(*self.redis_server(port))]) as server:
            server.wait_for_port(port)
            folder = f"/proc/{server.pid}/fd"
            at_first, lanes, before = len(os.listdir(folder)), 0, -1
            with PEER.start(self.redis_client(port, clients), self.site.env()) as client:
                for _ in range(20):
                    time.sleep(6)
                    before, lanes = lanes, queue_pairs(server.pid)
                    if lanes and lanes == before:
                        break
                descriptors = len(os.listdir(folder)) - at_first
                assert client.status is None, client.describe()
        return [
            Fact(
                f"lanes in 8 MiB of locked memory, of {clients} connections",
                lanes,
                "",
                at_least=200,
            ),
            Fact("descriptors for each connection, ours shared out", descriptors / clients, ""),
        ]
