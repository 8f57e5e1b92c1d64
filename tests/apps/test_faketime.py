"""libfaketime replaces the clocks, and the timeouts of waits, that the preload could rely on."""

import sys
from pathlib import Path

from apps.scenario import PROGRAMS, WORK, Scenario, main
from support import free_port

LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"))


class Faketime(Scenario):
    def env(self, time, comes_first):
        env = self.site.env()
        libraries = env.get("LD_PRELOAD", "").split()
        libraries.insert(0 if comes_first else len(libraries), str(LIBRARY))
        return env | {"LD_PRELOAD": " ".join(libraries), "FAKETIME": time}

    def echo(self, server_time, client_time):
        """The two ends load the libraries in opposite orders."""
        port = free_port()
        server = [sys.executable, PROGRAMS / "asyncio_echo.py", "server", self.site.address, port]
        self.serve(port, server, env=self.env(server_time, comes_first=True))
        client = [sys.executable, PROGRAMS / "echo_client.py", self.site.address, port, WORK // 2]
        with self.on_lanes() as traffic:
            traffic.payload = int(self.run_client(client, self.env(client_time, comes_first=False)))

    def test_clocks_that_are_years_apart(self):
        self.echo("+10y", "-10y")

    def test_clocks_that_stand_still(self):
        self.echo("2020-01-01 00:00:00", "2040-01-01 00:00:00")

    def test_a_slow_clock_and_a_fast_one(self):
        self.echo("+0 x0.01", "+0 x100")


if __name__ == "__main__":
    main()
