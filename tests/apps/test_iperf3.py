"""iperf3: bulk streams, with select() or with threads, by its version."""

import json

from apps.scenario import WORK, Scenario, amount, main
from support import free_port


class Iperf3(Scenario):
    def measure(self, *options):
        port = free_port()
        server = self.serve(port, ["iperf3", "-s", "-1", "-B", self.site.address, "-p", port])
        # What is in TCP's buffers when the lane comes stays there: -w bounds that.
        options += ("-w", "128K", "-n", amount(8, 2) * WORK)
        with self.on_lanes() as traffic:
            output = self.run_client(
                ["iperf3", "-J", "-c", self.site.address, "-p", port, *options]
            )
            server.finish()
            report = json.loads(output)
            self.assertNotIn("error", report)
            traffic.payload = report["end"]["sum_received"]["bytes"]
        # It stops the clock, and stops reading, with the last bytes on their way.
        self.assertGreater(traffic.payload, 0.8 * report["end"]["sum_sent"]["bytes"])

    def test_one_stream(self):
        self.measure()

    def test_parallel_streams_from_the_server_by_sendfile(self):
        self.measure("--reverse", "--parallel", 2, "--zerocopy")


if __name__ == "__main__":
    main()
