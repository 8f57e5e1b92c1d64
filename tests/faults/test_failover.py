"""Connections between two hosts outlive their verbs lanes, and get new ones."""

import os
import random
import re
import time
import unittest

from apps.deployment import Deployment
from faults import fabric
from faults.workload import FULL_SPEED, PATIENCE, Streams, finish
from support import LOCAL, PEER, free_port, rdma_packets, wait_until

CONNECTIONS = 3
RANDOM_FAILURES = int(os.environ.get("TEST_LANE_FAILURES", "3"))
GENTLE = 300
# Longer than bytes may lie unread on a lane.
SETTLING_SECONDS = 0.3
LOGGED_RESET = r"resetting the connection .*: its lane failed"


class FailOver(unittest.TestCase):
    def setUp(self):
        self.deployment = Deployment("verbs")
        self.addCleanup(self.deployment.remove)

    def start(self, rules=None):
        env = self.deployment.env(rules or self.deployment.rules + " after=0")
        place = [self.deployment.address, free_port()]
        self.server = self.enterContext(Streams(["listen", *place], env))
        self.client = self.enterContext(Streams(["connect", *place], env, PEER))
        self.ends = (self.client, self.server)
        self.tell_both("blocking", 40)
        self.forced_resets = 0

    def resets_logged(self):
        return sum(len(re.findall(LOGGED_RESET, end.log)) for end in self.ends)

    def finish_while_changing_path(self, logged_before):
        """A lane that breaks just then may end in a reset, which is a forced difference."""

        def resets():
            return self.forced_resets + self.resets_logged() - logged_before

        finish(*self.ends, resets=resets)
        self.forced_resets = resets()

    def tell_both(self, command, number):
        for end in self.ends:
            end.ask(command, number)

    def try_for_lanes(self, count=CONNECTIONS):
        self.tell_both("pace", GENTLE)
        start = len(self.client.log)
        ports = self.client.ask("open", count)["open"]
        wait_until(
            lambda: all(f":{port} to" in self.client.log[start:] for port in ports), "pairing"
        )
        paired = re.findall(r":(\d+) to \S+ has a lane", self.client.log[start:])
        if not paired:
            finish(*self.ends, resets=lambda: self.forced_resets)
        return paired

    def open_lanes(self):
        """A server shuns a host for a while after its packets were dropped."""
        paired = wait_until(self.try_for_lanes, "a lane", 120)
        self.server.await_open(CONNECTIONS)
        for end in self.ends:
            end.await_lanes(paired)

    def await_only_lanes(self):
        for end in self.ends:
            end.await_only_lanes()

    def settle(self):
        """Until no lane has left for a while: one that breaks as it leaves may end in a reset.

        Returns the ends' counts, since after a fault a lane may be back before anyone has looked.
        """

        def counts_if_settled():
            reasons = [end.reasons() for end in self.ends]
            time.sleep(SETTLING_SECONDS)
            counts = [end.ask()["open"] for end in self.ends]
            return reasons == [end.reasons() for end in self.ends] and counts

        return wait_until(counts_if_settled, "lanes to settle", PATIENCE)

    def set_paces(self, paces):
        for end, pace in zip(self.ends, paces, strict=True):
            end.ask("pace", pace)

    def settle_for(self, fault, paces):
        """A fault that starts a program takes the core from a busy reader, whose lane then leaves.

        So it begins at a gentle pace. The caller goes back to `paces` once it is in place.
        """
        if fault is not fabric.queue_pair_errors:
            self.set_paces([GENTLE if pace == FULL_SPEED else pace for pace in paces])
        return self.settle()

    def run_at(self, paces):
        self.set_paces(paces)
        time.sleep(SETTLING_SECONDS)

    def go_on_over_tcp(self, counts=(None, None)):
        self.tell_both("deaf", 0)
        self.tell_both("pace", GENTLE)
        for end, since in zip(self.ends, counts, strict=True):
            end.await_tcp(since)
        finish(*self.ends, resets=lambda: self.forced_resets)

    def survive(self, fault):
        self.start()
        for end, pace in ((self.server, FULL_SPEED), (self.client, 0)):
            before = rdma_packets()
            self.open_lanes()
            self.assertGreater(rdma_packets(), before)
            self.run_at([pace, pace])
            counts = self.settle_for(fault, [pace, pace])
            with fault(end):
                self.run_at([pace, pace])
                self.go_on_over_tcp(counts)
            self.assertIn("lane-failed", end.reasons())

    def test_device_deleted(self):
        self.survive(fabric.device_deleted)

    def test_packets_dropped(self):
        self.survive(fabric.packets_dropped)

    def test_queue_pair_errors(self):
        self.survive(fabric.queue_pair_errors)

    def test_lanes_return_at_default_settings(self):
        self.start(self.deployment.rules.replace(" timeout=20s", ""))
        # An emulated host may be too slow for the first pairings, which load the libraries.
        wait_until(lambda: self.try_for_lanes(1), "a lane", 120)
        self.server.await_open(1)
        # Each end times its tries by its own clock.
        PEER.run(["date", "--set=+1 second"])
        self.addCleanup(PEER.run, ["date", "--set=-1 second"])
        for fault, end in (
            (fabric.packets_dropped, self.server),
            (fabric.device_deleted, self.client),
        ):
            self.await_only_lanes()
            self.settle()
            with fault(end):
                for each in self.ends:
                    each.await_tcp()
        self.await_only_lanes()
        finish(*self.ends)

    def test_device_that_first_appears_is_used(self):
        with fabric.no_device(LOCAL), fabric.no_device(PEER):
            self.start()
            self.client.ask("open", 1)
            for end in self.ends:
                wait_until(lambda end=end: "no-device" in end.reasons(), "a reason")
            self.go_on_over_tcp()
        self.open_lanes()
        finish(*self.ends)

    def test_failures_at_random_points(self):
        seed = int(os.environ.get("TEST_SEED", random.getrandbits(32)))
        dice = random.Random(seed)
        self.start()
        for number in range(RANDOM_FAILURES):
            # The last is by far the quickest.
            (fault,), end = dice.choices(fabric.FAULTS, (1, 2, 4)), dice.choice(self.ends)
            paces = [dice.choice((0, GENTLE, FULL_SPEED, FULL_SPEED)) for _ in self.ends]
            moment = dice.choice(("running", "running", "unread", "opening", "ending"))
            print(time.strftime("%T"), seed, number, fault.__name__, moment, paces, flush=True)
            self.open_lanes()
            self.set_paces(paces)
            if moment == "unread":
                dice.choice(self.ends).ask("deaf", 1)
            time.sleep(dice.uniform(0, 0.3))
            counts, logged = self.settle_for(fault, paces), self.resets_logged()
            if moment == "opening":
                self.client.ask("open", 1)
                time.sleep(dice.uniform(0, 0.1))
            elif moment == "ending":
                dice.choice(self.ends).ask("finish")
            with fault(end):
                self.run_at(paces)
                self.tell_both("deaf", 0)
                if moment in ("running", "unread"):
                    self.go_on_over_tcp(counts)
                else:
                    self.finish_while_changing_path(logged)
        print(self.client.reasons().count("lane-failed"), "lanes failed;", self.client.ask())


if __name__ == "__main__":
    unittest.main()
