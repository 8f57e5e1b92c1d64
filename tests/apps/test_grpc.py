"""gRPC: threads that share an edge-triggered epoll set, and trust TCP_INQ instead of EAGAIN."""

import sys

from apps.scenario import MIB, PROGRAMS, Scenario, amount, main
from support import free_port


class Grpc(Scenario):
    def call(self, manner):
        port = free_port()
        where = f"{self.site.address}:{port}"
        self.serve(port, [sys.executable, PROGRAMS / "grpc_echo.py", "server", where])
        self.run_counting_client("grpc_echo.py", manner, where, amount(64, 32) * MIB)

    def test_unary_calls(self):
        self.call("unary")

    def test_a_stream_each_way(self):
        self.call("stream")


if __name__ == "__main__":
    main()
