"""Runs a build's tests for scripts/test, and counts their cases.

Meson counts programs rather than cases, takes a skip for a success, and is slow to start under
emulation. So this reads Meson's list of tests and runs them itself.
"""

import argparse
import contextlib
import ctypes
import fnmatch
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .network import enter_private_network

PLACES = ("host", "verbs", "two-hosts")
PR_SET_CHILD_SUBREAPER = 36
TIMED_OUT = 124
SKIPPED = 77
SHOWN_LINES = 150
# LeakSanitizer says this in the child of a threaded process, whether or not anything leaked.
HARMLESS_NOTICE = re.compile(r"==\d+==Running thread \d+ was not suspended\..*")


@dataclass
class Test:
    name: str
    place: str
    command: list[str]
    env: dict[str, str]
    folder: str
    timeout: int
    alone: bool


def place_of(suites: set[str]) -> list[str]:
    if "two-hosts" in suites:
        suites = suites - {"verbs"}
    return [place for place in PLACES if place in suites] or ["host"]


def narrow(test: Test, case: str) -> None:
    """Makes it run one case: of unittest by a part of its name, of Check by its TCase."""
    if any(word.endswith(".py") for word in test.command):
        test.command = [*test.command, "-k", case]
    else:
        test.env = test.env | {"CK_RUN_CASE": case}


def choose(options: argparse.Namespace) -> list[Test]:
    filters = [text.partition(":")[::2] for text in options.filters]
    chosen = []
    for entry in json.loads((options.build / "meson-info/intro-tests.json").read_text()):
        suites = {suite.partition(":")[2] for suite in entry["suite"]}
        cases = [case for pattern, case in filters if fnmatch.fnmatch(entry["name"], pattern)]
        named = any(pattern == entry["name"] for pattern, _ in filters)
        if (
            (filters and not cases)
            or ("roce" in suites and options.iwarp)
            or not suites.issuperset(set(options.suite) - set(PLACES))
            or ("long" in suites and not (options.long or named or "long" in options.suite))
        ):
            continue
        for place in place_of(suites):
            if place not in (set(options.suite) & set(PLACES) or PLACES):
                continue
            test = Test(
                name=entry["name"],
                place=place,
                command=entry["cmd"],
                env=entry["env"],
                folder=entry["workdir"] or str(options.build),
                timeout=max(entry["timeout"], 0) * options.patience,
                alone=place != "host" or not entry["is_parallel"],
            )
            if cases and cases[0]:
                narrow(test, cases[0])
            chosen.append(test)
    return chosen


def end_descendants() -> None:
    """Orphans come to us, so killing our children until there are none leaves nothing."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for stat in Path("/proc").glob("[0-9]*/stat"):
                with contextlib.suppress(OSError):
                    if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                        os.kill(int(stat.parent.name), signal.SIGKILL)
            time.sleep(0.01)


def sanitizer_settings(reports: str) -> dict[str, str]:
    """Reports go to files, so that one from a child whose status nobody reads still counts."""
    return {
        # With a signal stack of its own, ASan trips over its own poison when a thread is cancelled.
        "ASAN_OPTIONS": f"log_path={reports}/asan:use_sigaltstack=0",
        "UBSAN_OPTIONS": f"log_path={reports}/ubsan:halt_on_error=1:print_stacktrace=1",
        "TSAN_OPTIONS": f"log_path={reports}/tsan:second_deadlock_stack=1",
    }


def supervise(test: Test, log: Path) -> int:
    """Runs in a process of its own, which outlives everything that the test starts."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if test.place == "host" and enter_private_network():
        test.env["TEST_PRIVATE_NETWORK"] = "1"
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with log.open("w") as output, tempfile.TemporaryDirectory() as reports:
        os.chmod(reports, 0o1777)
        env = os.environ | test.env
        for name, settings in sanitizer_settings(reports).items():
            env[name] = f"{settings}:{env.get(name, '')}".rstrip(":")
        try:
            signal.alarm(test.timeout)
            child = subprocess.Popen(
                test.command,
                cwd=test.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            while (ended := os.wait())[0] != child.pid:
                pass
            signal.alarm(0)
            status = os.waitstatus_to_exitcode(ended[1])
        except KeyboardInterrupt:
            status = TIMED_OUT
        end_descendants()
        for report in Path(reports).iterdir():
            text = report.read_text(errors="replace")
            output.write(text)
            if HARMLESS_NOTICE.sub("", text).strip():
                status = status or 1
    return status if status >= 0 else 128 - status


def count_cases(output: str, status: int) -> tuple[int, int, int]:
    """Passed, failed and skipped, from Check's or unittest's summary. Other tests are one case."""
    total = failed = skipped = 0
    summaries = re.findall(r"^Ran (\d+) tests? in .*\n\n(.*)", output, re.MULTILINE)
    for ran, verdict in summaries[-1:]:
        numbers = {name: int(number) for name, number in re.findall(r"(\w[\w ]*)=(\d+)", verdict)}
        total = int(ran)
        failed = sum(numbers.get(name, 0) for name in ("failures", "errors", "expected failures"))
        skipped = numbers.get("skipped", 0)
    if not summaries:
        for counts in re.findall(r"%: Checks: (\d+), Failures: (\d+), Errors: (\d+)", output):
            total += int(counts[0])
            failed += int(counts[1]) + int(counts[2])
    if not total:
        if status == SKIPPED:
            return 0, 0, 1
        return (0, 1, 0) if status or summaries else (1, 0, 0)
    return max(total - failed - skipped, 0), max(failed, int(status != 0)), skipped


def report(test: Test, log: Path, status: int, seconds: float) -> tuple[int, int]:
    """Prints the verdict. A skipped case has proved nothing, and counts as failed."""
    output = log.read_text(errors="replace")
    passed, failed, skipped = count_cases(output, status)
    notes = [f"{passed} ok"]
    notes += [f"{failed} not ok"] * bool(failed) + [f"{skipped} skipped"] * bool(skipped)
    notes += ["out of time" if status == TIMED_OUT else f"status {status}"] * bool(status)
    verdict = "FAIL" if failed or skipped else "ok"
    print(f"{verdict:4} {test.place:9} {test.name:32} {seconds:6.1f} s  {', '.join(notes)}")
    if failed or skipped:
        for line in output.splitlines()[-SHOWN_LINES:]:
            print(f"     | {line}")
    sys.stdout.flush()
    return passed, failed + skipped


def run_all(tests: list[Test], logs: Path) -> None:
    """Appends each test's counts to the file `counts` among the logs."""
    running: dict[int, tuple[Test, Path, float]] = {}

    def collect(leave: int) -> None:
        while len(running) > leave:
            pid, status = os.wait()
            test, log, start = running.pop(pid)
            counts = report(test, log, os.waitstatus_to_exitcode(status), time.monotonic() - start)
            with (logs / "counts").open("a") as file:
                print(*counts, file=file)

    for test in sorted(tests, key=lambda test: (PLACES.index(test.place), test.alone)):
        collect(0 if test.alone else len(os.sched_getaffinity(0)) - 1)
        log = logs / re.sub(r"[^\w.-]", "-", f"{test.place}-{test.name}.log")
        pid = os.fork()
        if pid == 0:
            try:
                os._exit(supervise(test, log))
            except OSError as error:
                log.write_text(f"{error}\n")
                os._exit(1)
        running[pid] = test, log, time.monotonic()
        if test.alone:
            collect(0)
    collect(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("filters", nargs="*", metavar="NAME[:CASE]")
    parser.add_argument("--suite", action="append", default=[])
    parser.add_argument("--place", action="append", choices=PLACES)
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--iwarp", action="store_true", help="leaves out suite roce")
    parser.add_argument("--patience", type=int, default=1, help="multiplies the time limits")
    parser.add_argument("--logs", type=Path, help="without it, the tests are only listed")
    options = parser.parse_intermixed_args()
    tests = [test for test in choose(options) if test.place in (options.place or PLACES)]
    if options.logs:
        run_all(tests, options.logs)
    else:
        for test in tests:
            print(test.place, test.name)


if __name__ == "__main__":
    main()
