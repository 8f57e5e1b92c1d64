"""nginx: a master, and two unprivileged workers with edge-triggered epoll and sendfile."""

import re
import signal

from apps.scenario import PATIENCE, main
from apps.web import WebScenario
from support import wait_until


class Nginx(WebScenario):
    def assert_healthy(self, master):
        self.assertNotRegex(master.errors, r"\[(crit|alert|emerg)\]")

    def test_files(self):
        master, where = self.start_nginx()
        self.load(f"http://{where}")
        self.assert_healthy(master)

    def test_proxy(self):
        _, backend = self.start_nginx(self.site.client)
        master, where = self.start_nginx(
            http=f"upstream back {{ server {backend}; keepalive 16; keepalive_requests 9999999; }}",
            server="location / { proxy_pass http://back; proxy_http_version 1.1;"
            " proxy_set_header Connection ''; }",
        )
        self.load(f"http://{where}", legs=2)
        self.assert_healthy(master)

    def test_tls(self):
        key, certificate = self.new_certificate()
        master, where = self.start_nginx(
            listen="ssl", server=f"ssl_certificate {certificate}; ssl_certificate_key {key};"
        )
        self.load(f"https://{where}")
        self.assert_healthy(master)

    def test_reload_under_load(self):
        master, where = self.start_nginx()
        with self.on_lanes() as traffic:
            wrk = self.start_wrk(f"http://{where}")
            wrk.wait_for_output("round 1 is done", PATIENCE)
            master.send_signal(signal.SIGHUP)
            wait_until(
                lambda: (
                    len(re.findall(r"worker process \d+ exited with code 0", master.errors)) == 2
                ),
                "the old workers to leave",
            )
            rounds = wrk.errors.count("is done") + 1
            # A leaving worker closes idle connections, and a request may be on its way to one.
            traffic.payload = self.finish_wrk(wrk, rounds, lost_connections=self.connections)
        self.assert_healthy(master)


if __name__ == "__main__":
    main()
