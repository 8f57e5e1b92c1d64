"""Containers and the networks between them, made of namespaces under this process's own."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from support import LOCAL, Host, build_path, preload_env, wait_until
from support.hosts import Environment

INSIDE = "TEST_CONTAINERS_ROUTER"
FIRST_USER = 61000
# It has a name everywhere, as PostgreSQL wants, and is not root, so exec drops all capabilities.
USER_INSIDE = 1
NAMESPACES = ["--pid", "--fork", "--kill-child", "--ipc", "--mount", "--mount-proc"]
RECEIVED, SENT = 0, 8
TOOLS = "/usr/sbin:/sbin"


def become_router() -> None:
    """Starts this program again in a new network namespace, which it may configure."""
    if INSIDE not in os.environ:
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.environ[INSIDE] = "user" if as_root else "root"
        os.environ["PATH"] += f":{TOOLS}"
        os.execvp("unshare", ["unshare", "--net", "--mount", *as_root, *sys.orig_argv])
    configure(LOCAL, "link set lo up")
    for name in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
        Path("/proc/sys/net", name).write_text("1")
    Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")


def has_real_users() -> bool:
    return os.environ[INSIDE] == "root"


def configure(host: Host, *lines: str) -> None:
    host.run(["ip", "-batch", "-"], stdin="\n".join([*lines, ""]).encode())


def add_rules(host: Host, rules: str) -> None:
    host.run(["nft", "-f", "-"], stdin=f"table inet test {{\n{rules}\n}}\n".encode())


class Network(Host):
    """A network namespace. What runs here may configure it."""

    def __init__(self) -> None:
        script = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; echo; read -r _"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout
        assert self._holder.stdout.readline(), "no network namespace"
        self.pid = self._holder.pid

    def close(self) -> None:
        self._holder.communicate()

    def spawn(self, words: list[str], env: Environment, streams: list[int]) -> subprocess.Popen:
        return super().spawn(["nsenter", "--net", f"--target={self.pid}", *words], env, streams)

    def read(self, *paths: str) -> str:
        return super().read(*(p.replace("/proc/net/", f"/proc/{self.pid}/net/") for p in paths))


class Container(Host):
    """Runs programs in a network, without privileges, each in new namespaces of the other kinds."""

    def __init__(self, network: Host, user: int) -> None:
        self.network, self.user = network, user
        self.keeps_privileges = False  # for a proxy that needs them over its network

    def spawn(self, words: list[str], env: Environment, streams: list[int]) -> subprocess.Popen:
        # A test that is killed takes its containers along.
        user, enter = ["setpriv", "--pdeathsig=KILL"], ["unshare", *NAMESPACES]
        if not self.keeps_privileges:
            enter += [f"--map-user={USER_INSIDE}", f"--map-group={USER_INSIDE}"]
            if has_real_users():
                user += [f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups"]
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        command = [*user, *enter, "env", "--chdir=/", *settings, *words]
        return self.network.spawn(command, None, streams)

    def kill(self, pid: int, number: int) -> None:
        """The first process of a PID namespace ignores a signal that it has no handler for."""
        super().kill(pid, signal.SIGKILL if number == signal.SIGTERM else number)

    def read(self, *paths: str) -> str:
        return self.network.read(*paths)


class Site(contextlib.ExitStack):
    """A directory to meet in, files that every user can read, and networks that end with it."""

    _users = itertools.count(FIRST_USER)

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rspreload-")))
        self.directory = self.folder / "meet"
        self.directory.mkdir()
        for path in (self.folder, self.directory):
            path.chmod(0o1777)
        self.networks: list[Network] = []
        self.callback(LOCAL.run, "nft flush ruleset")

    def copy(self, path: Path | str) -> Path:
        """The checkout may be closed to other users."""
        copy = self.folder / Path(path).name
        return copy if copy.exists() else Path(shutil.copy(path, copy))

    def write(self, name: str, content: str | bytes) -> Path:
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o644)
        return path

    def env(self, more: Mapping[str, str] | None = None) -> dict[str, str]:
        env = preload_env(RSPRELOAD_DIR=str(self.directory), RSPRELOAD_LOG="info")
        for part in Path(build_path("preload")).glob("librspreload*.so"):
            self.copy(part)
        env["LD_PRELOAD"] = " ".join(
            str(self.copy(path)) if Path(path).is_relative_to(build_path("")) else path
            for path in env["LD_PRELOAD"].split()
        )
        return env | dict(more or {})

    def network(self) -> Network:
        network = Network()
        self.callback(network.close)
        self.networks.append(network)
        configure(network, "link set lo up")
        return network

    def container(self, network: Host) -> Container:
        return Container(network, next(self._users))

    def add_link(self, name: str, *how: object) -> None:
        configure(LOCAL, f"link add {name} up " + " ".join(map(str, how)))
        self.callback(configure, LOCAL, f"link delete {name}")

    def bridge(self, subnet: int) -> str:
        name = f"bridge{subnet}"
        self.add_link(name, "type bridge")
        configure(LOCAL, *_addresses(name, subnet, 1))
        return name

    def attach(self, subnet: int, host: int, bridge: str | None = None) -> Network:
        """A network at 10.0.SUBNET.HOST and fd00:SUBNET::HOST, bridged or else routed."""
        network, name = self.network(), f"veth{subnet}-{host}"
        self.add_link(name, "type veth peer name eth0 netns", network.pid)
        if bridge:
            configure(LOCAL, f"link set {name} master {bridge}")
        else:
            configure(LOCAL, *_addresses(name, subnet, 1))
        routes = [f"route add default via {address(subnet, 1, v6)}" for v6 in (False, True)]
        configure(network, "link set eth0 up", *_addresses("eth0", subnet, host), *routes)
        wait_until(lambda: "state UP" in LOCAL.run(["ip", "link", "show", bridge or name]), name)
        return network

    def tcp_bytes(self) -> int:
        """What the networks have received or else sent, with headers, on all their interfaces."""
        tables = (network.read("/proc/net/dev") for network in self.networks)
        rows = [row.partition(":")[2].split() for text in tables for row in text.splitlines()[2:]]
        return max(sum(int(row[column]) for row in rows) for column in (RECEIVED, SENT))


def address(subnet: int, host: int, v6: bool = False) -> str:
    return f"fd00:{subnet}::{host}" if v6 else f"10.0.{subnet}.{host}"


def _addresses(link: str, subnet: int, host: int) -> list[str]:
    return [
        f"address add {address(subnet, host)}/24 dev {link}",
        f"address add {address(subnet, host, True)}/64 dev {link} nodad",
    ]
