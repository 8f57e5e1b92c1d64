"""A folder includes only itself and the folders below it."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]

# From the top down. Folders on one line may not include each other.
LAYERS = [
    ["preload/libc"],
    ["preload/direct"],
    ["preload/stream"],
    ["preload/lease"],
    ["preload/peer"],
    ["preload/command"],
    ["preload/go"],
    ["preload/core"],
    ["lib/rsocket/calls"],
    ["lib/rsocket", "lib/rsocket/datagram"],
    ["lib/rsocket/common"],
    ["lib/transport/shm", "lib/transport/verbs"],
    ["lib/transport"],
    ["lib/wait", "lib/cm"],
    ["lib/base"],
    ["preload/loader"],
]
DEPTHS = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}


def folder_of(path):
    folders = [folder for folder in DEPTHS if path.is_relative_to(ROOT / folder)]
    return max(folders, key=len)


def may_include(folder, other):
    return other == folder or (DEPTHS[other] > DEPTHS[folder] and other != "preload/command")


class Layers(unittest.TestCase):
    def test_includes_point_down(self):
        sources = [*ROOT.glob("lib/**/*.[ch]"), *ROOT.glob("preload/**/*.[ch]")]
        self.assertTrue(sources)
        upward = []
        for source in sources:
            for name in re.findall(r'^#include "(.*)"', source.read_text(), re.MULTILINE):
                [header] = [top / name for top in ROOT.iterdir() if (top / name).is_file()]
                if not may_include(folder_of(source), folder_of(header)):
                    upward.append(f"{source.relative_to(ROOT)} includes {name}")
        self.assertEqual(upward, [])


if __name__ == "__main__":
    unittest.main()
