"""Where the product under test is, and how to load it into a program."""

import os
from pathlib import Path


def build_path(name: str) -> Path:
    """A build output, such as "lib/librdmacm.so.1"."""
    return Path(os.environ["TEST_BUILD_DIR"], name)


def preload_env(rules: str | None = None, **more: str) -> dict[str, str]:
    """The variables to add to a program's environment to run it under the preload."""
    library = build_path("preload/librspreload.so")
    # The loader only warns of a missing library, and the program would pass on plain TCP.
    assert library.exists(), f"{library} is not built"
    env = {"LD_PRELOAD": str(library)}
    if sanitized := os.environ.get("TEST_SANITIZED_PRELOAD"):
        env["LD_PRELOAD"] = sanitized
        # Other people's programs leak at exit, and their signals are their own.
        options = "detect_leaks=0:handle_segv=0:handle_sigbus=0:handle_sigfpe=0"
        env["ASAN_OPTIONS"] = f"{os.environ.get('ASAN_OPTIONS', '')}:{options}"
    if rules is not None:
        env["RSPRELOAD_RULES"] = rules
    return env | more
