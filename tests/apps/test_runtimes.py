"""Language runtimes, each as the server and as a client that checks what comes back."""

import sys

from apps.scenario import PROGRAMS, WORK, Scenario, amount, main
from support import build_path, free_port

JAVA = ["java", "-cp", build_path("tests/apps"), "Echo"]


class Runtimes(Scenario):
    def echo(self, *program):
        port = free_port()
        self.serve(port, [*program, "server", self.site.address, port])
        with self.on_lanes() as traffic:
            client = [*program, "client", self.site.address, port, amount(1, 2) * WORK]
            traffic.payload = int(self.run_client(client))

    def test_python_asyncio(self):
        self.echo(sys.executable, PROGRAMS / "asyncio_echo.py")

    def test_node_http(self):
        self.echo("node", PROGRAMS / "http_echo.js")

    def test_java_blocking(self):
        self.echo(*JAVA, "blocking")

    def test_java_nio(self):
        self.echo(*JAVA, "nio")


if __name__ == "__main__":
    main()
