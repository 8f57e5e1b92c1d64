"""The preload defines libc's names and no others, and its own code never calls them.

Arguments: the preload, then the archives that it is made from.
"""

import re
import subprocess
import sys
import unittest
from pathlib import Path

PRELOAD, *ARCHIVES = sys.argv[1:]

# libc has had these only since some version from 2.34 to 2.39.
NEWER = {"_Fork", "close_range", "closefrom", "epoll_pwait2", "execveat"}
NEWER |= {"dlmopen", "dlopen", "pidfd_getfd", "pidfd_spawn", "pidfd_spawnp"}
# The guard switches asynchronous cancellation off through the wrapper, which lets it pass.
# The mask is changed around the start of a thread, and a clone() that shares memory passes too.
# The wrapper of a jump only looks at the mask that it restores.
MEANT = {"pthread_setcanceltype", "pthread_sigmask", "__clone", "dlopen", "siglongjmp"}


def symbols(*arguments):
    listing = subprocess.run(["nm", "-P", *arguments], capture_output=True, text=True, check=True)
    lines = [line.split() for line in listing.stdout.splitlines()]
    return {words[0].partition("@")[0] for words in lines if len(words) > 1}


def libc():
    return re.search(r"/\S*/libc[.-][^/\s]*$", Path("/proc/self/maps").read_text(), re.M)[0]


class Symbols(unittest.TestCase):
    exported = symbols("-D", "--defined-only", PRELOAD)

    def test_only_libcs_names_are_exported(self):
        self.assertIn("read", self.exported)
        self.assertEqual(self.exported - symbols("-D", "--defined-only", libc()) - NEWER, set())

    def test_our_own_code_calls_no_wrapper(self):
        self.assertTrue(ARCHIVES)
        for archive in ARCHIVES:
            with self.subTest(archive):
                wanted = symbols("--undefined-only", archive)
                self.assertIn("mmap64" if "mmap64" in wanted else "mmap", wanted)
                self.assertEqual(wanted & self.exported - MEANT, set())


unittest.main(argv=sys.argv[:1])
