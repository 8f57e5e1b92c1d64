"""Caches and tunnels in front of nginx, and a relay."""

import os

from apps.scenario import MIB, TRANSPORT, amount, main
from apps.web import CURL, WebScenario
from support import free_port

SQUID = """
http_port {address}:{port} accel no-vhost defaultsite=origin
cache_peer {host} parent {backend_port} 0 no-query no-digest no-netdb-exchange originserver
http_access allow all
never_direct allow all
visible_hostname test
dns_nameservers 127.0.0.1
pinger_enable off
pid_filename none
access_log none
netdb_filename none
cache_log {folder}/{port}.log
shutdown_lifetime 0 seconds
"""

TINYPROXY = """
Listen {address}
Port {port}
MaxClients 10
Timeout 600
LogLevel Warning
"""

STUNNEL = """
foreground = yes
pid =
debug = warning
[tunnel]
accept = {address}:{port}
connect = {backend}
cert = {certificate}
key = {key}
"""

# Puts what verbs needs into the folder $1, and runs the rest.
FURNISH = """
ln -s usr/lib "$1/lib"
for folder in /dev/infiniband /sys /etc/libibverbs.d /usr/lib; do
    mount --mkdir --bind --read-only "$folder" "$1$folder"
done
shift
exec "$@"
"""


class Proxies(WebScenario):
    def setUp(self):
        super().setUp()
        _, self.backend = self.start_nginx(self.site.client, server="expires 1h;")

    def test_squid(self):
        host, port = self.backend.split(":")
        command = ["squid", "-N", "-n", f"test{port}", "-f"]
        port = self.serve_configured(SQUID, *command, host=host, backend_port=port)
        self.load(f"http://{self.site.address}:{port}")

    def test_varnish(self):
        port = free_port()
        where = f"{self.site.address}:{port}"
        self.serve(
            port,
            ["varnishd", "-F", "-j", "none", "-T", "none", "-n", self.site.folder / "varnish"]
            + ["-a", where, "-b", self.backend, "-s", "malloc,16m", "-p", "thread_pool_min=10"]
            + ["-p", "timeout_idle=60", "-p", "cli_timeout=300", "-p", "connect_timeout=60"],
        )
        self.load(f"http://{where}")

    def test_stunnel(self):
        key, certificate = self.new_certificate()
        key.chmod(0o644)
        port = self.serve_configured(
            STUNNEL, "stunnel4", backend=self.backend, key=key, certificate=certificate
        )
        self.load(f"https://{self.site.address}:{port}", legs=2)

    def serve_chrooted_stunnel(self, furnished):
        """It has no /proc then, and as nobody it is the user that stands for strangers."""
        key, certificate = self.new_certificate()
        port = free_port()
        jail = self.site.folder / f"jail-{port}"
        jail.mkdir()
        text = f"chroot = {jail}\n" + ("" if os.geteuid() else "setuid = nobody\n")
        text += STUNNEL.format(
            address=self.site.address,
            port=port,
            backend=self.backend,
            key=key,
            certificate=certificate,
        )
        prefix = ["unshare", "--map-root-user"] if os.geteuid() else []
        if furnished:
            prefix += ["unshare", "--mount", "sh", "-ec", FURNISH, "sh", jail]
        self.serve(port, [*prefix, "stunnel4", self.site.write(f"{port}.conf", text)])
        return f"https://{self.site.address}:{port}"

    def test_chrooted_stunnel(self):
        if TRANSPORT == "verbs":
            origin = self.serve_chrooted_stunnel(furnished=False)
            with self.on_tcp() as traffic:
                traffic.payload = 2 * self.finish_wrk(self.start_wrk(origin))
        self.load(self.serve_chrooted_stunnel(furnished=TRANSPORT == "verbs"), legs=2)

    def test_socat(self):
        size = amount(16, 2) * MIB
        path, _ = self.random_file("file", size)
        port, address, repeats = free_port(), self.site.address, 12
        self.serve(port, ["socat", "-t60", f"tcp4-listen:{port},bind={address},fork", "exec:cat"])
        text = f"for _ in $(seq {repeats}); do cat {path}; done"
        with self.on_lanes() as traffic:
            self.run_client(f"{text} | socat -t60 - tcp4:{address}:{port} | cmp - <({text})")
            traffic.payload = 2 * repeats * size

    def test_tinyproxy(self):
        """It keeps a connection only as a tunnel."""
        size, repeats = MIB, amount(256, 32)
        path, _ = self.random_file("large", size)
        port = self.serve_configured(TINYPROXY, "tinyproxy", "-d", "-c")
        curl = f"{CURL} --noproxy '' --proxytunnel --proxy {self.site.address}:{port}"
        expected = f"<(cat {f'{path} ' * repeats})"
        with self.on_lanes() as traffic:
            self.run_client(
                f"{curl} 'http://{self.backend}/large?[1-{repeats}]' | cmp - {expected}"
            )
            traffic.payload = 2 * repeats * size


if __name__ == "__main__":
    main()
