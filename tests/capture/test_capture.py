"""`rspreload capture`. $TEST_TRANSPORT is shm or verbs."""

import contextlib
import json
import mmap
import os
import pty
import random
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

from capture import ways
from capture.packets import FILE_HEADER, read_streams
from command.harness import RSPRELOAD, Actor, CommandTest, environment
from support import LOCAL, free_port, preload_env, rdma_packets, wait_until

TRANSPORT = os.environ["TEST_TRANSPORT"]
VERBS = TRANSPORT == "verbs"
HOST = os.environ["TEST_RDMA_ADDRESS"] if VERBS else "127.0.0.1"
# On a busy machine, an emulated host can stand still for longer than pairing waits.
AUTO = "auto any *:* via=verbs timeout=20s key=none" if VERBS else "auto any *:*"
DIRECT = f"direct any *:* via={TRANSPORT} timeout=20s"
# On iWARP, only this makes a direct connection an rsocket.
DIRECT += " handshake=mpa" if os.environ.get("TEST_RDMA_KIND") == "siw" else ""
PATIENCE = 180 if VERBS else 60
HEAD_BYTES = 64 << 10
BUFFER_BYTES = HEAD_BYTES + (32 << 20)
STRANGER = 54321
PR_SET_DUMPABLE = 4
WITH_DISCARDING = "[*ways.TAKERS, ways.discard]"


def table_of(pid):
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "rspreload-ledger" in str(fd.readlink()):
                return fd
    raise AssertionError("no table")


def has_buffer(pid):
    """A mapping of the status table's file, far past the slots."""
    rows = map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines())
    return any("/memfd:rspreload-ledger" in row and int(row[2], 16) >= 1 << 28 for row in rows)


class CaptureTest(CommandTest):
    def actor(self, rule):
        actor = Actor(environment(**preload_env(rule)), self.folder)
        self.addCleanup(actor.end)
        actor("exec('from capture import ways', globals())")
        return actor

    def start_both(self, rule=AUTO, serving="serve()", host=HOST):
        self.server, self.client = self.actor(rule), self.actor(rule)
        family = "socket.AF_INET6" if ":" in host else "socket.AF_INET"
        self.server(f"globals().update(listener=socket.create_server({host, 0}, family={family}))")
        self.host, self.port = host, self.server("listener.getsockname()[1]")
        self.server(serving)

    def connect(self):
        self.end = self.client(f"connect({self.host!r}, {self.port})")
        self.name = tuple(self.client(f"ends[{self.end}].getsockname()[:2]"))
        self.sent = b""

    def expect_lane(self):
        self.assertTrue(self.client(f"leaves_tcp({self.end}, {PATIENCE})"))

    def exchange(self, blocks=12, takers="ways.TAKERS"):
        """Returns the bytes that the kernel has received meanwhile."""
        first = len(self.sent) // ways.SIZE
        seeds = range(first, first + blocks)
        before = self.client(f"tcp_bytes({self.end})")
        self.client(f"ways.exchange(ends[{self.end}], {seeds}, {takers})")
        self.sent += b"".join(map(ways.block, seeds))
        return self.client(f"tcp_bytes({self.end})") - before

    def exchange_until_on_lane(self, takers="ways.TAKERS"):
        wait_until(lambda: not self.exchange(takers=takers), "a round off TCP", PATIENCE)

    def begin(self, pid, woken=None):
        """`woken` has a lane, so our thread has to take its buffer before any call."""
        self.file = self.folder / "out.pcap"
        self.file.unlink(missing_ok=True)
        self.capture = self.start("capture", "--json", "--write", str(self.file), str(pid))
        wait_until(lambda: self.file.exists() and self.file.stat().st_size, "the file", PATIENCE)
        if woken:
            wait_until(lambda: has_buffer(woken), "the process to hear", PATIENCE)

    def finish(self):
        self.capture.send_signal(signal.SIGINT)
        output, errors = self.capture.communicate(timeout=PATIENCE)
        self.assertEqual(self.capture.returncode, 0, errors)
        self.report = json.loads(output)
        self.streams = read_streams(self.file.read_bytes())

    def both_ways(self, name=None, which=-1):
        client, server = name or self.name, (self.host, self.port)
        return self.streams[client, server][which], self.streams[server, client][which]

    def expect_whole(self):
        self.assertEqual((self.report["dropped_bytes"], self.report["gaps"]), (0, 0))
        for stream in self.both_ways():
            self.assertTrue(stream.whole == self.sent, "other bytes than were sent")

    def expect_true_pieces(self):
        """What is missing is what was counted."""
        for stream in self.both_ways():
            self.assertEqual(stream.end, len(self.sent))
            for offset, piece in stream.pieces:
                self.assertTrue(piece == self.sent[offset : offset + len(piece)], offset)
        missing = sum(stream.missing for stream in self.both_ways())
        self.assertEqual(self.report["dropped_bytes"], missing)


class Bytes(CaptureTest):
    def test_every_way_on_a_lane(self):
        self.start_both()
        self.connect()
        self.expect_lane()
        self.begin(self.client.pid, self.client.pid)
        packets = rdma_packets() if VERBS else 0
        self.exchange_until_on_lane()
        if VERBS:
            self.assertGreater(rdma_packets() - packets, 24 * ways.SIZE // 4096)
        self.finish()
        self.expect_whole()
        self.assertEqual(self.report["bytes"], 2 * len(self.sent))
        self.assertEqual(self.report["connections"], 1)
        self.assertFalse(self.both_ways()[0].has_syn)

        def discards_on_lane():
            self.sent = b""
            self.expect_lane()
            self.begin(self.client.pid, self.client.pid)
            on_tcp = self.exchange(takers=WITH_DISCARDING)
            self.finish()
            return not on_tcp

        wait_until(discards_on_lane, "a round off TCP", PATIENCE)
        self.expect_whole()

    def test_from_first_byte_to_last_across_switches(self):
        self.start_both()
        self.begin(self.server.pid)
        self.connect()
        self.exchange_until_on_lane()
        self.rspreload("off", str(self.client.pid))
        wait_until(lambda: self.exchange() == 12 * ways.SIZE, "a round on TCP", PATIENCE)
        self.rspreload("on", str(self.client.pid))
        self.exchange_until_on_lane()
        self.client("ends[0].shutdown(socket.SHUT_WR) or len(ends[0].recv(1))")
        self.finish()
        self.expect_whole()
        for stream in self.both_ways():
            self.assertTrue(stream.has_syn and stream.has_fin)

    def test_direct_with_threads(self):
        self.start_both(DIRECT)
        self.connect()
        self.exchange(1)
        self.sent = b""
        self.begin(self.client.pid, self.client.pid)
        self.assertEqual(self.exchange(takers=WITH_DISCARDING), 0)
        self.sent += bytes.fromhex(self.client("ways.exchange_in_threads(ends[0], 100)"))
        self.finish()
        self.expect_whole()


class Family(CaptureTest):
    def test_ipv6_and_every_way_on_tcp(self):
        self.start_both("tcp any *:*", host="::1")
        self.connect()
        self.begin(self.client.pid)
        self.assertEqual(self.exchange(), len(self.sent))
        self.finish()
        self.expect_whole()

    def test_ipv6_on_a_lane_and_a_direct_server(self):
        for rule in (AUTO, DIRECT):
            self.start_both(rule, host="::1")
            self.begin(self.server.pid)
            self.connect()
            self.exchange_until_on_lane()
            self.finish()
            self.expect_whole()

    def test_threads(self):
        """On TCP only the kernel knows the order of writes that overlap, so some are dropped."""
        for rule in (AUTO, "tcp any *:*"):
            self.start_both(rule)
            self.connect()
            self.begin(self.client.pid)
            if rule == AUTO:
                self.exchange_until_on_lane()
            self.sent += bytes.fromhex(self.client("ways.exchange_in_threads(ends[0], 2000)"))
            self.finish()
            self.expect_true_pieces()

    def test_workers_old_and_new(self):
        self.start_both(serving="ways.fork_for_each(listener)")
        self.connect()
        self.expect_lane()
        self.begin(self.server.pid, int(LOCAL.run(["pgrep", "-P", self.server.pid])))
        self.exchange_until_on_lane()
        sent = {self.name: self.sent}
        # Stopped, the command cannot find them, as it cannot those that live too briefly.
        self.capture.send_signal(signal.SIGSTOP)
        for _ in range(2):
            self.connect()
            self.exchange_until_on_lane()
            sent[self.name] = self.sent
        self.client("ends[1].close()")
        self.capture.send_signal(signal.SIGCONT)
        for _ in range(15):
            self.exchange(1)
            self.client("time.sleep(0.02)")
        sent[self.name] = self.sent
        self.finish()
        self.assertEqual(self.report["connections"], 3)
        for self.name, self.sent in sent.items():
            self.expect_whole()

    def test_holders_take_turns_and_one_closing_is_no_end(self):
        self.start_both()
        self.connect()
        self.begin(self.client.pid)
        self.exchange_until_on_lane()
        in_child = "ways.exchange(ends[0], range(1)) or ends[0].close() or os._exit(0)"
        self.client(f"os.waitpid(os.fork() or {in_child}, 0)")
        self.sent += ways.block(0)
        self.exchange_until_on_lane()
        self.finish()
        self.expect_whole()
        self.assertFalse(any(stream.has_fin for stream in self.both_ways()))

    def test_worker_that_sets_its_user_gives_up_its_parents_buffer(self):
        self.start_both(serving="0")
        self.begin(self.server.pid)
        self.server("socket.socket().close()")
        self.assertTrue(has_buffer(self.server.pid))
        self.capture.send_signal(signal.SIGSTOP)
        worker = self.server("os.fork() or os.setuid(os.getuid()) or accept_all()")
        self.connect()
        self.exchange(1)
        self.assertFalse(has_buffer(worker))
        self.capture.send_signal(signal.SIGCONT)
        wait_until(lambda: self.exchange(1) >= 0 and has_buffer(worker), "a buffer of its own")

    def test_a_child_that_still_has_its_parents_table_is_no_complaint(self):
        self.start_both(serving="0")
        fifo = self.folder / "fifo"
        os.mkfifo(fifo)
        waits = f"[(os.POSIX_SPAWN_OPEN, 0, '{fifo}', os.O_RDONLY, 0)]"
        spawn = f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={waits})"
        print(spawn, file=self.server.stdin, flush=True)
        status = ["status", "--json", str(self.server.pid)]
        wait_until(lambda: len(json.loads(self.rspreload(*status)[0])["processes"]) == 2, "a child")
        words = ["capture", "--seconds", "1", "--write", "x", str(self.server.pid)]
        output, errors = self.rspreload(*words)
        self.assertRegex(output, "^processes 1,")
        self.assertEqual(errors, "")

    def test_both_ends_show_once_and_ports_are_used_again(self):
        self.start_both()
        self.client = self.server
        self.begin(self.server.pid)
        sent, port = [], free_port()
        for self.end in range(2):
            self.name, self.sent = (HOST, port), b""
            self.client(
                f"ends.append(socket.create_connection({HOST, self.port}, None, {self.name}))"
            )
            self.exchange(3 - self.end)
            sent.append(self.sent)
            # A reset frees the port at once.
            linger = "socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0)"
            self.client(f"ends[-1].setsockopt({linger}) or ends[-1].close()")
            wait_until(lambda: self.client("threading.active_count()") == 2, "the server's close")
        self.finish()
        self.assertEqual(self.report["connections"], 2)
        for which, data in enumerate(sent):
            self.assertEqual([each.whole for each in self.both_ways(which=which)], [data, data])


class Trouble(CaptureTest):
    def setUp(self):
        super().setUp()
        self.start_both()
        self.connect()
        self.expect_lane()
        self.begin(self.client.pid, self.client.pid)

    def overflow(self):
        self.capture.send_signal(signal.SIGSTOP)
        blocks = BUFFER_BYTES // ways.SIZE // 2
        self.exchange(blocks, "[ways.take_whole]")

    def test_stopped_command_costs_gaps(self):
        self.overflow()
        self.capture.send_signal(signal.SIGCONT)
        wait_until(lambda: self.file.stat().st_size > 1 << 20, "the command to catch up")
        self.exchange_until_on_lane()
        self.finish()
        self.assertGreater(self.report["dropped_bytes"], 0)
        self.expect_true_pieces()

    def test_drops_at_the_very_end_show(self):
        self.overflow()
        self.capture.send_signal(signal.SIGCONT)
        self.finish()
        self.assertGreaterEqual(self.report["gaps"], 2)
        self.expect_true_pieces()

    def test_drops_at_the_very_start_show(self):
        self.overflow()
        self.connect()
        self.exchange(2)
        self.capture.send_signal(signal.SIGCONT)
        wait_until(lambda: self.file.stat().st_size > 1 << 20, "the command to catch up")
        self.exchange(1)
        self.client("ends[1].close()")
        self.finish()
        for stream in self.both_ways():
            self.assertEqual(stream.end, 3 * ways.SIZE)
            self.assertGreaterEqual(stream.missing, 2 * ways.SIZE)

    def test_bytes_that_cannot_be_read_again_are_gaps(self):
        self.exchange(3, "[ways.overwrite]")
        self.rspreload("off", str(self.client.pid))
        self.exchange(3, "[ways.discard]")
        self.finish()
        self.assertGreaterEqual(self.report["dropped_bytes"], 3 * ways.SIZE)
        self.expect_true_pieces()

    def test_other_orders_hide_no_byte(self):
        self.client("start_load(0, 100)")
        for _ in range(20):
            self.rspreload("on", str(self.client.pid))
        [total] = self.client("stop_load()")
        self.finish()
        self.assertEqual(self.report["bytes"] + self.report["dropped_bytes"], 2 * total)

    def test_killed_command_leaves_nothing(self):
        self.assertIn(
            "being captured already",
            self.rspreload("capture", "--write", "second", str(self.client.pid), status=1)[1],
        )
        self.capture.send_signal(signal.SIGSTOP)
        self.exchange(200)
        self.assertTrue(has_buffer(self.client.pid))
        self.capture.kill()
        self.capture.wait()
        self.exchange_until_on_lane()
        self.assertFalse(has_buffer(self.client.pid))
        self.assertLess(table_of(self.client.pid).stat().st_blocks * 512, 1 << 20)
        self.sent = b""
        self.begin(self.client.pid, self.client.pid)
        self.exchange_until_on_lane()
        self.finish()
        self.expect_whole()

    def test_both_survive_a_spoilt_buffer(self):
        with table_of(self.client.pid).open("r+b") as table:
            offset = table.seek(0, os.SEEK_END) - BUFFER_BYTES
            buffer = self.enterContext(mmap.mmap(table.fileno(), BUFFER_BYTES, offset=offset))
            self.assertRaises(PermissionError, table.truncate, offset)
        choice = random.Random(1)
        for _ in range(5):
            # Small numbers get past the command's checks.
            junk = bytes(choice.choice((0, 0, 1, 1, 7, 255)) for _ in range(HEAD_BYTES + 1))
            buffer[HEAD_BYTES : HEAD_BYTES * 33 + 32] = junk * 32
            buffer[8:HEAD_BYTES] = choice.randbytes(HEAD_BYTES - 8)
            self.exchange()
        self.exchange_until_on_lane()
        self.capture.send_signal(signal.SIGTERM)
        self.assertGreater(json.loads(self.capture.communicate()[0])["packets"], 0)
        self.assertEqual(self.capture.returncode, 0)

    def test_it_ends_with_the_process(self):
        self.exchange_until_on_lane()
        self.client.stdin.close()
        self.client.stdin = None
        self.capture.wait(PATIENCE)
        self.finish()
        self.expect_whole()


class Usage(CaptureTest):
    def setUp(self):
        super().setUp()
        self.server = self.actor(AUTO)
        self.server(f"listen({HOST!r})")
        self.pid = str(self.server.pid)

    def test_bad_input(self):
        for words, status, text in (
            ([self.pid], 2, "--write is missing"),
            (["--write", "x"], 2, "an argument is missing"),
            (["--write", "x", "--seconds", "0", self.pid], 2, "number of seconds"),
            (["--write", "x", "2147483647"], 1, "there is no process"),
            (["--write", "x", str(os.getpid())], 1, "does not run the preload"),
            (["--write", "no/x", self.pid], 1, "cannot write no/x: No such file"),
            (["--write", "/dev/full", self.pid], 1, "No space left"),
            (["--write", "link", self.pid], 1, "cannot write link"),
        ):
            (self.folder / "link").unlink(missing_ok=True)
            (self.folder / "link").symlink_to(self.write("kept", "kept"))
            self.assertIn(text, self.rspreload("capture", *words, status=status)[1])
            self.assertFalse((self.folder / "x").exists())
            self.assertEqual((self.folder / "kept").read_text(), "kept")

    def test_the_file_is_private_even_if_it_was_not(self):
        path = Path(self.write("old", "text", 0o666))
        with path.open() as opened_before:
            output = self.rspreload("capture", "--seconds", "1", "--write", "old", self.pid)
            self.assertEqual(opened_before.read(), "text")
        self.assertRegex(output[0], r"^processes 1, connections 0, .* dropped bytes 0, gaps 0\n$")
        self.assertEqual((path.stat().st_mode & 0o777, path.read_bytes()), (0o600, FILE_HEADER))

    def test_standard_output_and_a_terminal(self):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        words = [RSPRELOAD, "capture", "--seconds", "1", "--json", "--write", "-", self.pid]
        options = {"stderr": terminal, "env": environment(), "check": False, "timeout": PATIENCE}
        self.assertEqual(subprocess.run(words, stdout=terminal, **options).returncode, 2)
        done = subprocess.run(words, stdout=subprocess.PIPE, **options)
        self.assertEqual((done.returncode, done.stdout), (0, FILE_HEADER))
        shown = b""
        while b"}" not in shown:
            shown += os.read(screen, 4096)
        self.assertRegex(shown, rb'(?s)is not text.*\r\d+ s: 0 connections.*\r{"processes": 1,')

    def test_another_user_is_refused(self):
        stranger = None if os.getuid() else STRANGER
        if not stranger:
            # To the kernel, such a process is root's.
            self.server(f"__import__('ctypes').CDLL(None).prctl({PR_SET_DUMPABLE}, 0, 0, 0, 0)")
        self.folder.chmod(0o777)
        command = shutil.copy(RSPRELOAD, self.folder)
        done = subprocess.run(
            [command, "capture", "--seconds", "1", "--write", self.folder / "x", self.pid],
            user=stranger,
            group=stranger,
            env=environment(),
            capture_output=True,
            check=False,
        )
        self.assertEqual(done.returncode, 1)
        self.assertIn(b"only root can see into process", done.stderr)
        self.assertFalse((self.folder / "x").exists())


NGINX = """
daemon off; pid {folder}/pid; user root root; worker_processes 2;
events {{}}
http {{
    access_log off; sendfile on; keepalive_requests 1000000;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen {host}:{port}; root {folder}; }}
}}
"""


class Decoding(CaptureTest):
    """Real servers, and Wireshark's own dissectors."""

    def converse(self, command, request, reply_end):
        """Repeats the request until five in a row are off TCP. Returns the replies."""
        server = self.enterContext(LOCAL.start(command, preload_env(AUTO)))
        server.wait_for_port(self.port, PATIENCE)
        self.host, self.client = HOST, self.actor(AUTO)
        self.begin(server.pid)
        self.connect()
        replies = []

        def is_off_tcp():
            before = self.client("tcp_bytes(0)")
            asking = f"[ways.ask(ends[0], {request}, {reply_end}) for _ in range(5)]"
            replies.extend(map(bytes.fromhex, self.client(asking)))
            return self.client("tcp_bytes(0)") == before

        wait_until(is_off_tcp, "requests off TCP", PATIENCE)
        self.finish()
        asked, answered = self.both_ways()
        self.assertEqual(asked.whole, request * len(replies))
        self.assertEqual(answered.whole, b"".join(replies))
        return replies

    def tshark(self, protocol, *fields):
        """Each field's values. It also checks the addresses, and that nothing is amiss."""
        fields = ("ip.src", "tcp.srcport", "tcp.analysis.flags", "_ws.malformed", *fields)
        words = ["tshark", "-n", "-r", self.file, "-d", f"tcp.port=={self.port},{protocol}"]
        done = subprocess.run(
            [*words, "-Tjson", *(f"-e{field}" for field in fields)], capture_output=True, check=True
        )
        packets = [packet["_source"]["layers"] for packet in json.loads(done.stdout)]
        hosts, ports, flaws, malformed, *values = (
            [value for packet in packets for value in packet.get(field, [])] for field in fields
        )
        self.assertEqual(
            set(zip(hosts, map(int, ports), strict=True)), {self.name, (HOST, self.port)}
        )
        self.assertEqual(flaws + malformed, [])
        return values

    def test_redis(self):
        self.port, value = free_port(), ways.block(0)[:2500].hex().encode()
        command = ["redis-server", "--bind", HOST, "--port", self.port, "--save", ""]
        request = b"*2\r\n$4\r\nECHO\r\n$5000\r\n" + value + b"\r\n"
        replies = self.converse(
            [*command, "--protected-mode", "no"], request, value[-20:] + b"\r\n"
        )
        [strings] = self.tshark("resp", "resp.bulk_string.value")
        decoded = [bytes.fromhex(string.replace(":", "")) for string in strings]
        # It shows a request's first word again for each of the request's packets.
        self.assertEqual(set(decoded), {b"ECHO", value})
        self.assertEqual(decoded.count(value), 2 * len(replies))

    def test_http(self):
        self.port, page = free_port(), ways.block(0).hex()
        self.write("page.html", page)
        settings = NGINX.format(folder=self.folder, host=HOST, port=self.port)
        command = ["nginx", "-e", "stderr", "-c", self.write("nginx.conf", settings)]
        request = b"GET /page.html HTTP/1.1\r\nHost: test\r\n\r\n"
        count = len(self.converse(command, request, page[-20:].encode()))
        self.assertEqual(
            self.tshark("http", "http.request.uri", "http.response.code", "http.file_data"),
            [["/page.html"] * count, ["200"] * count, [page] * count],
        )


if __name__ == "__main__":
    unittest.main(verbosity=2)
