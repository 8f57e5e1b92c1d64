"""Other users of the host. It needs root, to be two users."""

import contextlib
import ctypes
import errno
import itertools
import os
import socket
import struct
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults import shm_peer as shm
from faults.workload import Streams, finish
from support import LOCAL, build_path, free_port, preload_env, wait_until

STRANGER = 54321
PRIVILEGED_PORT = 713
GENTLE = 3000
MOST_CONNECTIONS = 20000


@contextlib.contextmanager
def stranger():
    """A Unix socket keeps the user who made it listen or connect."""
    os.seteuid(STRANGER)
    try:
        yield
    finally:
        os.seteuid(0)


def unix_names():
    return Path("/proc/net/unix").read_text()


def received_by(connection):
    with contextlib.suppress(ConnectionResetError):
        return socket.recv_fds(connection, 100, 1)[:2]
    return b"", []


class Pairing(unittest.TestCase):
    def start(self, server_after):
        """The client offers once a byte has moved, and the server claims after `server_after`."""
        self.port = free_port()
        self.server, self.client = (
            self.enterContext(
                Streams(
                    [role, "127.0.0.1", self.port],
                    preload_env(f"auto any *:* after={after} timeout=3s"),
                )
            )
            for role, after in (("listen", server_after), ("connect", 1))
        )
        (client_port,) = self.client.ask("open", 1)["open"]
        self.server.await_open(1)
        return shm.offer_name(client_port, self.port)

    def claim(self, name):
        claim = shm.unix_socket()
        if claim.connect_ex(name) == 0:
            return claim
        claim.close()
        return None

    def test_owner_gets_the_rings(self):
        name = self.start(server_after=10**9)
        self.client.ask("pace", GENTLE)
        with wait_until(lambda: self.claim(name), "the offer") as claim:
            self.assertEqual(len(received_by(claim)[1]), 1)

    def test_flood_of_claims_gets_nothing_and_costs_nothing(self):
        name = self.start(server_after=200000)
        self.client.ask("pace", 1)
        wait_until(lambda: name[1:] in unix_names(), "the offer")
        usages = []
        # The offer lasts a second. More bytes bring another, which the true peer claims.
        while len(usages) < 2000:
            with stranger():
                claim = self.claim(name)
            if not claim:
                break
            with claim:
                self.assertEqual(received_by(claim), (b"", []))
            usages.append(self.client.usage())
        self.assertLessEqual(usages[-1][0], usages[0][0] + 1)
        self.assertLess(usages[-1][1], usages[0][1] + 512)
        self.client.ask("pace", 100000)
        self.server.await_lanes()
        finish(self.client, self.server)

    def test_claims_with_descriptors_that_are_slow_to_close(self):
        name = self.start(server_after=200000)
        self.client.ask("pace", 1)
        wait_until(lambda: name[1:] in unix_names(), "the offer")
        with self.client.stopped():
            for _ in range(3):
                slow = shm.lingering_socket(self)
                with stranger(), self.claim(name) as claim:
                    socket.send_fds(claim, [b""], [slow])
                    os.close(slow)
        self.client.ask("pace", 100000)
        self.server.await_lanes()
        finish(self.client, self.server)

    def test_squatter_gets_nothing(self):
        name = self.start(server_after=1)
        with shm.unix_socket() as listener:
            with stranger():
                listener.bind(name)
                listener.listen(100)
            for end in (self.client, self.server):
                end.ask("pace", GENTLE)
            with listener.accept()[0] as claim, open(shm.region()) as memory:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(claim, [shm.greeting()], [memory.fileno()])
                self.assertEqual(received_by(claim), (b"", []))
            for end in (self.client, self.server):
                self.assertEqual(wait_until(end.reasons, "a reason")[0], "peer-user")
                end.await_tcp()
        finish(self.client, self.server)


SHORT_CONNECTIONS = """
import socket, sys
for _ in range(int(sys.argv[2])):
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        for _ in range(14):
            connection.send(b"x")
            connection.recv(1)
"""


class AfterTheClose(unittest.TestCase):
    """A client whose connections would gain from a spare lane goes on offering one."""

    def late_claims(self, as_user):
        """For each offer that outlives its connection, the descriptors that a claim gets."""
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        port = listener.getsockname()[1]
        command = [sys.executable, "-c", SHORT_CONNECTIONS, port, MOST_CONNECTIONS]
        self.enterContext(LOCAL.start(command, preload_env("auto any *:*")))
        for _ in range(MOST_CONNECTIONS):
            connection, (_, client_port) = listener.accept()
            with connection:
                while connection.recv(1):
                    connection.send(b"y")
            with shm.unix_socket() as claim:
                with as_user():
                    error = claim.connect_ex(shm.offer_name(client_port, port))
                if not error:
                    fds = received_by(claim)[1]
                    for fd in fds:
                        os.close(fd)
                    yield len(fds)

    def test_own_user_gets_the_rings(self):
        self.assertIn(1, self.late_claims(contextlib.nullcontext))

    def test_stranger_gets_nothing(self):
        self.assertEqual(list(itertools.islice(self.late_claims(stranger), 3)), [0, 0, 0])


class PrivilegedPort(unittest.TestCase):
    def setUp(self):
        os.environ["RSPRELOAD_VIA"] = "shm"
        self.library = ctypes.CDLL(str(build_path("lib/librdmacm.so.1")), use_errno=True)

    def call(self, name):
        """Returns the error of rbind() or rconnect() on a new rsocket."""
        address = struct.pack("=H", socket.AF_INET) + struct.pack(
            "!HI8x", PRIVILEGED_PORT, 0x7F000001
        )
        fd = self.library.rsocket(socket.AF_INET, socket.SOCK_STREAM, 0)
        error = getattr(self.library, name)(fd, address, len(address)) and ctypes.get_errno()
        self.library.rclose(fd)
        return error

    def test_bind_needs_the_privilege(self):
        with stranger():
            self.assertEqual(self.call("rbind"), errno.EACCES)
        self.assertEqual(self.call("rbind"), 0)

    def test_client_speaks_only_to_a_privileged_listener(self):
        for user, is_trusted in ((contextlib.nullcontext, True), (stranger, False)):
            with shm.unix_socket() as listener, ThreadPoolExecutor() as pool:
                name = f"\0rsocket/{PRIVILEGED_PORT}/::ffff:127.0.0.1"
                wait_until(lambda name=name: name[1:] not in unix_names(), "the name to be free")
                with user():
                    listener.bind(name)
                    listener.listen()
                error = pool.submit(self.call, "rconnect")
                with listener.accept()[0] as client:
                    self.assertEqual(bool(received_by(client)[0]), is_trusted)
                if not is_trusted:
                    self.assertEqual(error.result(), errno.ECONNREFUSED)


class SetUid(unittest.TestCase):
    def run_server(self, launcher, log):
        """The loader ignores LD_PRELOAD here, so this server is linked to the preload."""
        env = {"RSPRELOAD_RULES": "nonsense", "RSPRELOAD_CONFIG": "/nonexistent"}
        env |= {"RSPRELOAD_LOG": "debug", "RSPRELOAD_LOG_FILE": str(log)}
        place = ["127.0.0.1", free_port()]
        launcher = [*launcher, build_path("tests/faults/streams_linked")]
        server = self.enterContext(Streams(["listen", *place], env, launcher=launcher))
        return server, place

    def test_variables_are_ignored(self):
        log = Path(self.enterContext(tempfile.TemporaryDirectory()), "log")
        self.run_server([], log)
        self.assertIn("nonsense", log.read_text())
        log.unlink()

        server, place = self.run_server(["setpriv", f"--ruid={STRANGER}"], log)
        with Streams(["connect", *place], preload_env("auto any *:*")) as client:
            server.ask("pace", 100000)
            client.ask("open", 1)
            client.await_lanes()
            finish(client, server)
        self.assertEqual(server.log, "")
        self.assertFalse(log.exists())


if __name__ == "__main__":
    unittest.main()
