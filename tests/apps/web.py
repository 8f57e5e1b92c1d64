"""What the HTTP scenarios share: nginx as a server, and wrk as a client that checks every body."""

import os
import re
import signal

from support import LOCAL, free_port

from .scenario import KIB, PATIENCE, PROGRAMS, WORK, Scenario, amount, number

CURL = "curl --disable --noproxy '*' --silent --show-error --fail"

NGINX_CONFIGURATION = """
daemon off;
{user}
worker_processes 2;
pid {folder}/{port}.pid;
error_log stderr notice;
events {{}}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 100000000;
    client_max_body_size 0;
    client_body_temp_path {folder}/{port}-body;
    proxy_temp_path {folder}/{port}-proxy;
    fastcgi_temp_path {folder}/{port}-unused;
    scgi_temp_path {folder}/{port}-unused;
    uwsgi_temp_path {folder}/{port}-unused;
    {http}
    server {{
        listen {address}:{port} {listen};
        root {folder};
        {server}
    }}
}}
"""


class WebScenario(Scenario):
    connections = amount(8, 2)

    def setUp(self):
        self.page, _ = self.random_file("page", 32 * KIB)

    def new_certificate(self):
        key, certificate = self.site.folder / "tls.key", self.site.folder / "tls.pem"
        LOCAL.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
            f" -subj /CN=test -keyout {key} -out {certificate}"
        )
        return key, certificate

    def start_nginx(self, host=LOCAL, listen="", http="", server=""):
        """Returns the master, and its address with the port."""
        port = free_port()
        address = self.site.address if host is LOCAL else self.site.client_address
        configuration = NGINX_CONFIGURATION.format(
            user="" if os.geteuid() else "user nobody nogroup;",
            folder=self.site.folder,
            address=address,
            port=port,
            listen=listen,
            http=http,
            server=server,
        )
        path = self.site.write(f"{port}.conf", configuration)
        return self.serve(port, ["nginx", "-e", "stderr", "-c", path], host), f"{address}:{port}"

    def start_wrk(self, origin):
        """It reports each round of WORK bytes, and goes on until finish_wrk()."""
        requests = WORK // self.page.stat().st_size
        return self.start_client(
            ["wrk", "-t1", f"-c{self.connections}", f"-d{PATIENCE}", "--timeout=60"]
            + ["-s", PROGRAMS / "check_body.lua", f"{origin}/page", "--", self.page, requests]
        )

    def finish_wrk(self, wrk, rounds=1, lost_connections=0):
        """Returns the bytes of the bodies."""
        wrk.wait_for_output(f"round {rounds} is done", PATIENCE)
        wrk.send_signal(signal.SIGINT)
        report = wrk.finish()
        errors = re.search(r"Socket errors: (.*)", report)
        counts = re.findall(r"\d+", errors[1]) if errors else []
        self.assertLessEqual(sum(map(int, counts)), lost_connections, report)
        return number(r"(\d+) requests in", report) * self.page.stat().st_size

    def load(self, origin, legs=1, path=None, rounds=1):
        """A proxy's bytes cross two legs."""
        with (path or self.on_lanes)() as traffic:
            traffic.payload = legs * self.finish_wrk(self.start_wrk(origin), rounds)
