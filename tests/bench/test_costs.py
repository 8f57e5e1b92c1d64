"""The costs that are counts, and so are the same on every machine."""

import os
import unittest

from bench.costs import crowd
from support import enter_private_network, loopback_bytes, wait_until

LANES = 1000


class ManyLanes(unittest.TestCase):
    def test_quiet_lanes_are_cheap(self):
        with crowd() as many:
            before = loopback_bytes()
            many.gather(LANES)
            # Each has carried 96 KiB.
            self.assertLess(loopback_bytes() - before, LANES * 20_000)
            self.assertLessEqual(many.own_descriptors(), 32)
            if "TEST_SANITIZER_RUNTIME" not in os.environ:
                wait_until(lambda: many.kib_per_lane() <= 32, "the lanes to give their pages back")
            wait_until(lambda: many.wake_ups_in(1.2) == 0, "the idle server to stop running", 20)


if __name__ == "__main__":
    enter_private_network()
    unittest.main()
