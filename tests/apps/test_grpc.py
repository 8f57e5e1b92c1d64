"""gRPC: threads that share an edge-triggered epoll set, and trust TCP_INQ instead of EAGAIN."""

import sys

from apps.scenario import MIB, PROGRAMS, Scenario, amount, main
from support import free_port


class Grpc(Scenario):
    def call(self, manner, work):
        port = free_port()
        where = f"{self.site.address}:{port}"
        self.serve(port, [sys.executable, PROGRAMS / "grpc_echo.py", "server", where])
        self.run_counting_client("grpc_echo.py", manner, where, amount(work, 32) * MIB)

    def test_unary_calls(self):
        self.call("unary", 64)

    def test_a_stream_each_way(self):
        """Its writers do not wait, so TCP takes some megabytes before there is a lane."""
        self.call("stream", 384)


if __name__ == "__main__":
    main()
