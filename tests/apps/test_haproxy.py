"""haproxy: threads that share connections, splice(), and a limit that lets no new thread start."""

import os

from apps.scenario import amount, main
from apps.web import WebScenario
from support import free_port

CONFIGURATION = """
global
    nbthread 2
    maxconn 100
    {user}
listen proxy
    bind {address}:{port}
    mode {mode}
    {options}
    timeout connect 60s
    timeout client 60s
    timeout server 60s
    server nginx {backend}
"""


class Haproxy(WebScenario):
    def proxy(self, mode, *options, path=None):
        _, backend = self.start_nginx(self.site.client)
        port = free_port()
        configuration = CONFIGURATION.format(
            address=self.site.address,
            port=port,
            user="" if os.geteuid() else "user nobody",
            mode=mode,
            options="\n    ".join(options),
            backend=backend,
        )
        self.serve(port, ["haproxy", "-db", "-f", self.site.write("haproxy.cfg", configuration)])
        self.load(f"http://{self.site.address}:{port}", legs=2, path=path, rounds=amount(3, 1))

    def test_http(self):
        self.proxy("http", "http-reuse always")

    def test_tcp(self):
        self.proxy("tcp")

    def test_tcp_with_splice(self):
        """A lane does not carry splice(), so its connections go to TCP at the first."""
        self.proxy("tcp", "option splice-request", "option splice-response", path=self.on_any_path)


if __name__ == "__main__":
    main()
