"""The preload beside other libraries, and in a program that has no socket.

Arguments: librdmacm, a library with static TLS, and interposers of read() and of poll().
"""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest

RDMACM, STATIC_TLS, WRAPS_READ, WRAPS_POLL = map(os.path.abspath, sys.argv[1:])
PRELOAD = os.environ["TEST_PRELOAD"]

# Prints whether the connection left TCP, and whether every call reached the interposer.
EXCHANGE = """
import ctypes, os, select, socket, struct, sys, time
listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
server = listener.accept()[0]
calls = ctypes.c_long.in_dll(ctypes.CDLL(None), "interposed_calls")
waiter = select.poll()
waiter.register(server, select.POLLIN)
def on_tcp():
    return struct.unpack_from("Q", server.getsockopt(6, socket.TCP_INFO, 256), 128)[0]
deadline, on_lane, rounds = time.monotonic() + float(sys.argv[1]), False, 0
while not on_lane and time.monotonic() < deadline:
    before, rounds = on_tcp(), rounds + 1
    for source, sink in (client, server), (server, client):
        source.send(b"a")
        assert sink is client or waiter.poll()
        assert os.read(sink.fileno(), 1) == b"a"
    on_lane = on_tcp() == before
print(on_lane, calls.value >= 2 * rounds)
"""

LOAD_LATE = """
import ctypes, shutil, sys
for number in range(10000):
    try:
        ctypes.CDLL(shutil.copy(sys.argv[1], f"{sys.argv[2]}/{number}.so"))
    except OSError as error:
        print("static TLS" in str(error), ctypes.CDLL(sys.argv[3]).rclose(-1))
        break
"""


def output(*command, preload=""):
    env = {**os.environ, "LD_PRELOAD": preload, "RSPRELOAD_RULES": "auto any *:*"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


class Neighbours(unittest.TestCase):
    def test_an_interposer_of_data_calls_is_never_bypassed(self):
        said = output(sys.executable, "-c", EXCHANGE, "0.5", preload=f"{PRELOAD} {WRAPS_READ}")
        self.assertEqual(said, "False True\n")

    def test_another_interposer_costs_no_lane(self):
        said = output(sys.executable, "-c", EXCHANGE, "30", preload=f"{PRELOAD} {WRAPS_POLL}")
        self.assertEqual(said.split()[0], "True")

    def test_a_small_program_can_still_lock_its_memory(self):
        """The default limit is 8 MiB, and counts every mapped page."""

        def pages(preload):
            return int(output(shutil.which("cat"), "/proc/self/statm", preload=preload).split()[0])

        self.assertLess((pages(PRELOAD) - pages("")) * os.sysconf("SC_PAGE_SIZE"), 3 << 20)

    def test_librdmacm_loads_when_static_tls_is_used_up(self):
        with tempfile.TemporaryDirectory() as folder:
            said = output(sys.executable, "-c", LOAD_LATE, STATIC_TLS, folder, RDMACM)
        self.assertEqual(said, "True -1\n")


unittest.main(argv=sys.argv[:1])
