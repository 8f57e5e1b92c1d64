"""Running programs here or on the second host, in the same way."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from .network import wait_until

# A string is a shell command line. Anything else is a program and its arguments.
Command = str | Sequence[object]
Environment = Mapping[str, str] | None

TCP_LISTEN = "0A"


def _words(command: Command) -> list[str]:
    if isinstance(command, str):
        return ["/bin/bash", "-o", "pipefail", "-c", command]
    return [str(word) for word in command]


class Host:
    """This machine. `env` is always added to the environment that the host has."""

    def spawn(self, words: list[str], env: Environment, streams: list[int]) -> subprocess.Popen:
        return subprocess.Popen(
            words,
            env={**os.environ, **(env or {})},
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            start_new_session=True,
        )

    def pid_of(self, child: subprocess.Popen, errors: str) -> int | None:
        return child.pid

    def kill(self, pid: int, number: int) -> None:
        """A negative id names a process group."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def read(self, *paths: str) -> str:
        return "".join(Path(path).read_text() for path in paths)

    def start(self, command: Command, env: Environment = None, stdin: bytes = b"") -> "Process":
        """Use the result in a `with`, or give its `stop` to `addCleanup`."""
        if "TEST_SANITIZER_RUNTIME" in os.environ:
            # A sanitized program may run under a preload that comes ahead of the runtime.
            options = {**os.environ, **(env or {})}.get("ASAN_OPTIONS", "")
            env = {**(env or {}), "ASAN_OPTIONS": f"{options}:verify_asan_link_order=0"}
        return Process(self, _words(command), env, stdin)

    def run(
        self, command: Command, env: Environment = None, stdin: bytes = b"", timeout: float = 120
    ) -> str:
        """Returns the standard output. Fails the test unless the status is 0."""
        with self.start(command, env, stdin) as process:
            return process.finish(timeout)

    def is_listening(self, port: int) -> bool:
        """Asks the kernel: a trial connection would disturb a server that accepts only one."""
        rows = (line.split() for line in self.read("/proc/net/tcp", "/proc/net/tcp6").splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in rows)


class Peer(Host):
    """The host that $TEST_ON_PEER reaches. It has the checkout and the build at the same paths."""

    def spawn(self, words: list[str], env: Environment, streams: list[int]) -> subprocess.Popen:
        settings = "".join(f"{name}={shlex.quote(value)} " for name, value in (env or {}).items())
        line = f"echo pid $$ >&2; {settings}exec {shlex.join(words)}"
        return super().spawn([*shlex.split(os.environ["TEST_ON_PEER"]), line], None, streams)

    def pid_of(self, child: subprocess.Popen, errors: str) -> int | None:
        line, newline, _ = errors.partition("\n")
        return int(line.removeprefix("pid ")) if newline else None

    def kill(self, pid: int, number: int) -> None:
        line = f"kill -{int(number)} -- {pid} 2>/dev/null"
        runner = shlex.split(os.environ["TEST_ON_PEER"])
        subprocess.run([*runner, line], stdin=subprocess.DEVNULL, timeout=60, check=False)

    def read(self, *paths: str) -> str:
        return self.run(["cat", *paths])


class Process:
    """A program in a process group of its own. Its output goes to files, so it never blocks."""

    def __init__(self, host: Host, words: list[str], env: Environment, stdin: bytes) -> None:
        self.host = host
        self.name = shlex.join(words)
        self._files = [tempfile.TemporaryFile(mode, 0) for mode in ("w+b", "a+b", "a+b")]
        self._files[0].write(stdin)
        self._files[0].seek(0)
        self._kept: list[str] = []
        self._child = host.spawn(words, env, [file.fileno() for file in self._files])

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _text(self, stream: int) -> str:
        if self._kept:
            return self._kept[stream]
        fd = self._files[stream].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    @property
    def output(self) -> str:
        return self._text(1)

    @property
    def errors(self) -> str:
        return self._text(2)

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    @property
    def pid(self) -> int:
        """Its id on its own host."""
        pid = wait_until(lambda: self.host.pid_of(self._child, self.errors), "a process id")
        assert pid
        return pid

    def describe(self) -> str:
        return f"{self.name}\nstatus: {self.status}\n{self.output[-4000:]}\n{self.errors[-4000:]}"

    def send_signal(self, number: int) -> None:
        self.host.kill(self.pid, number)

    def wait(self, timeout: float = 120) -> int:
        try:
            return self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s: {self.describe()}") from None

    def finish(self, timeout: float = 120) -> str:
        """Waits, and returns the standard output. Fails the test unless the status is 0."""
        if self.wait(timeout) != 0:
            raise AssertionError(f"failed: {self.describe()}")
        return self.output

    def wait_for_port(self, port: int, timeout: float = 60) -> None:
        wait_until(
            lambda: self.host.is_listening(port) or self.status is not None,
            f"{self.name} to listen on port {port}",
            timeout,
        )
        if self.status is not None and not self.host.is_listening(port):
            raise AssertionError(f"ended without listening: {self.describe()}")

    def wait_for_output(self, text: str, timeout: float = 60) -> None:
        """Waits until the text is in its output or its errors."""

        def printed() -> bool:
            return text in self.output or text in self.errors

        wait_until(lambda: printed() or self.status is not None, f"{text!r}", timeout)
        if not printed():
            raise AssertionError(f"ended without printing {text!r}: {self.describe()}")

    def stop(self, number: int = signal.SIGTERM, timeout: float = 20) -> None:
        """Ends its whole group, by force if the signal does not."""
        if self._kept:
            return
        if self.status is None:
            self.host.kill(-self.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
            self.host.kill(-self.pid, signal.SIGKILL)
            self._child.kill()
            self._child.wait()
        self._kept = ["", self.output, self.errors]
        for file in self._files:
            file.close()


LOCAL = Host()
PEER = Peer()
