"""Running contenders in turn, and summing up what they measured."""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from support import LOCAL, tcp_segments

OURS, TCP = "rspreload", "TCP"
CPU = "CPU µs"
SEGMENTS, ON_NETWORK = "TCP segments", "bytes on the network"


@dataclass
class Sample:
    value: float
    operations: float
    # Totals for the run, such as CPU seconds; they are reported for each operation.
    costs: dict[str, float] = field(default_factory=dict)
    # Reported as they are.
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Contest:
    """One kind of work. `run` takes a contender's name; the first contender is the baseline."""

    name: str
    title: str
    unit: str
    contenders: list[str]
    run: Callable[[str], Sample]
    target: float | None = None
    less_is_better: bool = False
    # Our CPU for an operation over the baseline's, at most.
    cpu_target: float | None = None
    # Whether most of our bytes must leave TCP, which the kernel's counters then have to show.
    needs_lanes: bool = True


@dataclass
class Fact:
    """A figure that has a limit of its own instead of a peer."""

    title: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None


def number(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    assert found, f"no {pattern!r} in:\n{text}"
    return float(found[1])


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def busy_seconds() -> float:
    """Of the whole machine, so that the kernel's share of TCP is counted wherever it runs."""
    idle, waiting = map(int, LOCAL.read("/proc/stat").split()[4:6])
    return time.monotonic() * (os.cpu_count() or 1) - (idle + waiting) / os.sysconf("SC_CLK_TCK")


@contextmanager
def metered() -> Iterator[dict[str, float]]:
    """Fills the dictionary with the costs of its body."""
    costs: dict[str, float] = {}
    segments, busy = tcp_segments(), busy_seconds()
    yield costs
    costs[CPU] = (busy_seconds() - busy) * 1e6
    costs[SEGMENTS] = tcp_segments() - segments


def sum_up(samples: list[Sample]) -> dict:
    values = [sample.value for sample in samples]
    median = statistics.median(values)
    return {
        "values": values,
        "median": median,
        "spread": (max(values) - min(values)) / median,
        "per_operation": {
            name: statistics.median(sample.costs[name] / sample.operations for sample in samples)
            for name in samples[0].costs
        },
        "figures": {
            name: statistics.median(sample.figures[name] for sample in samples)
            for name in samples[0].figures
        },
    }


def hold(contest: Contest, rounds: int) -> dict:
    """Each ratio is the median of the rounds' own, so that drift between rounds cancels out."""
    samples: dict[str, list[Sample]] = {name: [] for name in contest.contenders}
    for turn in range(rounds):
        for name in contest.contenders[:: -1 if turn % 2 else 1]:
            sample = contest.run(name)
            samples[name].append(sample)
            progress(
                f"{contest.name} {turn + 1}/{rounds}: {name} {sample.value:,.2f} {contest.unit}"
            )
    power = -1 if contest.less_is_better else 1

    def ratios(figure: Callable[[Sample], float]) -> dict[str, float]:
        return {
            name: statistics.median(
                figure(ours) / figure(theirs)
                for ours, theirs in zip(samples[OURS], each, strict=True)
            )
            for name, each in samples.items()
            if name != OURS
        }

    def traffic(name: str) -> float:
        each = (
            s.costs.get(ON_NETWORK, s.costs.get(SEGMENTS, 0)) / s.operations for s in samples[name]
        )
        return statistics.median(each)

    share_on_tcp = traffic(OURS) / traffic(TCP) if TCP in samples and traffic(TCP) else None
    return {
        "name": contest.name,
        "title": contest.title,
        "unit": contest.unit,
        "target": contest.target,
        "contenders": {name: sum_up(each) for name, each in samples.items()},
        "ratios": ratios(lambda sample: sample.value**power),
        "share_on_tcp": share_on_tcp,
        "lacks_lanes": contest.needs_lanes and (share_on_tcp or 0) > 0.5,
        "cpu_target": contest.cpu_target,
        "cpu_ratios": contest.cpu_target and ratios(lambda s: s.costs[CPU] / s.operations),
    }
