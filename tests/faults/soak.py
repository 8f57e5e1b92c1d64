"""Checked streams on many connections, with churn, forks, kills and lane failures."""

import argparse
import contextlib
import random
import signal
import statistics
import time
from pathlib import Path

from apps.deployment import Deployment
from faults import fabric, shm_peer
from faults.workload import Streams, finish
from support import free_port, wait_until

SAMPLES = 15
DOOMED_CONNECTIONS = 3
# Memory takes a while to reach its level, so a shorter run cannot show that it stays there.
SETTLING_SECONDS = 300
MEMORY_SLACK = 1.15
OUR_DESCRIPTORS = 32


def break_shared_lane(end: Streams, dice: random.Random) -> bool:
    """Marks one lane broken for both ends. Its process is stopped, so the mapping stays put."""
    process = Path(f"/proc/{end.pid}")
    with end.stopped():
        maps = (process / "maps").read_text().splitlines()
        lanes = [int(line.partition("-")[0], 16) for line in maps if "rspreload-lane" in line]
        with (process / "mem").open("wb", 0) as memory:
            for lane in dice.sample(lanes, min(len(lanes), 1)):
                for header in (lane, lane + shm_peer.END_BYTES):
                    memory.seek(header + shm_peer.NEWS + shm_peer.BROKEN // 8)
                    memory.write(b"\1")
        return bool(lanes)


class Soak:
    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.options = options
        self.dice = random.Random(options.seed)
        self.deployment = Deployment(options.transport)
        stack.callback(self.deployment.remove)
        self.env = self.deployment.env(self.deployment.rules + " after=1")
        self.place = [self.deployment.address, free_port()]
        self.server = stack.enter_context(Streams(["listen", *self.place], self.env))
        self.client = stack.enter_context(self.connect())
        self.ends = (self.server, self.client)
        self.counts = {"forks": 0, "kills": 0, "faults": 0}
        self.samples: list[list[int]] = []
        self.had_lanes = False

    def connect(self) -> Streams:
        return Streams(["connect", *self.place], self.env, self.deployment.client)

    def fork(self) -> None:
        self.dice.choice(self.ends).ask("fork", self.dice.randrange(2))
        self.counts["forks"] += 1

    def kill_a_client(self) -> None:
        with self.connect() as doomed:
            doomed.ask("pace", self.options.pace)
            doomed.ask("open", DOOMED_CONNECTIONS)
            time.sleep(self.dice.uniform(0, 0.3))
            doomed.send_signal(signal.SIGKILL)
        self.counts["kills"] += 1

    def fail_lanes(self) -> None:
        if self.options.transport == "shm":
            self.counts["faults"] += break_shared_lane(self.client, self.dice)
        # Each of these ends every lane, so they are rarer.
        elif self.counts["kills"] % 8 == 4:
            with self.dice.choice(fabric.FAULTS)(self.dice.choice(self.ends)):
                time.sleep(3)
            self.counts["faults"] += 1

    def sample(self, seconds: float) -> None:
        self.server.healthy_report(lost=self.counts["kills"] * DOOMED_CONNECTIONS)
        report = self.client.healthy_report()
        on_lanes = sum(received > by_tcp for received, by_tcp in report["open"].values())
        self.samples.append([number for end in self.ends for number in end.usage()])
        row = [round(seconds), report["whole"], on_lanes, *self.counts.values(), *self.samples[-1]]
        print("".join(f"{number:11}" for number in row), flush=True)
        self.had_lanes |= on_lanes > 0

    def run(self) -> None:
        options = self.options
        for end in self.ends:
            end.ask("pace", options.pace)
            end.ask("blocking", 5)
        self.client.ask("lifetime", options.lifetime)
        self.client.ask("keep", options.connections)
        titles = ["seconds", "finished", "on lanes", *self.counts]
        titles += ["server fds", "server KiB", "client fds", "client KiB"]
        print(f"seed {options.seed}\n" + "".join(f"{title:>11}" for title in titles), flush=True)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < options.seconds:
            for event in (self.fork, self.kill_a_client, self.fail_lanes):
                time.sleep(0.3)
                event()
            if elapsed >= (len(self.samples) + 0.5) * options.seconds / SAMPLES:
                self.sample(elapsed)
        finish(self.client, self.server, lost=self.counts["kills"] * DOOMED_CONNECTIONS)
        self.judge()

    def judge(self) -> None:
        assert self.had_lanes, "no connection left TCP"
        wait_until(
            lambda: all(end.usage()[0] <= OUR_DESCRIPTORS for end in self.ends),
            "descriptors to close",
        )
        print("every stream was whole; descriptors left:", *(end.usage()[0] for end in self.ends))
        if self.options.seconds < SETTLING_SECONDS:
            return
        third = len(self.samples) // 3
        for column in zip(*self.samples, strict=True):
            middle = statistics.median(column[third:-third])
            last = statistics.median(column[-third:])
            assert last <= middle * MEMORY_SLACK, f"it grew from {middle} to {last}"
        print("descriptors and memory are flat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=("shm", "verbs"), default="shm")
    parser.add_argument("--seconds", type=int, default=900)
    parser.add_argument("--connections", type=int, default=200)
    parser.add_argument("--pace", type=int, default=1000, help="bytes a connection sends in 50 ms")
    parser.add_argument("--lifetime", type=int, default=2_000_000, help="its most bytes")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    with contextlib.ExitStack() as stack:
        Soak(parser.parse_args(), stack).run()


if __name__ == "__main__":
    main()
