"""The library's symbols, layouts and installed files are what programs expect of librdmacm.

After a deliberate change to the interface, `test_abi.py --baseline` prints a new librdmacm.abi.
"""

import json
import os
import shlex
import sys
import tempfile
import unittest
from pathlib import Path

from support.hosts import LOCAL
from support.product import build_path

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"
HEADERS = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.glob("*/*.h"))
SYMBOLS = sorted((HERE / "symbols.txt").read_text().split())
LIBRARY = build_path("lib/librdmacm.so.1")
OPTIONS = {
    option["name"]: option["value"]
    for option in json.loads(build_path("meson-info/intro-buildoptions.json").read_text())
}
CC = shlex.split(os.environ.get("TEST_CC", "cc"))
LANGUAGES = [[*CC, "-xc", "-std=gnu11"], [*CC, "-xc++", "-std=c++11"]]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def defined_names(*arguments: object) -> list[str]:
    rows = (line.split() for line in LOCAL.run(["nm", "--defined-only", *arguments]).splitlines())
    return sorted(row[2] for row in rows if len(row) == 3 and row[1] != "A")


def describe_abi() -> str:
    omitted = ["architecture", "corpus-path", "comp-dir-path", "elf-needed", "show-locs"]
    command = ["abidw", "--suppressions", HERE / "foreign.abignore", "--short-locs"]
    command += ["--exported-interfaces-only", "--drop-undefined-syms", "--no-parameter-names"]
    return LOCAL.run([*command, *(f"--no-{part}" for part in omitted), LIBRARY])


class Interface(unittest.TestCase):
    def test_the_shared_library_exports_exactly_the_versioned_names(self) -> None:
        self.assertEqual(len(SYMBOLS), 74)
        self.assertEqual(defined_names("--dynamic", LIBRARY), SYMBOLS)
        dynamic = LOCAL.run(["readelf", "--dynamic", LIBRARY])
        self.assertRegex(dynamic, r"SONAME.*\[librdmacm\.so\.1\]")
        self.assertNotRegex(dynamic, r"NEEDED.*rdmacm")

    def test_the_archive_has_no_other_global_name(self) -> None:
        names = defined_names("--extern-only", build_path("lib/librdmacm.a"))
        self.assertEqual(names, sorted(symbol.partition("@")[0] for symbol in SYMBOLS))

    def test_layouts(self) -> None:
        rows = (line.split("\t") for line in (HERE / "layouts.tsv").read_text().splitlines()[1:])
        lines = [f"#include <{header}>" for header in ["assert.h", "stddef.h", *HEADERS]]
        lines += [f'static_assert({what} == {value}, "{what}");' for what, value in rows]
        for compiler in LANGUAGES:
            command = [*compiler, f"-I{INCLUDE}", "-fsyntax-only", "-"]
            LOCAL.run(command, stdin="\n".join(lines).encode())

    def test_each_header_stands_alone(self) -> None:
        for compiler in LANGUAGES:
            for header in HEADERS:
                command = [*compiler, *WARNINGS, f"-I{INCLUDE}", "-fsyntax-only", "-"]
                LOCAL.run(command, stdin=f"#include <{header}>\n".encode() * 2)

    def test_abidiff_finds_no_change(self) -> None:
        with tempfile.NamedTemporaryFile("w") as current:
            current.write(describe_abi())
            current.flush()
            foreign = ["--suppressions", HERE / "foreign.abignore"]
            LOCAL.run(["abidiff", *foreign, HERE / "librdmacm.abi", current.name])


class Installed(unittest.TestCase):
    root: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.root = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        LOCAL.run(["meson", "install", "-C", build_path(""), "--no-rebuild", "--destdir", cls.root])

    def flags(self, *options: str) -> list[str]:
        folder = next(self.root.rglob("librdmacm.pc")).parent
        prefix = f"--define-variable=prefix={self.root}{OPTIONS['prefix']}"
        command = ["pkg-config", prefix, "--cflags", "--libs", *options, "librdmacm"]
        return LOCAL.run(command, {"PKG_CONFIG_PATH": str(folder)}).split()

    def build_and_run(self, compiler: list[str], flags: list[str]) -> str:
        """Returns the libraries that the program loads."""
        program = self.root / "user"
        sanitizers = [f"-fsanitize={OPTIONS['b_sanitize']}"] * (OPTIONS["b_sanitize"] != "none")
        source = [HERE / "user.c", "-xnone"]
        LOCAL.run([*compiler, *WARNINGS, *sanitizers, "-o", program, *source, *flags])
        folder = next(self.root.rglob("librdmacm.so.1")).parent
        env = {"LD_LIBRARY_PATH": str(folder) if OPTIONS["replace_system"] else ""}
        self.assertEqual(LOCAL.run([program], env), "RDMA_CM_EVENT_USER\n")
        return LOCAL.run(["ldd", program], env)

    def test_pkg_config_leads_to_our_library(self) -> None:
        for compiler in LANGUAGES:
            loaded = self.build_and_run(compiler, self.flags())
            self.assertIn(f"librdmacm.so.1 => {self.root}", loaded)

    def test_the_archive_links(self) -> None:
        flags = [flag.replace("-lrdmacm", "-l:librdmacm.a") for flag in self.flags()]
        loaded = self.build_and_run(LANGUAGES[0], [*flags, "-libverbs", "-lnl-3"])
        self.assertNotIn("librdmacm", loaded)

    def test_the_systems_places_are_used_only_on_request(self) -> None:
        prefix = Path(f"{self.root}{OPTIONS['prefix']}")
        for folder, name in [
            ("libdir", "librdmacm.so.1"),
            ("libdir", "librdmacm.a"),
            ("libdir", "pkgconfig/librdmacm.pc"),
            ("mandir", "man3/rdma_accept.3"),
            ("mandir", "man7/rdma_cm.7"),
            *(("includedir", header) for header in HEADERS),
        ]:
            with self.subTest(name):
                found = (prefix / OPTIONS[folder] / name).exists()
                self.assertEqual(found, OPTIONS["replace_system"])
                self.assertTrue(any(self.root.rglob(name)))

    def test_every_connection_manager_call_has_a_page(self) -> None:
        for name in (symbol.partition("@")[0] for symbol in SYMBOLS if symbol.startswith("rdma_")):
            with self.subTest(name):
                self.assertIn(f"{name}(", next(self.root.rglob(f"{name}.3")).read_text())


if __name__ == "__main__":
    if sys.argv[1:] == ["--baseline"]:
        sys.stdout.write(describe_abi())
    else:
        unittest.main()
