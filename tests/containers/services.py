"""Redis, nginx and PostgreSQL in a layout, for the tests, the demo and the benchmark."""

from pathlib import Path

from apps.web import NGINX_CONFIGURATION

from .layouts import PORT, PROXY_PORT, Layout, endpoint
from .namespaces import Site

SIDECAR = """
defaults
    mode tcp
    maxconn 100
    timeout connect 1m
    timeout client 1m
    timeout server 1m
listen sidecar
    bind {wildcard}:{port} {transparent}
    server upstream {upstream}
"""


def redis_server(layout: Layout) -> list[object]:
    where: list[object] = ["--bind", layout.wildcard, "--port", PORT]
    return ["redis-server", *where, "--protected-mode", "no", "--save", ""]


def redis_benchmark(layout: Layout, *options: object) -> list[object]:
    return ["redis-benchmark", "-h", layout.address, "-p", layout.port, "--csv", *options]


def nginx(site: Site, layout: Layout, server: str = "") -> list[object]:
    """It serves the site's folder. `server` has more directives."""
    configuration = NGINX_CONFIGURATION.format(
        user="",
        folder=site.folder,
        address=endpoint(layout.wildcard, PORT).rpartition(":")[0],
        port=PORT,
        listen="",
        http="",
        server=server,
    )
    return ["nginx", "-e", "stderr", "-c", site.write("nginx.conf", configuration)]


def url(layout: Layout, name: str) -> str:
    return f"http://{endpoint(layout.address, layout.port)}/{name}"


def postgresql_tool(name: str) -> Path:
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda p: int(p.parts[-3]))


def sidecar(site: Site, layout: Layout) -> list[object]:
    assert layout.proxy
    assert layout.upstream
    configuration = SIDECAR.format(
        wildcard=layout.wildcard,
        port=PROXY_PORT,
        transparent="transparent" if layout.proxy.keeps_privileges else "",
        upstream="{}:{}".format(*layout.upstream),
    )
    return ["haproxy", "-db", "-f", site.write("haproxy.cfg", configuration)]
