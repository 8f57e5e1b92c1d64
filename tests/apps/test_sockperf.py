"""sockperf: small messages, which it checks, in blocking calls and with each way to wait."""

from apps.scenario import Scenario, amount, main, number
from support import free_port

MESSAGE_BYTES = 1024


class Sockperf(Scenario):
    def ping_pong(self, port, *options):
        self.serve(port, ["sockperf", "server", *options])
        with self.on_lanes() as traffic:
            report = self.run_client(
                ["sockperf", "ping-pong", *options, "--data-integrity", "--no-rdtsc"]
                + ["-m", MESSAGE_BYTES, "-t", amount(1, 20), "--mps", 100_000]
            )
            received = number(r"ReceivedMessages=(\d+)", report)
            traffic.payload = 2 * MESSAGE_BYTES * received
        self.assertNotIn("ERROR", report)
        # Its timer may end the run with one message on its way.
        self.assertIn(number(r"SentMessages=(\d+)", report) - received, (0, 1))

    def test_blocking(self):
        port = free_port()
        self.ping_pong(port, "--tcp", "-i", self.site.address, "-p", port)

    def test_select_poll_and_epoll(self):
        for call in ("select", "poll", "epoll"):
            with self.subTest(call):
                port = free_port()
                sockets = self.site.write("sockets", f"T:{self.site.address}:{port}\n")
                self.ping_pong(port, "-f", sockets, "-F", call)


if __name__ == "__main__":
    main()
