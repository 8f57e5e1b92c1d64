"""Drives the `streams` program, here or on the second host."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import sub
from pathlib import Path

from support import LOCAL, Host, build_path, wait_until

PATIENCE = int(os.environ.get("TEST_PATIENCE", "60"))
FULL_SPEED = -1


class Streams:
    """One running `streams`. Its log is at level info."""

    def __init__(
        self,
        arguments: Sequence[object],
        env: dict[str, str],
        host: Host = LOCAL,
        launcher: Sequence[object] = (),
    ) -> None:
        words = [*(launcher or [build_path("tests/faults/streams")]), *arguments]
        self.host = host
        self._log = tempfile.TemporaryFile("a+b", 0)
        self._child = host.spawn(
            [str(word) for word in words],
            {"RSPRELOAD_LOG": os.environ.get("RSPRELOAD_LOG", "info")} | env,
            [subprocess.PIPE, subprocess.PIPE, self._log.fileno()],
        )
        assert self._child.stdin and self._child.stdout
        self._commands, self._reports = self._child.stdin, self._child.stdout
        self.ask()

    def __enter__(self) -> "Streams":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    @property
    def pid(self) -> int:
        pid = wait_until(lambda: self.host.pid_of(self._child, self.log), "a process id")
        assert pid
        return pid

    def ask(self, command: str = "report", number: int = 0) -> dict:
        """Returns the report. Its "open" maps a client's port to [received, of those by TCP]."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._commands.fileno(), f"{command} {number}\n".encode())
        answer = b""
        while not answer.endswith(b"\n"):
            poller = select.poll()
            poller.register(self._reports, select.POLLIN)
            assert poller.poll(PATIENCE * 1000), f"it hangs\n{self.log[-3000:]}"
            part = os.read(self._reports.fileno(), 1 << 16)
            assert part, f"it ended with {self._child.wait()}\n{self.log[-3000:]}"
            answer += part
        return json.loads(answer)

    def healthy_report(self, lost: int = 0, resets: int = 0) -> dict:
        report = self.ask()
        broken = report["cut"] + max(report["reset"] - resets, 0)
        is_healthy = not report["corrupt"] and broken <= lost
        assert is_healthy, f"{report | {'open': len(report['open'])}}\n{self.log[-3000:]}"
        return report

    def reasons(self) -> list[str]:
        """Why connections stayed on TCP, or went back to it."""
        return re.findall(r"(?:stays|is back) on tcp: ([\w-]+)", self.log)

    def _await(self, condition: Callable[[dict], bool], what: str) -> None:
        try:
            wait_until(lambda: condition(self.ask()["open"]), what, PATIENCE)
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.ask()}\n{self.log[-3000:]}") from None

    def await_lanes(self, ports: Iterable[str] | None = None) -> None:
        """Until each has received more than the kernel's TCP has, and has received since now."""
        self._await(lambda now: set(ports or ()) <= set(now), "connections to be accepted")
        start = self.ask()["open"]
        self._await(
            lambda now: all(now[p][0] > max(now[p][1], start[p][0]) for p in ports or start),
            "bytes on lanes",
        )

    def await_only_lanes(self) -> None:
        """Until each has received more between two looks, and the kernel's TCP has not."""
        last = self.ask()["open"]
        waiting = set(last)

        def have_all(now: dict) -> bool:
            waiting.difference_update(
                p for p in now if now[p][0] > last[p][0] and now[p][1] == last[p][1]
            )
            last.update(now)
            return not waiting

        self._await(have_all, "lanes that carry everything")

    def await_tcp(self, since: dict | None = None) -> None:
        """Until each has received more, and the kernel's TCP has too, than now or `since`."""
        start = since or self.ask()["open"]
        self._await(
            lambda now: all(p in now and min(map(sub, now[p], start[p])) > 0 for p in start),
            "bytes on TCP",
        )

    def await_bytes(self, count: int) -> None:
        start = self.ask()["open"]
        self._await(
            lambda now: all(p in now and now[p][0] >= start[p][0] + count for p in start), "bytes"
        )

    def await_open(self, count: int) -> dict:
        self._await(lambda now: len(now) == count, f"{count} open connections")
        return self.ask()

    def await_childless(self) -> None:
        wait_until(lambda: not self.ask()["children"], "children to end")

    def usage(self) -> tuple[int, int]:
        """Its descriptors, and its resident KiB."""
        if self.host is LOCAL:
            count = len(os.listdir(f"/proc/{self.pid}/fd"))
        else:
            count = len(self.host.run(["ls", f"/proc/{self.pid}/fd"]).split())
        status = self.host.read(f"/proc/{self.pid}/status")
        return count, int(status.partition("VmRSS:")[2].split()[0])

    def cpu_share(self, seconds: float = 0.5) -> float:
        """For how much of the next while its busiest thread runs, or waits for a core."""

        def nanoseconds() -> dict[Path, int]:
            times = {}
            for path in Path(f"/proc/{self.pid}/task").glob("*/schedstat"):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    times[path] = sum(map(int, path.read_text().split()[:2]))
            return times

        before = nanoseconds()
        time.sleep(seconds)
        spent = (now - before.get(path, 0) for path, now in nanoseconds().items())
        return max(spent) / 1e9 / seconds

    def send_signal(self, number: int) -> None:
        self.host.kill(self.pid, number)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """On this host only."""

        def is_stopped() -> bool:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                stats = Path(f"/proc/{self.pid}/task").glob("*/stat")
                return all(") T " in stat.read_text() for stat in stats)
            return False

        self.send_signal(signal.SIGSTOP)
        try:
            wait_until(is_stopped, "the process to stop", PATIENCE)
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def stop(self) -> int:
        """Lets it exit, and returns its status."""
        self._commands.close()
        try:
            self._child.wait(20)
        except subprocess.TimeoutExpired:
            self.host.kill(-self.pid, signal.SIGKILL)
        self._reports.close()
        self._log.close()
        return self._child.wait()


def finish(client: Streams, server: Streams, lost: int = 0, resets=lambda: 0) -> None:
    """Ends every stream. All must have been whole, but for `lost` of the server's.

    Once they have ended, `resets` says how many more may have been reset.
    """
    client.ask("finish")
    try:
        for end in (client, server):
            end.await_open(0)
            end.await_childless()
        client.healthy_report(resets=resets())
        server.healthy_report(lost, resets())
    except AssertionError as error:
        logs = f"client:\n{client.log[-3000:]}\nserver: {server.ask()}\n{server.log[-3000:]}"
        raise AssertionError(f"{str(error).splitlines()[0]}\n{logs}") from None
