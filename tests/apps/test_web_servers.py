"""Web and application servers, each under wrk, which checks every body."""

import sys

from apps.scenario import PATIENCE, PROGRAMS, TRANSPORT, main
from apps.web import WebScenario
from support import LOCAL, free_port

APACHE = """
ServerName test
ServerRoot {folder}
DefaultRuntimeDir {folder}
PidFile {port}.pid
ErrorLog {port}.log
LoadModule mpm_{workers}_module /usr/lib/apache2/modules/mod_mpm_{workers}.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
Listen {address}:{port}
DocumentRoot {folder}
StartServers {processes}
MaxKeepAliveRequests 0
KeepAliveTimeout 60
EnableSendfile {sendfile}
{more}
"""

ONE_APACHE_PROCESS = "ServerLimit 1\nThreadsPerChild 25\nMaxRequestWorkers 25"

LIGHTTPD = """
server.bind = "{address}"
server.port = {port}
server.document-root = "{folder}"
server.max-keep-alive-requests = 65535
server.max-keep-alive-idle = 60
"""

PHP_FPM = """
[global]
error_log = {folder}/{port}.log
[pool]
listen = {address}:{port}
pm = static
pm.max_children = {children}
"""


class WebServers(WebScenario):
    def load_port(self, port):
        self.load(f"http://{self.site.address}:{port}")

    def start_apache(self, workers, processes, sendfile="on", more=""):
        return self.serve_configured(
            APACHE,
            *("apache2", "-DFOREGROUND", "-f"),
            workers=workers,
            processes=processes,
            sendfile=sendfile,
            more=more,
        )

    def test_apache_event(self):
        self.load_port(self.start_apache("event", 2))

    def test_apache_prefork(self):
        self.load_port(self.start_apache("prefork", self.connections))

    def shrink_a_download(self, sendfile):
        """One process serves both visitors. The client runs here, where the file is."""
        port = self.start_apache("event", 1, sendfile, ONE_APACHE_PROCESS)
        client = [sys.executable, PROGRAMS / "shrinking_download.py", self.site.address, port]
        with self.on_any_path() as traffic:
            work = [self.site.folder, TRANSPORT]
            traffic.payload = int(self.start(LOCAL, [*client, *work]).finish(PATIENCE))
        self.assertNotIn("exit signal", (self.site.folder / f"{port}.log").read_text())

    def test_apache_with_a_mapped_file_that_shrinks(self):
        """The kernel says EFAULT, where a copy in the process would raise SIGBUS."""
        self.shrink_a_download("off")

    def test_apache_with_a_sent_file_that_shrinks(self):
        self.shrink_a_download("on")

    def test_lighttpd(self):
        self.load_port(self.serve_configured(LIGHTTPD, "lighttpd", "-D", "-f"))

    def test_php_fpm(self):
        """nginx keeps its FastCGI connections, and each holds one of the children."""
        script = self.site.write("page.php", f"<?php readfile('{self.page}');")
        port = self.serve_configured(
            PHP_FPM,
            "/bin/sh",
            "-c",
            'exec /usr/sbin/php-fpm[0-9]* -F -n -y "$0"',
            children=2 * self.connections,
        )
        _, where = self.start_nginx(
            self.site.client,
            http=f"upstream php {{ server {self.site.address}:{port}; keepalive {self.connections};"
            " keepalive_requests 9999999; }",
            server="location / { fastcgi_pass php; fastcgi_keep_conn on;"
            f" fastcgi_param SCRIPT_FILENAME {script}; fastcgi_param REQUEST_METHOD GET; }}",
        )
        self.load(f"http://{where}", legs=2)

    def python_server(self, port, *command):
        env = {"PYTHONPATH": str(PROGRAMS), "PAGE": str(self.page)}
        self.serve(port, command, env=self.site.env() | env)
        self.load_port(port)

    def test_gunicorn(self):
        """Only its threaded workers keep connections."""
        port = free_port()
        self.python_server(
            port,
            *("gunicorn", "--bind", f"{self.site.address}:{port}", "--workers", 2, "--threads", 2),
            *("--keep-alive", 60, "--timeout", 300, "page_app:wsgi"),
        )

    def test_uvicorn(self):
        port = free_port()
        self.python_server(
            port,
            *("uvicorn", "--host", self.site.address, "--port", port, "--no-access-log"),
            *("--lifespan", "off", "--timeout-keep-alive", 60, "page_app:asgi"),
        )


if __name__ == "__main__":
    main()
