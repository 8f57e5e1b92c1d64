"""Holds the examples and the manual to the code."""

import re
import subprocess
import unittest
from pathlib import Path

from command.harness import CommandTest

ROOT = Path(__file__).parents[2]
MAN_PAGES = sorted(ROOT.glob("docs/man/*.[1-8]"))
PAGES = [*ROOT.glob("README*"), *ROOT.glob("docs/**/*.md"), *MAN_PAGES]

# A rule alone on a line, perhaps commented out; or in quotes, in a command or a sentence.
ON_A_LINE = re.compile(r"^#?\s*((?:auto|direct|tcp)\s+\w+\s+\S*:\S.*)$", re.MULTILINE)
IN_QUOTES = re.compile(r"""(['"`])((?:auto|direct|tcp)\s+\w+\s+\S*:\S.*?)\1""")


def text_of(path):
    return path.read_text().replace(r"\-", "-").replace(r"\(aq", "'")


class Manual(CommandTest):
    def test_every_example_rule_parses(self):
        self.rspreload("keygen", "key")
        seen = 0
        for path in [*ROOT.glob("conf/*.conf"), *PAGES]:
            text = text_of(path)
            for rule in ON_A_LINE.findall(text) + [rule for _, rule in IN_QUOTES.findall(text)]:
                # An example counts on keys that this machine need not have.
                keyed = re.sub(r" key=[^\s;]+", "", rule.partition("#")[0])
                keyed = re.sub(r"(auto\s+\w+\s+[^\s;]+)", r"\1 key=key", keyed)
                with self.subTest(path=path.name, rule=rule):
                    self.assertEqual(self.rspreload("check", RSPRELOAD_RULES=keyed)[1], "")
                seen += 1
        self.assertGreater(seen, 20)

    def test_example_files_are_sound_as_they_stand(self):
        paths = list(ROOT.glob("conf/*.conf"))
        self.assertTrue(paths)
        for path in paths:
            self.assertEqual(self.rspreload("check", str(path))[1], "")

    def test_every_reason_is_explained(self):
        names = re.findall(r'X\(\w+, "([a-z-]+)"', text_of(ROOT / "preload/core/status/reason.h"))
        page = text_of(ROOT / "docs/troubleshooting.md")
        explained = re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)
        self.assertCountEqual(names, ["none", *explained])

    def test_every_option_is_in_the_man_page(self):
        page = text_of(ROOT / "docs/man/rspreload.1")
        commands = re.findall(r"^  (\w+) ", self.rspreload("--help")[0], re.MULTILINE)
        self.assertEqual(commands, re.findall(r"^\.SS (\w+)", page, re.MULTILINE))
        for command in commands:
            for option in re.findall(r"--\w+", self.rspreload(command, "--help")[0]):
                self.assertIn(option, page)

    def test_man_pages_render_without_warnings(self):
        command = ["groff", "-t", "-man", "-Tutf8", "-ww", "-z", *MAN_PAGES]
        done = subprocess.run(command, cwd=ROOT / "docs", capture_output=True, check=True)
        self.assertEqual(done.stderr, b"")


if __name__ == "__main__":
    unittest.main()
