"""What the preload costs where it does not help, and with many lanes."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import LOCAL, build_path, free_port, preload_env

from .contest import Fact, number, progress

# Long enough for every lane to have been found idle and trimmed.
SETTLING_SECONDS = 3.5
PAIR_AT_ONCE = "auto any *:* after=0"
MOST_CONNECTIONS = 10000


def program(name: str) -> Path:
    return build_path(f"tests/bench/{name}")


def added(count: Callable[[dict[str, str], int], float]) -> float:
    """For one call, without what a process costs once."""
    ours = count(preload_env(), 3000) - count(preload_env(), 1000)
    return (ours - (count({}, 3000) - count({}, 1000))) / 2000


def added_instructions(call: str) -> float:
    def count(env: dict[str, str], calls: int) -> float:
        valgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", "--log-fd=1"]
        settings = [f"{name}={value}" for name, value in env.items()]
        report = LOCAL.run(["env", *settings, *valgrind, program("other_calls"), call, calls])
        return number(r"Collected : (\d+)", report)

    return round(added(count))


def added_system_calls(call: str) -> float:
    def count(env: dict[str, str], calls: int) -> float:
        settings = [f"-E{name}={value}" for name, value in env.items()]
        strace = ["strace", "-fc", "-U", "calls", "-o", "/dev/stdout", *settings]
        return number(r"(\d+) total", LOCAL.run([*strace, program("other_calls"), call, calls]))

    return round(added(count), 1)


def overheads(rounds: int) -> list[Fact]:
    facts = []
    for call in LOCAL.run([program("other_calls")]).split():
        progress(f"overheads: {call}")
        title = f"{call}() on a descriptor that is not ours"
        if is_epoll := call.startswith("epoll_wait"):
            kind = "that may sleep " if call == "epoll_wait_forever" else ""
            title = f"epoll_wait() {kind}on a set with nothing of ours in it"
        most = 60 if is_epoll else 25
        if call == "connection":
            title, most = "a connection of one request, both ends", 1500
            facts.append(Fact(title, added_system_calls(call), "more system calls", at_most=1))
        facts.append(Fact(title, added_instructions(call), "more instructions", at_most=most))

    def start_up(env: dict[str, str]) -> float:
        return float(LOCAL.run([program("start_up"), 200, *map("=".join, env.items())])) / 200

    more = statistics.median(start_up(preload_env()) - start_up({}) for _ in range(rounds))
    return [*facts, Fact("process start-up", more * 1e3, "ms more", at_most=1)]


class Crowd:
    """An epoll server, on a core of its own."""

    def __init__(self, stack: ExitStack, env: dict[str, str]) -> None:
        self.stack, self.env, self.port, self.lanes = stack, env, free_port(), 0
        self.cores = sorted(os.sched_getaffinity(0))
        self.server = self.start(self.cores[0], "serve")
        self.server.wait_for_port(self.port)
        self.resident_at_first = self.resident_kib()

    def start(self, core: int, mode: str, *more: int):
        command = ["taskset", "-c", core, program("crowd"), mode, self.port, *more]
        return self.stack.enter_context(LOCAL.start(command, self.env))

    def gather(self, lanes: int) -> float:
        """Adds quiet lanes, and returns the seconds that it took."""
        client = self.start(self.cores[-1], "hold", lanes)
        client.wait_for_output("ready", timeout=300)
        self.lanes += lanes
        time.sleep(SETTLING_SECONDS)
        return number(r"ready after ([\d.]+)", client.output)

    def busy_rate(self, seconds: int) -> float:
        return float(self.start(self.cores[-1], "busy", 10, seconds).finish())

    def take_turns(self, connections: int, seconds: int) -> tuple[list[int], list[int]]:
        """Each second's round trips, and its lanes."""
        client = self.start(self.cores[-1], "turn", connections, seconds)
        figures = [*map(int, client.finish(timeout=2 * seconds + 60).split())]
        return figures[::2], figures[1::2]

    def resident_kib(self) -> float:
        return number(r"Rss: *(\d+)", LOCAL.read(f"/proc/{self.server.pid}/smaps_rollup"))

    def kib_per_lane(self) -> float:
        return (self.resident_kib() - self.resident_at_first) / self.lanes

    def own_descriptors(self) -> int:
        # The standard three, the listener and the epoll set are the program's.
        return len(os.listdir(f"/proc/{self.server.pid}/fd")) - self.lanes - 5

    def wake_ups_in(self, seconds: float) -> float:
        def switches() -> float:
            threads = Path(f"/proc/{self.server.pid}/task").glob("*/schedstat")
            return sum(int(thread.read_text().split()[2]) for thread in threads)

        before = switches()
        time.sleep(seconds)
        return switches() - before


@contextmanager
def crowd(env: dict[str, str] | None = None):
    with ExitStack() as stack:
        yield Crowd(stack, preload_env(PAIR_AT_ONCE) if env is None else env)


def growth(turn: int) -> float:
    """How many times longer 10,000 lanes take to pair than 1,000."""
    progress(f"scale {turn + 1}: pairing")
    seconds = []
    for lanes in (1000, 10000):
        with crowd() as fresh:
            seconds.append(fresh.gather(lanes))
    return seconds[1] / seconds[0]


def pair_in_turn(turn: int) -> tuple[float, float, int, int, int]:
    """Against TCP, the slowest second and the mean; the seconds before and while; the lanes."""
    progress(f"scale {turn + 1}: the rate while connections pair")
    with crowd({}) as plain:
        on_tcp = statistics.median(plain.take_turns(MOST_CONNECTIONS, 5)[0])
    with crowd(preload_env()) as ours:
        rates, lanes = ours.take_turns(MOST_CONNECTIONS, 90)
    until_busy, rates = lanes.count(0), rates[lanes.count(0) :] or rates
    return min(rates) / on_tcp, statistics.mean(rates) / on_tcp, until_busy, len(rates), lanes[-1]


def rate_while_pairing(rounds: int) -> list[Fact]:
    columns = zip(*map(pair_in_turn, range(rounds)), strict=True)
    slowest, mean, until_busy, seconds, lanes = (statistics.median(each) for each in columns)
    title = f"{MOST_CONNECTIONS:,} connections in turn"
    return [
        Fact(f"{title}: slowest second, against TCP's median", slowest, "x", at_least=0.8),
        Fact(f"{title}: mean while they pair, against it", mean, "x"),
        Fact(f"{title}: until they are busy", until_busy, "s"),
        Fact(f"{title}: from then until {lanes:,.0f} have lanes", seconds, "s", at_most=5),
    ]


def scale(rounds: int, seconds: int) -> list[Fact]:
    time_growth = statistics.median(map(growth, range(rounds)))
    progress("scale: memory, and busy lanes among quiet ones")
    with crowd() as small:
        small.gather(1000)
        small_kib = small.kib_per_lane()
    with crowd() as large, crowd() as empty:
        large.gather(9990)
        large_kib = large.kib_per_lane()
        descriptors, wake_ups = large.own_descriptors(), large.wake_ups_in(2)
        share = statistics.median(
            large.busy_rate(seconds) / empty.busy_rate(seconds) for _ in range(rounds)
        )
    return [
        Fact("10,000 lanes: descriptors of ours", descriptors, "", at_most=32),
        Fact("10,000 lanes: resident for each quiet lane", large_kib, "KiB", at_most=32),
        Fact("10,000 lanes: times the idle server runs in 2 s", wake_ups, "", at_most=0),
        Fact("10 busy lanes among 10,000, against 10 alone", share, "x", at_least=0.9),
        Fact("time to pair 10,000, against 1,000", time_growth, "x", at_most=10),
        Fact("memory for 10,000, against 1,000", 10 * large_kib / small_kib, "x", at_most=10),
        *rate_while_pairing(rounds),
    ]
