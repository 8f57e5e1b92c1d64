"""Debian's connection manager programs pass on our library, against ours and against Debian's."""

import os
import unittest

from support.hosts import LOCAL, PEER
from support.interop import (
    OURS,
    PAIRINGS,
    SYSTEM,
    finish_on,
    library_env,
    loaded_library,
    run_pair,
    wait_for_listener,
)
from support.product import build_path

HERE = os.environ["TEST_RDMA_ADDRESS"]
THERE = os.environ["TEST_PEER_ADDRESS"]

# Delays each command to the connection manager, for programs that race with their peer.
SLOWLY = "strace -qq -o /dev/null -e trace=write -e inject=write:delay_enter=30000"
# For programs that insist on inline data, or leave out ECE on a queue pair of their own.
LENIENTLY = "env TEST_STRICT=lenient"


class Programs(unittest.TestCase):
    def check(self, server: str, client: str, port: int, *expected: str) -> None:
        """The server runs on the second host. Each text must be in one of the outputs."""
        for libraries in PAIRINGS:
            with self.subTest(libraries):
                outputs = run_pair(libraries, server.split(), client.split(), port, PEER)
                for text in expected:
                    self.assertIn(text, "".join(outputs))


class Connections(Programs):
    def test_rping(self) -> None:
        options = "-p 7101 -C 3 -v -V"
        self.check(f"rping -s {options}", f"rping -c -a {THERE} {options}", 7101, "rdma-ping-2")

    def test_a_daemon_keeps_what_it_made_before_it_forked(self) -> None:
        for library in (SYSTEM, OURS):
            env = library_env(library) | {"ASAN_OPTIONS": "detect_leaks=0"}
            with (
                self.subTest(library),
                LOCAL.start([build_path("tests/cm/test_daemon")], env) as daemon,
            ):
                finish_on(library, daemon)

    def test_ucmatose_with_migration(self) -> None:
        options = "-p 7103 -c 3 -C 4 -t 32 -a 14 -m"
        server, client = f"ucmatose {options}", f"ucmatose -s {THERE} {options}"
        self.check(server, client, 7103, "data transfers complete", "migrating")

    def test_rdma_server_and_client(self) -> None:
        server = f"{LENIENTLY} rdma_server -p 7104"
        client = f"{LENIENTLY} rdma_client -s {THERE} -p 7104"
        self.check(server, client, 7104, "rdma_server: end 0", "rdma_client: end 0")

    def test_ib_write_bw(self) -> None:
        # Its client does not wait for the server's second listener, so the client is slowed.
        command = "ib_write_bw -R -F -p 7105 -n 20 -s 4096"
        self.check(command, f"{SLOWLY} {command} {THERE}", 7105, " 4096 ")

    def test_cmtime(self) -> None:
        """Its server never ends."""
        for server_library, client_library in PAIRINGS:
            with (
                self.subTest((server_library, client_library)),
                PEER.start(["cmtime", "-p", 7106], library_env(server_library)) as server,
            ):
                wait_for_listener(server, 7106)
                command = ["cmtime", "-s", THERE, "-p", 7106, "-c", 8]
                with LOCAL.start(command, library_env(client_library)) as client:
                    output = finish_on(client_library, client)
                self.assertRegex(output, r"disconnect +: +\d")
                self.assertNotIn("error", output)
                self.assertEqual(loaded_library(server), server_library)


class BeyondIwarp(Programs):
    """iWARP has no datagrams, and its queue pairs cannot be connected by hand."""

    def test_rping_with_its_own_qp_over_ipv6(self) -> None:
        there = os.environ["TEST_PEER_ADDRESS6"]
        options = f"-a {there} -p 7102 -C 3 -v -V -q"
        server, client = f"{LENIENTLY} rping -s {options}", f"{LENIENTLY} rping -c {options}"
        self.check(server, client, 7102, "rdma-ping-2")

    def test_udaddy(self) -> None:
        options = "-p 0x111 -C 4"
        server, client = f"udaddy {options}", f"udaddy -s {THERE} {options}"
        self.check(server, client, 7174, "data transfers complete")

    def test_mckey(self) -> None:
        """Each end sleeps for three seconds after joining, so the pairings run side by side."""
        groups = [f"239.1.2.{number}" for number in (1, 2, 3)]
        # Soft-RoCE does not join the IP group, so its packets would be dropped on the way in.
        each = f"for group in {' '.join(groups)}; do ip address %s $group/32 dev eth0 %s; done"
        PEER.run(each % ("add", "autojoin"))
        self.addCleanup(PEER.run, each % ("delete", ""))
        ends = []
        for sending in (False, True):
            for group, libraries in zip(groups, PAIRINGS, strict=True):
                host, address = (LOCAL, HERE) if sending else (PEER, THERE)
                command = ["stdbuf", "-oL", "mckey", "-m", group, "-b", address, "-C", 4]
                if sending:
                    # It destroys its QP without waiting for its sends to leave.
                    command = [*SLOWLY.split(), *command, "-s"]
                end = host.start(command, library_env(libraries[sending]))
                self.addCleanup(end.stop)
                ends.append((libraries[sending], end))
            for _, end in ends:
                end.wait_for_output("joined dgid")
        for library, end in ends:
            self.assertIn("data transfers complete", finish_on(library, end))


if __name__ == "__main__":
    unittest.main()
