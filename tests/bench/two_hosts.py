"""Verbs between two hosts, against upstream's libraries, the kernel's SMC-R and TCP.

Servers run here and clients on the peer. Counts are this host's.
"""

import functools
import glob
import os
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from apps.deployment import Deployment
from support import LOCAL, PEER, build_path, free_port, rdma_packets
from support.interop import wait_for_listener

from .contest import OURS, Contest, Fact, Sample, metered, number, progress

TCP, SMC, SYSTEM = "TCP", "SMC-R", "upstream"
CONNECTIONS = 50
LOCKED_MEMORY = 8 << 20


def helper(name: str) -> str:
    return str(build_path(f"tests/bench/lib{name}.so"))


class TwoHosts:
    def __init__(self, seconds: int, other_upstream: Path | None) -> None:
        self.seconds = seconds
        self.site = Deployment("verbs")
        self.address = self.site.address
        self.libraries = {SYSTEM: {"LD_LIBRARY_PATH": ""}}
        # Its preload has no epoll, which libevent can do without.
        preload = glob.glob("/usr/lib/*-gnu/rsocket/librspreload.so.1")[0]
        self.preloads = {SYSTEM: {"LD_PRELOAD": preload, "EVENT_NOEPOLL": "1"}}
        if other_upstream:
            name, folder = f"upstream, {other_upstream.name}", other_upstream / "lib"
            self.libraries[name] = {"LD_LIBRARY_PATH": str(folder)}
            self.preloads[name] = self.preloads[SYSTEM] | self.libraries[name]
            self.preloads[name]["LD_PRELOAD"] = str(folder / "rsocket/librspreload.so")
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

    def run_rstream(self, over, shape, *wrapper, **more):
        """Returns the server's report, and the costs."""
        port, env = free_port(), self.libraries[over]
        options = ["-p", port, *shape]
        with LOCAL.start([*wrapper, "rstream", "-b", self.address, *options], env | more) as server:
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

    def checked(self, over, sample):
        """Each of these falls back to TCP without a word."""
        assert over == TCP or sample.costs["TCP segments"] < sample.operations, (over, sample)
        return sample

    def memcached(self, over):
        port = free_port()
        command = ["memcached", "-u", self.site.user.pw_name, "-l", self.address, "-p", port]
        # Upstream's listener would not survive memcached's own change of user.
        if os.geteuid() == 0:
            command[2] = "root"
        load = ["memcaslap", "-s", f"{self.address}:{port}", "-c", CONNECTIONS, "-T", 1, "-X", 64]
        load += ["-t", f"{5 * self.seconds}s"]
        with self.serving(over, port, [*command, "-t", 1]), ExitStack() as stack:
            with self.metered() as costs:
                client = stack.enter_context(PEER.start(load, self.preloads[over]))
                # Under upstream's preload it may never get through closing its connections.
                client.wait_for_output("Net_rate", 120)
            report = client.output
        sample = Sample(number(r"TPS: (\d+)", report), number(r"Ops: (\d+)", report), costs)
        return self.checked(over, sample)

    def redis_server(self, port):
        return [
            "redis-server",
            "--bind",
            self.address,
            "--port",
            port,
            "--save",
            "",
            "--protected-mode",
            "no",
            "--dir",
            self.site.folder,
        ]

    def redis_client(self, port, clients, requests):
        return [
            "redis-benchmark",
            "-h",
            self.address,
            "-p",
            port,
            "-t",
            "get",
            "--csv",
            "-c",
            clients,
            "-n",
            requests,
        ]

    def redis(self, over, per_second, *options):
        port, requests = free_port(), per_second * self.seconds
        with self.serving(over, port, self.redis_server(port)), self.metered() as costs:
            command = [*self.redis_client(port, CONNECTIONS, requests), *options]
            report = PEER.run(command, self.preloads[over], timeout=600)
        return Sample(number(r'"GET","([\d.]+)"', report), requests, costs)

    def contests(self) -> list[Contest]:
        against_upstream, partial = [*self.upstreams, OURS], functools.partial
        latency = partial(self.rstream, size=64, burst=1, per_second=1000, column="latency")
        bandwidth = partial(self.rstream, size=65536, burst=100, per_second=100, column="rate")
        return [
            Contest("latency", "rstream latency, 64 B", "µs", against_upstream, latency, 1, True),
            Contest(
                "bandwidth", "rstream bandwidth, 64 KiB", "MB/s", against_upstream, bandwidth, 1
            ),
            Contest(
                "memcached",
                "memcached, 50 connections",
                "requests/s",
                against_upstream,
                self.memcached,
                1.5,
            ),
            Contest(
                "redis",
                "Redis GET, 50 connections",
                "requests/s",
                [SMC, OURS, TCP],
                lambda over: self.checked(over, self.redis(over, 10_000)),
                1,
            ),
            Contest(
                "short",
                "Redis, a connection per request",
                "requests/s",
                [TCP, OURS],
                lambda over: self.redis(over, 500, "-k", 0),
                0.9,
            ),
        ]

    def counts(self) -> list[Fact]:
        """Each is the difference of a long and a short run, which leaves set-up out."""
        callgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
        tools = {
            "system calls": (["strace", "-fcU", "calls,name"], r"(\d+) total"),
            "instructions in rsend()": (
                [*callgrind, "--toggle-collect=rsend"],
                r"Collected : (\d+)",
            ),
        }
        facts = []
        for what, (tool, pattern) in tools.items():
            for over in (SYSTEM, OURS):
                progress(f"counts: {what}, {over}")
                short, long = (
                    number(pattern, self.run_rstream(over, ["-S", 64, "-C", 1, "-I", n], *tool)[0])
                    for n in (100, 600)
                )
                facts.append(Fact(f"{over}: {what} for a round trip", (long - short) / 500, ""))
        return facts

    def capacity(self) -> list[Fact]:
        progress("capacity")
        port, clients = free_port(), 260
        self.site.rules += " after=0"
        limit = ["prlimit", f"--memlock={LOCKED_MEMORY}"]
        with LOCAL.start([*limit, *self.site.as_user(*self.redis_server(port))]) as server:
            server.wait_for_port(port)
            folder = f"/proc/{server.pid}/fd"
            at_first, lanes, before = len(os.listdir(folder)), 0, -1
            with PEER.start(self.redis_client(port, clients, 10**8), self.site.env()) as client:
                for _ in range(20):
                    time.sleep(6)
                    pairs = LOCAL.run(["rdma", "resource", "show", "qp"])
                    before, lanes = lanes, pairs.count(f" pid {server.pid} ")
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
