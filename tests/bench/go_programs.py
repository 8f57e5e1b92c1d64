"""Go programs under `rspreload run --go`, against the same programs alone."""

import functools
import statistics

from go.common import DYNAMIC, RUN_GO, STATIC
from support import LOCAL, free_port

from .contest import OURS, Contest, Fact, Sample
from .one_host import TCP, OneHost

PROGRAMS = {"dynamic": DYNAMIC, "static": STATIC}
# By name: the title, the server's and the client's modes, the unit and the target.
WORK = {
    "ping": ("Go, one client", "server", "ping", "round trips/s", 2),
    "http": ("Go's net/http, one client", "http-server", "http-client", "requests/s", 1.5),
}


class GoPrograms:
    def __init__(self, host: OneHost) -> None:
        self.host = host

    def rate(self, program: object, server: str, client: str, over: str) -> Sample:
        port = free_port()
        command, where = [*(RUN_GO if over == OURS else []), program], ["127.0.0.1", port]
        with self.host.serving(over, port, [*command, server, *where]):
            report, costs = self.host.run_client(
                over, [*command, client, *where, self.host.seconds]
            )
        count, seconds = map(float, report.split())
        return Sample(count / seconds, count, costs)

    def contests(self) -> list[Contest]:
        return [
            Contest(
                f"go-{name}-{kind}",
                f"{title}, {kind}",
                unit,
                [TCP, OURS],
                functools.partial(self.rate, program, server, client),
                target,
            )
            for name, (title, server, client, unit, target) in WORK.items()
            for kind, program in PROGRAMS.items()
            if program.exists()
        ]

    def other_calls(self, rounds: int) -> list[Fact]:
        def nanoseconds(*command: object) -> float:
            count, seconds = map(float, LOCAL.run([*command, "other-calls", 0.3]).split())
            return seconds / count * 1e9

        return [
            Fact(
                f"Go, {kind}: read() on a descriptor that is not ours",
                statistics.median(
                    nanoseconds(*RUN_GO, program) - nanoseconds(program) for _ in range(rounds)
                ),
                "ns more",
                at_most=100,
            )
            for kind, program in PROGRAMS.items()
            if program.exists()
        ]
