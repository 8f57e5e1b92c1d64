"""Valgrind runs one thread at a time, and lacks some system calls. Memcheck must stay silent."""

import sys

from apps.scenario import PROGRAMS, WORK, amount, main
from apps.web import CURL, WebScenario
from support import free_port

VALGRIND = ["valgrind", "--quiet", "--error-exitcode=99"]


class Valgrind(WebScenario):
    def finish_silently(self, process):
        output = process.finish()
        self.assertEqual(process.errors.removeprefix(f"pid {process.pid}\n"), "")
        return output

    def test_server(self):
        port = free_port()
        listen = f"TCP-LISTEN:{port},bind={self.site.address},nodelay"
        server = self.serve(port, [*VALGRIND, "socat", "-t60", listen, "PIPE"])
        client = [sys.executable, PROGRAMS / "echo_client.py", self.site.address, port, WORK // 2]
        with self.on_lanes() as traffic:
            traffic.payload = int(self.run_client(client))
        self.finish_silently(server)

    def test_client(self):
        _, where = self.start_nginx()
        count = amount(2000, 600)
        page = self.page.read_bytes()
        expected = self.site.write("expected", count * page)
        with self.on_lanes() as traffic:
            curl = f"{' '.join(VALGRIND)} {CURL} 'http://{where}/page?[1-{count}]'"
            self.finish_silently(self.start_client(f"{curl} | cmp - {expected}"))
            traffic.payload = count * len(page)


if __name__ == "__main__":
    main()
