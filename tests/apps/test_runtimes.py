"""Language runtimes, each as the server and as a client that checks what comes back."""

import sys

from apps.scenario import PROGRAMS, WORK, EchoScenario, amount, main
from support import build_path

JAVA = ["java", "-cp", build_path("tests/apps"), "Echo"]


class Runtimes(EchoScenario):
    def both_ends(self, *program):
        self.echo(program, program, amount(1, 2) * WORK, self.on_lanes)

    def test_python_asyncio(self):
        self.both_ends(sys.executable, PROGRAMS / "asyncio_echo.py")

    def test_node_http(self):
        self.both_ends("node", PROGRAMS / "http_echo.js")

    def test_java_blocking(self):
        self.both_ends(*JAVA, "blocking")

    def test_java_nio(self):
        self.both_ends(*JAVA, "nio")


if __name__ == "__main__":
    main()
