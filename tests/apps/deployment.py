"""Where servers and clients run, and the files and settings that they need there."""

import os
import pwd
import secrets
import shutil
import tempfile
from pathlib import Path

from support import LOCAL, PEER, Host, build_path, preload_env


class Deployment:
    """Servers run here. Clients do too, or for verbs on the second host if there is one.

    The transport is shm, verbs, or tcp for the same programs without the preload.
    """

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self.address = os.environ["TEST_RDMA_ADDRESS"] if transport == "verbs" else "127.0.0.1"
        self.client: Host = LOCAL
        self.client_address = self.address
        if transport == "verbs" and "TEST_ON_PEER" in os.environ:
            self.client, self.client_address = PEER, os.environ["TEST_PEER_ADDRESS"]

        # Servers drop their privileges, and the checkout may be closed to other users.
        self.user = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
        self.folder = Path(tempfile.mkdtemp(prefix="rspreload-"))
        self.folder.chmod(0o1777)
        if self.client is PEER:
            PEER.run(["mkdir", "-m", "1777", self.folder])
        self.rules = "auto any *:*"
        if transport == "verbs":
            # On a busy machine, an emulated host can stand still for longer than pairing waits.
            self.rules += f" via=verbs timeout=20s key={self.new_key('key')}"

    def remove(self) -> None:
        shutil.rmtree(self.folder)
        if self.client is PEER:
            PEER.run(["rm", "-r", self.folder])

    def write(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        """Makes the same file on both hosts."""
        path = self.folder / name
        data = content.encode() if isinstance(content, str) else content
        path.write_bytes(data)
        path.chmod(mode)
        if self.client is PEER:
            PEER.run(["install", "-m", f"{mode:o}", "/dev/stdin", path], stdin=data)
        return path

    def new_key(self, name: str) -> Path:
        return self.write(name, f"rspreload-key-1 {secrets.token_hex(32)}\n", 0o600)

    def env(self, rules: str | None = None) -> dict[str, str]:
        return {} if self.transport == "tcp" else preload_env(rules or self.rules)

    def _copy_for_user(self, path: Path) -> str:
        """Only once: a server that is running has the library mapped."""
        copy = self.folder / "users" / path.name
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(path, copy)
            os.chown(copy, self.user.pw_uid, -1)
        return str(copy)

    def as_user(self, *command: object) -> list[object]:
        """For a server, here, that refuses to start as root: it gets a key and preload to read."""
        env = self.env()
        if os.geteuid():
            return ["env", *(f"{name}={value}" for name, value in env.items()), *command]
        if env:
            # The first stage looks for the rest beside itself.
            for library in build_path("preload").glob("librspreload*.so"):
                self._copy_for_user(library)
            env["LD_PRELOAD"] = " ".join(
                self._copy_for_user(Path(path))
                if Path(path).is_relative_to(build_path(""))
                else path
                for path in env["LD_PRELOAD"].split()
            )
        if self.transport == "verbs":
            key = self.folder / "key"
            env["RSPRELOAD_RULES"] = self.rules.replace(str(key), self._copy_for_user(key))
        return [
            *("setpriv", f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}"),
            *("--clear-groups", "env", "--chdir=/"),
            *(f"{name}={value}" for name, value in env.items()),
            *command,
        ]
