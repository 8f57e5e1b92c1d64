"""The CPU time of the programs that this process has started."""

import contextlib
import os
import resource
import time
from collections import defaultdict
from pathlib import Path

# Of /proc/PID/stat, counted from the field after the name.
PARENT, CHILDRENS_USER_TICKS, CHILDRENS_SYSTEM_TICKS = 1, 13, 14


def _clock_of(pid: int) -> int:
    """What clock_getcpuclockid() gives, which Python lacks. It counts nanoseconds, not ticks."""
    return ~pid << 3 | 2


def descendants_cpu_seconds() -> float:
    """User and system time of all their threads, whether they still run or were waited for."""
    children: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (folder / "stat").read_text().rpartition(")")[2].split()
            ticks = int(fields[CHILDRENS_USER_TICKS]) + int(fields[CHILDRENS_SYSTEM_TICKS])
            pid = int(folder.name)
            seconds = time.clock_gettime(_clock_of(pid)) + ticks / os.sysconf("SC_CLK_TCK")
            children[int(fields[PARENT])].append((pid, seconds))

    def below(parent: int) -> float:
        return sum(seconds + below(pid) for pid, seconds in children[parent])

    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended.ru_utime + ended.ru_stime + below(os.getpid())
