"""Whatever runs out, at whichever step of pairing, the connection works and says why."""

import itertools
import os
import resource
import unittest
from concurrent.futures import ThreadPoolExecutor

from faults.workload import Streams, finish
from support import build_path, free_port, preload_env, wait_until

VERBS = os.environ["TEST_TRANSPORT"] == "verbs"
ADDRESS = os.environ["TEST_RDMA_ADDRESS"] if VERBS else "127.0.0.1"
RULES = "auto any *:* after=1" + (" via=verbs key=none timeout=5s" if VERBS else "")
# Every so many steps are tried. A trial mostly waits, so several run at once where they are cheap.
STRIDE = int(os.environ.get("TEST_STRIDE", "1"))
AT_ONCE = 1 if VERBS else 8
ROLES = ("client", "server")
SHORTAGES = {"no-descriptors", "no-memory", "no-thread", "no-locked-memory", "no-queue-pair"}
# libibverbs leaves out a device that it lacks the means to look at, and does not say so.
EXPECTED = SHORTAGES | {"no-device"} if VERBS else SHORTAGES


def trial(role, starve, blocking=False, launcher=(), pace=20000):
    """Returns what was injected, and the starved end's reasons."""
    place = [ADDRESS, free_port()]
    launchers = [launcher if role == each else () for each in ROLES]
    with (
        Streams(["listen", *place], preload_env(RULES), launcher=launchers[1]) as server,
        Streams(["connect", *place], preload_env(RULES), launcher=launchers[0]) as client,
    ):
        victim = client if role == "client" else server
        victim.ask("fail-once", 0)
        victim.ask("blocking", 100 * blocking)
        client.ask("open", 1)
        server.await_open(1)
        starve(victim)
        try:
            for end in (client, server):
                end.ask("pace", pace)
            wait_until(lambda: victim.reasons() or "has a lane" in victim.log, "an outcome", 20)
            for end in (client, server):
                end.await_bytes(2 * pace)
            reasons = victim.reasons()
            finish(client, server)
        except AssertionError as error:
            raise AssertionError(f"{role}: {error}\n{victim.ask()}\n{victim.log}") from None
        injected = victim.ask()["injected"]
        assert victim.stop() == 0
        return injected, reasons


class Shortages(unittest.TestCase):
    def fail_each_step(self, command, blocking, expected=EXPECTED):
        found, misnamed = set(), []
        for role in ROLES:

            def fail(step, role=role):
                return trial(role, lambda victim: victim.ask(command, step), blocking)

            steps = itertools.count(1, STRIDE)
            injected = True
            while injected:
                batch = list(itertools.islice(steps, AT_ONCE))
                with ThreadPoolExecutor(AT_ONCE) as pool:
                    results = list(pool.map(fail, batch))
                for step, (injected, reasons) in zip(batch, results, strict=True):
                    print(role, command, step, injected, *reasons[:2], flush=True)
                    found.update(reasons[:1])
                    if injected and not expected.issuperset(reasons[:1]):
                        misnamed.append((role, step, injected, reasons[0]))
        self.assertEqual(misnamed, [])
        # Which shortages a sample of the steps meets is a matter of chance.
        self.assertTrue(found & ({"no-descriptors"} if STRIDE == 1 else SHORTAGES), found)
        return found

    def test_each_step_fails_once(self):
        found = self.fail_each_step("fail-once", blocking=False)
        if STRIDE == 1:
            verbs_only = {"no-locked-memory", "no-queue-pair"}
            self.assertLessEqual(SHORTAGES if VERBS else SHORTAGES - verbs_only, found)

    def test_everything_fails_from_each_step_on(self):
        # Without the memory to take the connection manager's event, an answer goes unheard.
        self.fail_each_step("fail-from", True, EXPECTED | ({"peer-silent"} if VERBS else set()))

    def test_descriptor_limit(self):
        def leave_room(victim, room):
            used = {int(name) for name in os.listdir(f"/proc/{victim.pid}/fd")}
            free = (number for number in itertools.count() if number not in used)
            limit = next(itertools.islice(free, room, None))
            resource.prlimit(victim.pid, resource.RLIMIT_NOFILE, (limit, limit))

        def with_room(case):
            role, room = case
            return trial(role, lambda victim: leave_room(victim, room), room % 2)[1][:1]

        cases = list(itertools.product(ROLES, range(0, 12, min(STRIDE, 5))))
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for case, reasons in zip(cases, pool.map(with_room, cases), strict=True):
                with self.subTest(case):
                    self.assertIn(reasons, [["no-descriptors"]] + [[]] * (case[1] > 2))

    if VERBS:

        def test_locked_memory_limit(self):
            unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
            for role, limit in itertools.product(ROLES, (0, 32 * 1024)):
                launcher = [*unprivileged, "prlimit", f"--memlock={limit}"]
                launcher.append(build_path("tests/faults/streams"))
                with self.subTest(role=role, limit=limit):
                    reasons = trial(role, lambda _: None, launcher=launcher)[1]
                    self.assertEqual(reasons[:1], ["no-locked-memory"])


if __name__ == "__main__":
    unittest.main()
