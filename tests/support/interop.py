"""Running Debian's RDMA programs on our librdmacm or on the system's, with proof of which."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .hosts import LOCAL, Host, Process
from .network import wait_until
from .product import build_path, preload_env

OURS, SYSTEM = "ours", "system"

# The server's library and the client's.
PAIRINGS = [(OURS, OURS), (OURS, SYSTEM), (SYSTEM, OURS)]


def library_env(library: str) -> dict[str, str]:
    """Has the loader choose the library, and name what it loads on standard error."""
    env = {"LD_DEBUG": "files", "LD_LIBRARY_PATH": ""}
    if library == OURS:
        env["LD_LIBRARY_PATH"] = str(build_path("lib"))
        if runtime := os.environ.get("TEST_SANITIZER_RUNTIME"):
            env |= preload_env() | {"LD_PRELOAD": runtime}
    return env


def loaded_library(process: Process) -> str:
    """Which librdmacm the loader started in a process that ran with `library_env`."""
    paths = set(re.findall(r"calling init: (\S*/librdmacm\.so\S*)", process.errors))
    if len(paths) != 1:
        raise AssertionError(f"loaded {paths or 'no librdmacm'}: {process.describe()}")
    return OURS if Path(paths.pop()).parent == build_path("lib") else SYSTEM


def listens_on_shared_memory(port: int) -> bool:
    """An rsocket has its name from the moment it is bound, so the flag is what counts."""
    lines = LOCAL.read("/proc/net/unix").splitlines()
    return any(" 00010000 " in line and f" @rsocket/{port}/" in line for line in lines)


def finish_on(library: str, process: Process, timeout: float = 60) -> str:
    """Returns the output. Fails the test unless the process succeeded, on that library."""
    output = process.finish(timeout)
    if loaded_library(process) != library:
        raise AssertionError(f"not on the {library} library: {process.describe()}")
    return output


def wait_for_listener(server: Process, port: int) -> None:
    """Waits until the server's host has an RDMA listener on the port."""
    listener = re.compile(rf"state LISTEN .*src-addr \S+:{port} ")

    def is_listening() -> bool:
        return bool(listener.search(server.host.run(["rdma", "resource", "show", "cm_id"])))

    wait_until(lambda: server.status is not None or is_listening(), f"RDMA port {port}", 60)
    if server.status is not None:
        raise AssertionError(f"ended without listening: {server.describe()}")


def run_pair(
    libraries: tuple[str, str],
    server_command: Sequence[object],
    client_command: Sequence[object],
    port: int,
    server_host: Host = LOCAL,
) -> tuple[str, str]:
    """Runs a server, which listens on the RDMA port, and its client. Returns their outputs."""
    with server_host.start(server_command, library_env(libraries[0])) as server:
        wait_for_listener(server, port)
        with LOCAL.start(client_command, library_env(libraries[1])) as client:
            client_output = finish_on(libraries[1], client)
        return finish_on(libraries[0], server), client_output
