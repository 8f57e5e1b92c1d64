"""A peer on this host can spoil its own connection, and nothing else."""

import contextlib
import fcntl
import os
import random
import re
import signal
import socket
import struct
import tempfile
import time
import unittest
from pathlib import Path

from faults import shm_peer as shm
from faults.workload import Streams, finish
from support import build_path, free_port, preload_env, wait_until

RULES = "auto any *:* after=0"
ROUNDS = int(os.environ.get("TEST_ROUNDS", "60"))
GENTLE = 3000


class WithBystander(unittest.TestCase):
    """The server has an honest client throughout, whose streams must end whole."""

    def setUp(self):
        self.port = free_port()
        place = ["127.0.0.1", self.port]
        self.server = self.enterContext(Streams(["listen", *place], preload_env(RULES)))
        self.client = self.enterContext(Streams(["connect", *place], preload_env(RULES)))
        for end in (self.server, self.client):
            end.ask("pace", GENTLE)
        self.honest = list(self.client.ask("open", 2)["open"])
        self.server.await_open(2)
        self.expect_service()

    def expect_service(self):
        self.client.await_lanes()
        self.server.await_lanes(self.honest)

    def expect_rest(self):
        wait_until(lambda: self.server.cpu_share(0.3) < 0.5, "the server to rest", 10)

    def tearDown(self):
        self.expect_service()
        self.client.ask("finish")
        self.client.await_open(0)
        self.client.healthy_report()
        self.server.await_open(0)
        maps = Path(f"/proc/{self.server.pid}/maps")
        wait_until(lambda: "memfd:scripted" not in maps.read_text(), "unmapping", 10)
        self.assertEqual(self.server.stop(), 0)

    def test_bad_offers_are_refused(self):
        def plain_file():
            with tempfile.TemporaryFile() as file:
                file.truncate(shm.REGION_BYTES)
                return os.dup(file.fileno())

        def read_only():
            with open(shm.region()) as file:
                return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)

        good = shm.greeting()
        offers = {
            "no memory": (good,),
            "unsealed": (good, shm.region(seals=0)),
            "can shrink": (good, shm.region(seals=shm.SEALS & ~fcntl.F_SEAL_SHRINK)),
            "sealed against us": (good, shm.region(seals=shm.SEALS | fcntl.F_SEAL_WRITE)),
            "read only": (good, read_only()),
            "too short": (good, shm.region(shm.REGION_BYTES - 4096)),
            "a file": (good, plain_file()),
            "two memories": (good, shm.region(), shm.region()),
            "a socket": (good, socket.socket().detach()),
            "another magic": (shm.greeting(magic=1), shm.region()),
            "another version": (shm.greeting(version=1), shm.region()),
            "cut short": (good[:-1], shm.region()),
            "too long": (good + b"x", shm.region()),
            "no ring": (shm.greeting(ring_bytes=0), shm.region(shm.HEADER_BYTES)),
            "odd ring": (shm.greeting(ring_bytes=20480), shm.region(shm.HEADER_BYTES + 40960)),
            "wrapping ring": (shm.greeting(ring_bytes=2**63), shm.region(shm.HEADER_BYTES)),
        }
        descriptors = self.server.usage()[0]
        for name, offer in offers.items():
            with self.subTest(name), shm.ShmPeer(self.port) as peer:
                is_version = name == "another version"
                self.assertEqual(peer.offer(*offer), shm.REFUSAL if is_version else b"")
                self.assertTrue(peer.leg.recv(1))
                outcome = re.compile(rf":{peer.port} stays on tcp: (\S+)")
                found = wait_until(lambda pattern=outcome: pattern.search(self.server.log), name)
                self.assertEqual(found[1], "peer-version" if is_version else "bad-peer")
        wait_until(lambda: self.server.usage()[0] <= descriptors, "descriptors to be closed")

    def test_descriptors_that_are_slow_to_close(self):
        good = shm.greeting()
        for messages in (
            [(good, shm.lingering_socket(self))],
            [(good, shm.region(), shm.lingering_socket(self))],
            [(b"", shm.lingering_socket(self))],
            [(good, shm.region()), (b"",), (b"", shm.lingering_socket(self))],
        ):
            with shm.ShmPeer(self.port) as peer:
                with self.server.stopped():
                    for message in messages:
                        peer.give(*message)
                self.honest = list(self.client.ask("open", 1)["open"])
                wait_until(lambda: set(self.honest) <= set(self.server.ask()["open"]), "accept")
                self.expect_service()

    def test_fresh_rings_show_nothing_of_other_streams(self):
        finish(self.client, self.server)
        self.honest = list(self.client.ask("open", 1)["open"])
        with shm.ShmPeer(self.port) as peer:
            peer.pair()
            self.expect_service()
            self.assertFalse(any(peer.memory[2 * shm.END_BYTES :]))

    def test_end_that_overtakes_its_bytes_causes_no_spin(self):
        with shm.ShmPeer(self.port) as peer:
            peer.pair()
            wait_until(lambda: peer.load(shm.END_BYTES + shm.NEWS) & 1 << shm.READY, "READY")
            peer.tell(shm.SWITCH, 1)
            peer.tell(shm.END)
            time.sleep(0.1)
            self.expect_rest()

    def test_lane_that_the_peer_never_took_up_is_tried_again(self):
        with shm.ShmPeer(self.port) as peer:
            peer.pair()
            peer.tell(shm.BROKEN)
            wait_until(lambda: "lane-failed" in self.server.reasons(), "the lane to fail")
            peer.claim.close()
            peer.await_claim()
            peer.pair()
            peer.tell(shm.READY)
            wait_until(lambda: peer.load(shm.END_BYTES + shm.WRITTEN), "bytes on the new lane")

    def scribble(self, peer, dice):
        for _ in range(dice.randrange(1, 8)):
            field = dice.choice((0, 0, shm.END_BYTES)) + dice.choice(shm.FIELDS)
            near = dice.choice((0, peer.load(field), peer.load(shm.END_BYTES + shm.WRITTEN)))
            step = dice.choice((1, shm.RING_BYTES, shm.RING_BYTES + 1, dice.getrandbits(64)))
            if dice.random() < 0.05:
                peer.memory[:] = dice.randbytes(shm.REGION_BYTES)
            elif dice.random() < 0.3:
                peer.tell(dice.choice((*range(shm.NOTE_COUNT), shm.BROKEN)), near)
            else:
                peer.store(field, near + dice.choice((-1, 1)) * step)
            peer.ring()
            time.sleep(dice.choice((0, 0.002)))

    def test_scribbling(self):
        dice = random.Random(int(os.environ.get("TEST_SEED", "1")))
        self.server.ask("blocking", 30)
        for _ in range(ROUNDS // 30):
            with contextlib.ExitStack() as peers:
                for _ in range(30):
                    peer = peers.enter_context(shm.ShmPeer(self.port))
                    peer.pair()
                    if dice.random() < 0.8:
                        peer.tell(shm.READY)
                        peer.tell(shm.SWITCH, 0)
                        time.sleep(0.002)
                    self.scribble(peer, dice)
                self.expect_service()
                self.expect_rest()
            self.server.await_open(2)

    def test_flood_of_doorbell_datagrams(self):
        dice = random.Random(1)
        with shm.ShmPeer(self.port) as peer:
            peer.pair()
            descriptors, memory = self.server.usage()
            for number in range(20000):
                secret = dice.choice((peer.secret, dice.getrandbits(32)))
                message = struct.pack("=II", secret, dice.getrandbits(dice.choice((3, 32))))
                message = (message * 100)[: dice.choice((0, 4, 8, 8, 8, 800))]
                with contextlib.suppress(PermissionError):
                    socket.send_fds(peer.bell, [message], [peer.leg.fileno()] * (number % 50 == 0))
            self.expect_service()
            self.assertLessEqual(self.server.usage()[0], descriptors)
            self.assertLess(self.server.usage()[1], memory + 2048)


class Leftovers(unittest.TestCase):
    def test_nothing_is_made_in_the_file_system(self):
        trace = Path(self.enterContext(tempfile.TemporaryDirectory()), "trace")
        place = ["127.0.0.1", free_port()]
        settings = [f"-E{name}={value}" for name, value in preload_env(RULES).items()]
        launcher = ["strace", "-f", "-z", "-A", "-o", trace, "-e", "%file,bind", *settings]
        launcher.append(build_path("tests/faults/streams"))
        with (
            Streams(["listen", *place], {}, launcher=launcher) as server,
            Streams(["connect", *place], {}, launcher=launcher) as client,
        ):
            server.ask("pace", GENTLE)
            client.ask("open", 1)
            client.await_lanes()
            client.ask("fork", 0)
            finish(client, server)
        calls = trace.read_text()
        self.assertIn('sun_path=@"rspreload/', calls)
        self.assertNotRegex(calls, r'O_CREAT|sun_path="|\b(creat|mk\w+|(sym|un)?link(at)?)\(')

    def test_killed_client_leaves_the_server_as_it_was(self):
        place = ["127.0.0.1", free_port()]
        with Streams(["listen", *place], preload_env(RULES)) as server:
            server.ask("pace", GENTLE)
            with Streams(["connect", *place], preload_env(RULES)) as client:
                client.ask("open", 20)
                client.await_lanes()
                client.send_signal(signal.SIGKILL)
            self.assertEqual(server.await_open(0)["whole"], 0)
            process = Path(f"/proc/{server.pid}")
            wait_until(lambda: "rspreload-lane" not in (process / "maps").read_text(), "unmapping")
            wait_until(lambda: len(os.listdir(process / "task")) == 1, "the thread to go")


if __name__ == "__main__":
    unittest.main()
