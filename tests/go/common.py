"""What the tests and the benchmarks of Go programs share."""

from support import build_path

RSPRELOAD = build_path("preload/command/rspreload")
RUN_GO: list[object] = [RSPRELOAD, "run", "--go", "--"]
DYNAMIC, STATIC = (build_path(f"tests/go/peer-{kind}") for kind in ("dynamic", "static"))
