"""Debian's rsocket programs on our library, by both transports, and against Debian's library."""

import os
import random
import tempfile
import unittest
from pathlib import Path

from support import LOCAL, PEER, build_path, free_port, loopback_bytes, rdma_packets, wait_until
from support.interop import (
    OURS,
    PAIRINGS,
    SYSTEM,
    finish_on,
    library_env,
    listens_on_shared_memory,
    loaded_library,
    run_pair,
    wait_for_listener,
)

SIZE, COUNT = 20000, 20
TRANSFER = ["-S", SIZE, "-C", COUNT, "-I", 2]
# No RoCE packet carries more.
LARGEST_PACKET = 4096
MIXED_RUNS = int(os.environ.get("TEST_MIXED_RUNS", "2"))
MODES = ["blocking", "nonblocking", "async"]


def wait_for_text(server, host, path, text):
    wait_until(lambda: text in host.read(path) or server.status is not None, f"{text} in {path}")


class Programs(unittest.TestCase):
    def check_report(self, server, client, name="custom"):
        """The programs print their errors, but do not always fail."""
        self.assertRegex(client, rf"(?m)^{name} .* [\d.]+s ")
        self.assertNotRegex(server + client, "failed|rror")

    def folder_with_file(self, parent=None):
        folder = tempfile.TemporaryDirectory(dir=parent)
        self.addCleanup(folder.cleanup)
        source = Path(folder.name, "source")
        source.write_bytes(random.Random(1).randbytes(300_000))
        return source, Path(folder.name, "copy")

    def play_udpong(self, host, address, port, mode):
        with host.start(
            ["udpong", "-b", address, "-p", port, "-T", mode], library_env(OURS)
        ) as server:
            wait_for_text(server, host, "/proc/net/udp", f":{port:04X} ")
            command = ["udpong", "-s", address, "-p", port, "-S", 1000, "-C", 200, "-T", "echo"]
            env = library_env(OURS)
            patience = build_path("tests/rsocket/libpatient_poll.so")
            env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} {patience}"
            with LOCAL.start([*command, "-T", mode], env) as client:
                self.check_report("", finish_on(OURS, client))
            self.assertEqual(loaded_library(server), OURS)


class SharedMemory(Programs):
    def start_server(self, command, port):
        server = self.enterContext(LOCAL.start([*command, "-p", port], library_env(OURS)))
        wait_until(
            lambda: listens_on_shared_memory(port) or server.status is not None, "a listener"
        )
        return server

    def run_stream(self, command):
        port = free_port()
        server = self.start_server(command, port)
        before = loopback_bytes()
        with LOCAL.start([*command, "-p", port, "-s", "127.0.0.1"], library_env(OURS)) as client:
            output = finish_on(OURS, client)
        self.check_report(finish_on(OURS, server), output)
        if "TEST_PRIVATE_NETWORK" in os.environ:
            self.assertEqual(loopback_bytes(), before)

    def test_rstream(self):
        for mode in MODES:
            with self.subTest(mode):
                self.run_stream(["rstream", "-T", "verify", "-T", mode, *TRANSFER])

    def test_riostream(self):
        for mode in MODES:
            with self.subTest(mode):
                self.run_stream(["riostream", "-T", "verify", "-T", mode, *TRANSFER])

    def test_rcopy(self):
        source, copy = self.folder_with_file()
        port = free_port()
        self.start_server(["rcopy"], port)
        with LOCAL.start(
            ["rcopy", source, f"127.0.0.1:{copy}", "-p", port], library_env(OURS)
        ) as client:
            finish_on(OURS, client)
        self.assertEqual(copy.read_bytes(), source.read_bytes())

    def test_udpong(self):
        self.play_udpong(LOCAL, "127.0.0.1", free_port(), "async")


class Verbs(Programs):
    """The servers are on the second host."""

    def setUp(self):
        self.address = os.environ["TEST_PEER_ADDRESS"]

    def leave_server_waiting(self, libraries, server_command, client_command, port):
        """The server expects more rounds than the client plays, and so does not close first."""
        with PEER.start([*server_command, "-I", 1000], library_env(libraries[0])) as server:
            wait_for_listener(server, port)
            with LOCAL.start(client_command, library_env(libraries[1])) as client:
                self.check_report("", finish_on(libraries[1], client))
            self.assertEqual(loaded_library(server), libraries[0])

    def run_stream(self, libraries, command, transfer=("-T", "verify", *TRANSFER)):
        port = free_port()
        command = [*command, *transfer, "-p", port]
        server, client = [*command, "-b", self.address], [*command, "-s", self.address]
        before = rdma_packets()
        if libraries[0] == SYSTEM and os.environ.get("TEST_RDMA_KIND") == "siw":
            # Even towards its own library, that server loses its last bytes if it closes first,
            # and siw may fail a connect to it unless it blocks.
            server = ["blocking" if word in MODES else word for word in server]
            self.leave_server_waiting(libraries, server, client, port)
        else:
            self.check_report(*run_pair(libraries, server, client, port, PEER))
        self.assertGreater(rdma_packets() - before, 2 * SIZE * COUNT // LARGEST_PACKET)

    def test_rstream(self):
        for libraries in PAIRINGS:
            for mode in MODES:
                if (libraries[1], mode) != (SYSTEM, "async"):
                    with self.subTest(libraries=libraries, mode=mode):
                        self.run_stream(libraries, ["rstream", "-T", mode])

    def test_rstream_polling_on_the_system_library(self):
        """It gives up at POLLHUP, which that library reports while the last bytes are unread."""
        port = free_port()
        command = ["rstream", "-T", "async", "-T", "verify", *TRANSFER, "-p", port]
        ends = [*command, "-b", self.address], [*command, "-s", self.address]
        self.leave_server_waiting((OURS, SYSTEM), *ends, port)

    def test_riostream(self):
        for libraries in PAIRINGS:
            with self.subTest(libraries):
                self.run_stream(libraries, ["riostream", "-T", "blocking"])

    def test_riostream_reuses_its_buffer_at_once(self):
        """Its writes do not wait, and it sets a mark in the buffer between two of them."""
        for run in range(MIXED_RUNS):
            with self.subTest(run):
                transfer = ["-S", 70000, "-C", 10, "-I", 5]
                self.run_stream(PAIRINGS[1 + run % 2], ["riostream"], transfer)

    def test_rcopy(self):
        source, _ = self.folder_with_file()
        for server_library, client_library in PAIRINGS:
            port = free_port()
            copy = f"/tmp/rcopy-{port}"
            with (
                self.subTest(server=server_library, client=client_library),
                PEER.start(["rcopy", "-p", port], library_env(server_library)) as server,
            ):
                wait_for_listener(server, port)
                command = ["rcopy", source, f"{self.address}:{copy}", "-p", port]
                with LOCAL.start(command, library_env(client_library)) as client:
                    finish_on(client_library, client)
                self.assertEqual(loaded_library(server), server_library)
                PEER.run(f"cmp - {copy} && rm {copy}", stdin=source.read_bytes())

    def test_udpong(self):
        before = rdma_packets()
        self.play_udpong(PEER, self.address, free_port(), "async")
        # iWARP has no datagrams, so there they stay on UDP.
        self.assertEqual(rdma_packets() - before > 100, os.environ.get("TEST_RDMA_KIND") != "siw")


if __name__ == "__main__":
    unittest.main()
