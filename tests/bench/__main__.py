"""What scripts/bench runs."""

import argparse
import dataclasses
import fnmatch
import json
import os
import platform
import re
import shlex
import socket
from contextlib import ExitStack
from pathlib import Path

from containers.namespaces import Site, become_router
from support import LOCAL, enter_private_network

from . import costs, report
from .containers import Containers
from .contest import hold
from .everyday import Everyday
from .go_programs import GoPrograms
from .one_host import OneHost
from .two_hosts import TwoHosts


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", LOCAL.read("/proc/cpuinfo"))
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Linux {platform.release().partition('-')[0]}"


def one_host(stack: ExitStack, options: argparse.Namespace):
    """Returns the title, the contests by group, and the functions that find facts, by name."""
    enter_private_network()
    work = OneHost(options.seconds, options.against)
    stack.callback(work.remove)
    go = GoPrograms(work)
    surveys = {
        "go-other-calls": lambda: go.other_calls(options.rounds),
        "overheads": lambda: costs.overheads(options.rounds),
        "scale": lambda: costs.scale(options.rounds, options.seconds),
    }
    groups = {"saturated": work.contests(), **Everyday(work).contests(), "go": go.contests()}
    return "Shared memory against kernel TCP", groups, surveys


def containers(stack: ExitStack, options: argparse.Namespace):
    become_router()
    work = Containers(stack.enter_context(Site()), options.seconds)
    return "Between containers, against kernel TCP", {"containers": work.contests()}, {}


def two_hosts(stack: ExitStack, options: argparse.Namespace):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This only asks for the route, and sends nothing.
        probe.connect((options.peer, 9))
        os.environ["TEST_RDMA_ADDRESS"] = probe.getsockname()[0]
        os.environ["TEST_PEER_ADDRESS"] = probe.getpeername()[0]
    os.environ.setdefault("TEST_ON_PEER", shlex.join(["ssh", "--", options.peer]))
    work = TwoHosts(options.seconds, options.upstream)
    stack.callback(work.remove)
    return (
        "Verbs against its peers",
        {"rates": work.contests()},
        {"counts": work.counts, "capacity": work.capacity},
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=positive, default=2)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--against", type=Path, action="append", default=[])
    parser.add_argument("--containers", action="store_true")
    parser.add_argument("--peer")
    parser.add_argument("--upstream", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_intermixed_args()

    with ExitStack() as stack:
        place = two_hosts if options.peer else containers if options.containers else one_host
        title, groups, surveys = place(stack, options)
        contests = [contest for group in groups.values() for contest in group]
        known = [contest.name for contest in contests] + list(surveys)
        chosen: set[str] = set()
        for name in options.names or known:
            found = [contest.name for contest in groups.get(name, [])] or fnmatch.filter(
                known, name
            )
            if not found:
                parser.error(f"no {name}; there are: {' '.join([*groups, *known])}")
            chosen.update(found)
        results = {
            "title": title,
            "machine": machine(),
            "rounds": options.rounds,
            "seconds": options.seconds,
            "contests": [hold(each, options.rounds) for each in contests if each.name in chosen],
            "facts": [
                dataclasses.asdict(fact)
                for name, survey in surveys.items()
                if name in chosen
                for fact in survey()
            ],
        }
    print(f"{title}: {results['machine']}\n\n{report.tables(results)}", end="")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    if options.chart:
        options.chart.write_text(report.chart(results))
    if lacking := [contest["name"] for contest in results["contests"] if contest["lacks_lanes"]]:
        parser.exit(1, f"most bytes stayed on TCP in: {' '.join(lacking)}\n")


main()
