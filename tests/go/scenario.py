"""The base of the tests of Go programs."""

from apps.scenario import MIB, Scenario, amount
from support import LOCAL, free_port

from .common import RSPRELOAD

WORK = amount(256, 24) * MIB
TRIES = 10


class GoScenario(Scenario):
    def echo_server(self, *command, **more):
        """Returns the arguments that name it."""
        port = free_port()
        command = [*command, "server", self.site.address, port]
        self.server = self.serve(port, command, env=self.site.env() | more)
        return [self.site.address, port]

    def expect_lanes(self, command, share=0.05, **more):
        """A reader that lacks a core sends bytes to TCP, so a correct run may be repeated."""
        for _ in range(TRIES):
            with self._slow_tcp(), self.on_any_path() as traffic:
                traffic.payload = int(self.run_client(command, self.site.env() | more))
            if traffic.tcp_bytes < share * traffic.payload:
                return
        self.fail(f"too much on TCP: {traffic}")

    def expect_tcp(self, command, **more):
        """Returns the client's errors."""
        with self.on_tcp() as traffic:
            client = self.start_client(command, self.site.env() | more)
            traffic.payload = int(client.finish())
        return client.errors

    def doctor(self):
        with LOCAL.start([RSPRELOAD, "doctor", self.server.pid]) as doctor:
            doctor.wait()
            return doctor.output
