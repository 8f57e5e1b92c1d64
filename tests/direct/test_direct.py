"""The preload's direct mode: with itself, with plain TCP, with rsocket programs and upstream."""

import glob
import os
import re
import signal
import socket
import sys
import tempfile
import unittest
from pathlib import Path

from support import LOCAL, PEER, build_path, free_port, preload_env, rdma_packets, wait_until
from support.interop import OURS, finish_on, library_env, listens_on_shared_memory

BYTES = 60_000
# No RoCE packet carries more.
LARGEST_PACKET = 4096
STYLES = ["blocking", "poll", "epoll"]
PLAIN = {}
IS_IWARP = os.environ.get("TEST_RDMA_KIND") == "siw"


def direct(options="", **more):
    return preload_env(f"direct any *:* {options}", **more)


def paths(output):
    return re.findall(r"(?m)^(tcp|rsocket) ", output)


class Direct(unittest.TestCase):
    host = LOCAL
    address = "127.0.0.1"

    def setUp(self):
        self.port = free_port()

    def command(self, role, style, count, address=None):
        program = build_path("tests/direct/echo")
        return [program, role, style, address or self.address, self.port, count]

    def serve(self, env, style="blocking", clients=1, address=None):
        self.port = free_port()
        command = self.command("serve", style, clients, address)
        server = self.enterContext(self.host.start(command, env))
        server.wait_for_output("listening")
        return server

    def call(self, env, style="blocking", address=None):
        return LOCAL.run(self.command("call", style, BYTES, address), env, timeout=60)

    def exchange(self, server_env, client_env, path, style="blocking"):
        server = self.serve(server_env, style)
        client_output = self.call(client_env, style)
        server_output = server.finish(60)
        self.assertEqual(paths(server_output + client_output), [path, path])
        own, peer = re.search(r"own=(\d+) peer=(\d+)", client_output).groups()
        self.assertIn(f"own={peer} peer={own} ", server_output)
        return server_output, client_output


class SharedMemory(Direct):
    def test_two_direct_ends_leave_tcp(self):
        for self.address in ("127.0.0.1", "::1"):
            for style in STYLES:
                with self.subTest(address=self.address, style=style):
                    self.exchange(direct(), direct(), "rsocket", style)

    def test_queues_are_counted_as_on_tcp(self):
        self.exchange(PLAIN, PLAIN, "tcp", "counting")
        self.exchange(direct(), direct(), "rsocket", "counting")

    def test_a_listener_takes_both_kinds_of_client(self):
        for style in STYLES:
            with self.subTest(style):
                server = self.serve(direct(), style, 4, "::")
                for env in (PLAIN, direct(), direct(), PLAIN):
                    self.call(env)
                self.assertEqual(paths(server.finish()), ["tcp", "rsocket", "rsocket", "tcp"])

    def test_a_refused_connect_falls_back(self):
        for style in STYLES:
            with self.subTest(style):
                self.exchange(PLAIN, direct(), "tcp", style)

    def silent_rsocket_listener(self):
        listener = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(f"\0rsocket/{self.port}/::ffff:127.0.0.1")
        listener.listen()
        listener.settimeout(0)
        return listener

    def test_an_unanswered_connect_falls_back_after_its_timeout(self):
        for style in STYLES:
            with self.subTest(style):
                server = self.serve(PLAIN)
                listener = self.silent_rsocket_listener()
                self.assertEqual(paths(self.call(direct("timeout=50ms"), style)), ["tcp"])
                listener.accept()[0].close()
                server.finish()

    def test_with_nobody_there_tcp_refuses(self):
        for waits in (False, True):
            if waits:
                self.silent_rsocket_listener()
            for style in STYLES:
                with (
                    self.subTest(style, waits=waits),
                    LOCAL.start(self.command("call", style, 1), direct("timeout=20ms")) as client,
                ):
                    self.assertEqual(client.wait(20), 1)
                    self.assertIn("connect: Connection refused", client.errors)

    def test_a_listener_obeys_its_rule_for_each_client(self):
        server = self.serve(preload_env("direct listen 127.0.0.2:*"), clients=2, address="0.0.0.0")
        for address in ("127.0.0.1", "127.0.0.2"):
            self.call(direct(), address=address)
        self.assertEqual(paths(server.finish()), ["tcp", "rsocket"])

    def test_via_verbs_never_uses_shared_memory(self):
        self.exchange(direct(), direct("via=verbs timeout=100ms"), "tcp")

    def test_a_worker_takes_over_its_masters_listener(self):
        server = self.serve(direct(), "prefork", 2)
        for env in (direct(), PLAIN):
            self.call(env)
        self.assertEqual(paths(server.finish()), ["rsocket", "tcp"])

    def test_workers_that_race_for_tcp_clients_still_hear_rsocket_clients(self):
        env = preload_env("direct listen *:*; direct connect 127.0.0.1:*")
        for kind in ("processes", "threads"):
            with self.subTest(kind):
                command = [sys.executable, Path(__file__).with_name("workers.py"), kind]
                self.assertEqual(int(LOCAL.run(command, env)), 1000)

    def test_a_bad_address_is_efault(self):
        for env, path in ((PLAIN, "tcp"), (preload_env(), "tcp"), (direct(), "rsocket")):
            self.exchange(env, env, path, "misaddressing")

    def test_upstreams_variables(self):
        env = direct(RS_SQ_SIZE="40", RS_RQ_SIZE="50", RS_INLINE="12", RDMAV_FORK_SAFE="1")
        for output in self.exchange(env, env, "rsocket"):
            self.assertIn("sizes=40,50,12", output)
        env = direct(RS_SQ_SIZE="-1", RS_RQ_SIZE="many", RS_INLINE="0")
        self.assertIn("sizes=384,384,220", self.exchange(env, env, "rsocket")[0])

    def test_upstreams_configuration(self):
        config = Path(self.enterContext(tempfile.TemporaryDirectory()), "preload_config")
        env = preload_env(RSPRELOAD_CONFIG=str(config))
        config.write_text("echo inet stream tcp\n")
        self.exchange(env, env, "rsocket")
        self.assertFalse(self.datagrams_have_headers(env))
        config.write_text("echo inet dgram udp\n")
        self.exchange(env, env, "tcp")
        self.assertTrue(self.datagrams_have_headers(env))
        for each in (PLAIN, env):
            self.serve(each, "datagram")
            self.call(each, "datagram")
            self.call(each, "faulting")

    def datagrams_have_headers(self, env):
        with socket.socket(type=socket.SOCK_DGRAM) as plain:
            plain.bind((self.address, self.port))
            plain.settimeout(20)
            with LOCAL.start(self.command("call", "datagram", 1), env):
                return plain.recv(2048).startswith(b"UUUU\x04")

    def test_an_rsocket_program_is_a_peer(self):
        command = ["rstream", "-T", "verify", "-S", 5000, "-C", 10, "-p", self.port]
        with LOCAL.start([*command, "-T", "sockets", "-b", self.address], direct()) as server:
            wait_until(lambda: listens_on_shared_memory(self.port), "a listener")
            with LOCAL.start([*command, "-s", self.address], library_env(OURS)) as client:
                self.assertIn("custom", finish_on(OURS, client))
            server.finish()

    def test_status_shows_the_connection(self):
        server = self.serve(direct())
        with LOCAL.start(self.command("call", "blocking", 1 << 40), direct()) as client:

            def connections():
                command = [build_path("preload/command/rspreload"), "status", "--json", server.pid]
                return re.findall(r'"transport": ?"(\w+)"', LOCAL.run(command))

            self.assertEqual(wait_until(connections, "a connection"), ["shm"])
            # An earlier reset would fail its getpeername(), and with another error.
            server.wait_for_output("rsocket own=")
            client.send_signal(signal.SIGKILL)
        self.assertEqual(server.wait(), 1)
        self.assertIn("Connection reset by peer", server.errors)


class TwoHosts(Direct):
    """The servers are on the second host."""

    host = PEER

    def setUp(self):
        super().setUp()
        self.address = os.environ["TEST_PEER_ADDRESS"]
        self.usual = direct("timeout=30s")
        self.ours = direct("timeout=30s handshake=mpa") if IS_IWARP else self.usual
        library = glob.glob("/usr/lib/*-gnu/rsocket/librspreload.so.1")[0]
        runtime = os.environ.get("TEST_SANITIZER_RUNTIME", "")
        self.upstream = {"LD_PRELOAD": f"{runtime} {library}".strip()}

    def carried_by_verbs(self, server_env, client_env, style, total=BYTES):
        """For a connection that is on TCP at first."""
        before = rdma_packets()
        server = self.serve(server_env, style)
        LOCAL.run(self.command("call", style, total), client_env, timeout=60)
        server.finish(60)
        return rdma_packets() - before > total // LARGEST_PACKET


class Verbs(TwoHosts):
    def exchange_over_verbs(self, server_env, client_env, style="blocking"):
        before = rdma_packets()
        self.exchange(server_env, client_env, "rsocket", style)
        self.assertGreater(rdma_packets() - before, 2 * BYTES // LARGEST_PACKET)

    def test_two_direct_ends(self):
        self.exchange_over_verbs(self.ours, self.ours)
        self.address = os.environ["TEST_PEER_ADDRESS6"]
        self.exchange_over_verbs(self.ours, self.ours | {"RDMAV_FORK_SAFE": "1"}, "epoll")

    def test_upstream_as_the_server(self):
        self.exchange_over_verbs(self.upstream, self.ours)

    def test_upstream_as_the_client(self):
        self.exchange_over_verbs(self.ours, self.upstream)

    def test_a_refused_connect_falls_back(self):
        for style in ("blocking", "epoll"):
            with self.subTest(style):
                self.exchange(PLAIN, self.usual, "tcp", style)

    def test_a_listener_outlives_a_fork_and_a_change_of_user(self):
        for style in ("prefork", "setuid"):
            with self.subTest(style):
                server = self.serve(self.ours, style)
                self.call(self.ours)
                self.assertEqual(paths(server.finish()), ["rsocket"])

    def test_a_listener_takes_tcp_clients(self):
        self.exchange(self.usual, PLAIN, "tcp")

    def test_an_rsocket_client_is_served_or_reset(self):
        """iWARP brings it to the TCP listener, whose program must not read its request."""
        server = self.serve(self.usual)
        with LOCAL.start(self.command("call", "blocking", BYTES), self.upstream):
            self.assertEqual(server.wait(), int(IS_IWARP))
        self.assertEqual("Connection reset" in server.errors, IS_IWARP)


class Usual(TwoHosts):
    def test_two_direct_ends_leave_tcp_with_no_option(self):
        for style in ("blocking", "epoll"):
            with self.subTest(style):
                self.assertTrue(self.carried_by_verbs(self.usual, self.usual, style, 8 * BYTES))


class Fork(TwoHosts):
    def setUp(self):
        super().setUp()
        self.ours = direct("timeout=30s handshake=fork")
        self.upstream |= {"RDMAV_FORK_SAFE": "1"}

    def test_with_itself(self):
        for style in (*STYLES, "forking"):
            with self.subTest(style):
                self.assertTrue(self.carried_by_verbs(self.ours, self.ours, style))

    def test_with_upstream(self):
        for ends in ((self.ours, self.upstream), (self.upstream, self.ours)):
            for style in ("blocking", "forking"):
                with self.subTest(style, server_is_ours=ends[0] is self.ours):
                    self.assertTrue(self.carried_by_verbs(*ends, style))

    def test_with_many_clients_at_once(self):
        server = self.serve(self.ours, "forking", 4)
        command = self.command("call", "blocking", BYTES)
        for client in [self.enterContext(LOCAL.start(command, self.ours)) for _ in range(4)]:
            client.finish()
        server.finish()

    def test_with_a_client_that_speaks_first_on_tcp(self):
        server = self.serve(self.ours)
        server.send_signal(signal.SIGSTOP)
        with socket.create_connection((self.address, self.port), 30) as client:
            client.sendall(b"hello")
            server.send_signal(signal.SIGCONT)
            self.assertEqual(client.recv(100), b"hello")
        server.finish()

    def test_with_a_server_that_speaks_first_on_tcp(self):
        with socket.create_server((os.environ["TEST_RDMA_ADDRESS"], 0)) as listener:
            place = "{}:{}".format(*listener.getsockname())
            with PEER.start(["socat", "-u", f"TCP:{place}", "-"], self.ours) as client:
                with listener.accept()[0] as accepted:
                    accepted.sendall(b"\0\0hello")
                self.assertEqual(client.finish(), "\0\0hello")


if __name__ == "__main__":
    unittest.main()
