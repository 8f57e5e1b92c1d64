"""The ways in which people connect containers. In each, the server listens on PORT."""

from collections.abc import Callable
from dataclasses import dataclass

from support import LOCAL, Host

from .namespaces import Container, Site, add_rules, address

PORT, PUBLISHED_PORT, PROXY_PORT = 7000, 8000, 15001


@dataclass
class Layout:
    client: Container
    server: Container
    address: str  # what the client dials
    port: int = PORT
    # Connections are diverted to PROXY_PORT in this one, which is to pass them to `upstream`.
    proxy: Container | None = None
    upstream: tuple[str, int] | None = None

    @property
    def v6(self) -> bool:
        return ":" in self.address

    @property
    def wildcard(self) -> str:
        return "::" if self.v6 else "0.0.0.0"


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _chain(kind: str, hook: str, priority: int, rule: str) -> str:
    return f"chain {hook} {{ type {kind} hook {hook} priority {priority}; {rule}; }}"


def _translate(public: str, private: str, masquerade: str) -> None:
    family = "ip6" if ":" in public else "ip"
    match = f"{family} daddr {public} tcp dport {PUBLISHED_PORT}"
    rule = f"{match} dnat {family} to {endpoint(private, PORT)}"
    chains = [_chain("nat", "prerouting", -100, rule), _chain("nat", "output", -100, rule)]
    if masquerade:
        chains.append(_chain("nat", "postrouting", 100, f"ct status dnat {masquerade}"))
    add_rules(LOCAL, "\n".join(chains))


def _between(site: Site, client: Host, server: Host, host: str, port: int = PORT) -> Layout:
    return Layout(site.container(client), site.container(server), host, port)


def bridge(site: Site, v6: bool) -> Layout:
    name = site.bridge(1)
    return _between(site, site.attach(1, 2, name), site.attach(1, 3, name), address(1, 3, v6))


def routed(site: Site, v6: bool) -> Layout:
    return _between(site, site.attach(1, 2), site.attach(2, 2), address(2, 2, v6))


def published(site: Site, v6: bool, masquerade: str = "masquerade") -> Layout:
    client, server = site.attach(1, 2), site.attach(2, 2, site.bridge(2))
    _translate(address(1, 1, v6), address(2, 2, v6), masquerade)
    return _between(site, client, server, address(1, 1, v6), PUBLISHED_PORT)


def from_host(site: Site, v6: bool) -> Layout:
    server = site.attach(2, 2, site.bridge(2))
    _translate(address(2, 1, v6), address(2, 2, v6), "masquerade")
    return _between(site, LOCAL, server, address(2, 1, v6), PUBLISHED_PORT)


def service(site: Site, v6: bool) -> Layout:
    """No interface has the address."""
    client, server = site.attach(1, 2), site.attach(2, 2)
    _translate(address(96, 10, v6), address(2, 2, v6), "")
    return _between(site, client, server, address(96, 10, v6), PUBLISHED_PORT)


def hairpin(site: Site, v6: bool) -> Layout:
    """A service address leads back into the client's own network."""
    network = site.attach(1, 2)
    _translate(address(96, 10, v6), address(1, 2, v6), "masquerade")
    return _between(site, network, network, address(96, 10, v6), PUBLISHED_PORT)


def pod(site: Site, v6: bool) -> Layout:
    """One network, and user namespaces in which neither can name the other's user."""
    network = site.network()
    return _between(site, network, network, "::1" if v6 else "127.0.0.1")


def redirect(site: Site, v6: bool) -> Layout:
    """A sidecar takes what the client sends out."""
    client, server = site.attach(1, 2), site.attach(2, 2)
    rule = f"tcp dport {PUBLISHED_PORT} redirect to :{PROXY_PORT}"
    add_rules(client, _chain("nat", "output", -100, rule))
    layout = _between(site, client, server, address(2, 2, v6), PUBLISHED_PORT)
    layout.proxy, layout.upstream = site.container(client), (layout.address, PORT)
    return layout


def tproxy(site: Site, v6: bool) -> Layout:
    """A sidecar takes what comes in for the server. Its listener needs IP_TRANSPARENT."""
    client, server = site.attach(1, 2), site.attach(2, 2)
    rule = f"iifname eth0 tcp dport {PORT} tproxy to :{PROXY_PORT}"
    add_rules(server, _chain("filter", "prerouting", -150, rule))
    layout = _between(site, client, server, address(2, 2, v6))
    layout.proxy, layout.upstream = site.container(server), ("::1" if v6 else "127.0.0.1", PORT)
    layout.proxy.keeps_privileges = True
    return layout


Maker = Callable[[Site, bool], Layout]
DIRECT: list[Maker] = [bridge, routed, published, from_host, service, hairpin, pod]
PROXIED: list[Maker] = [redirect, tproxy]
