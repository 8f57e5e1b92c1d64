"""`rspreload off`, `on` and `reload`. $TEST_TRANSPORT is shm or verbs."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from command.harness import RSPRELOAD, Actor, CommandTest, environment
from support import preload_env, wait_until

TRANSPORT = os.environ["TEST_TRANSPORT"]
VERBS = TRANSPORT == "verbs"
HOST = os.environ["TEST_RDMA_ADDRESS"] if VERBS else "127.0.0.1"
# On a busy machine, an emulated host can stand still for longer than pairing waits.
AUTO = "auto any *:* via=verbs timeout=20s key=key" if VERBS else "auto any *:*"
ROUNDS = int(os.environ.get("TEST_ROUNDS", "20"))
PATIENT, BRIEF = (180, 2) if VERBS else (60, 0.15)
STATUS_TABLE = "/memfd:rspreload-ledger"
NOTICES_IN_TABLE = 868
STRANGER = 54321
SO_TIMESTAMP = 29


def notices(pid):
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "rspreload-ledger" in str(fd.readlink()):
                with fd.open("rb") as table:
                    word = os.pread(table.fileno(), 4, NOTICES_IN_TABLE)
                return int.from_bytes(word, sys.byteorder)
    raise AssertionError("no table")


def what_is_ours(pid):
    """The shared memory, devices and epoll sets that an actor has."""
    text = Path(f"/proc/{pid}/maps").read_text()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            text += f" {fd.readlink()}"
    return set(re.findall(r"(?:/memfd:|/dev/infiniband|anon_inode:.eventpoll)\S*", text))


class Orders(CommandTest):
    def setUp(self):
        super().setUp()
        self.rspreload("keygen", "key")
        self.write("server.conf", AUTO)
        self.write("client.conf", AUTO)

    def actor(self, rules):
        env = preload_env(RSPRELOAD_CONFIG=f"{self.folder}/{rules}")
        actor = Actor(environment(**env), self.folder)
        self.addCleanup(actor.end)
        return actor

    def start_both(self, serving="serve()"):
        self.server, self.client = self.actor("server.conf"), self.actor("client.conf")
        self.port = self.server(f"listen({HOST!r})")
        return self.server(serving)

    def connect(self):
        return self.client(f"connect({HOST!r}, {self.port})")

    def order(self, verb, actor, status=0):
        output, errors = self.rspreload(verb, str(getattr(actor, "pid", actor)), status=status)
        if not status:
            self.assertEqual(errors, "")
        return output + errors

    def status(self, pid):
        return json.loads(self.rspreload("status", "--json", str(pid))[0])

    def diagnosis(self, pid):
        doctor = [RSPRELOAD, "doctor", str(pid)]
        return subprocess.run(
            doctor, env=environment(), capture_output=True, text=True, check=False
        ).stdout

    def paths(self, pid):
        return [row["reason"] or row["transport"] for row in self.status(pid)["connections"]]

    def expect_lane(self, end):
        self.assertTrue(self.client(f"leaves_tcp({end}, {PATIENT})"))

    def expect_tcp(self, end):
        wait_until(lambda: self.client(f"tcp_share({end})") == 1, "TCP")
        self.assertFalse(self.client(f"leaves_tcp({end}, {BRIEF})"))

    def test_off_and_on_at_either_end_while_idle(self):
        self.start_both()
        end = self.connect()
        for actor in (self.server, self.client):
            self.expect_lane(end)
            self.assertEqual(self.order("off", actor), "1 process turned off\n")
            wait_until(lambda actor=actor: self.paths(actor.pid) == ["off"], "the move to TCP")
            self.assertTrue(self.status(actor.pid)["processes"][0]["off"])
            self.assertRegex(self.rspreload("status")[0], rf"\n{actor.pid} +\S+ +off ")
            self.expect_tcp(end)
            self.order("on", actor)
        self.expect_lane(end)
        self.assertEqual(self.paths(self.server.pid), [TRANSPORT])

    def test_off_before_the_first_socket(self):
        self.server, self.client = self.actor("server.conf"), self.actor("client.conf")
        self.order("off", self.server)
        self.assertTrue(self.status(self.server.pid)["processes"][0]["off"])
        self.port = self.server(f"listen({HOST!r})")
        self.server("serve()")
        end = self.connect()
        self.expect_tcp(end)
        self.order("on", self.server)
        self.expect_lane(end)

    def test_a_process_that_is_off_keeps_only_its_status_table(self):
        self.start_both()
        end = self.connect()
        for actor in (self.server, self.client):
            self.expect_lane(end)
            self.order("off", actor)
            wait_until(lambda pid=actor.pid: what_is_ours(pid) == {STATUS_TABLE}, "the rest to go")
            self.expect_tcp(end)
            self.order("on", actor)
        self.expect_lane(end)

    def test_on_makes_a_peer_try_again(self):
        self.start_both()
        self.order("off", self.server)
        end = self.connect()

        def reasons():
            self.client(f"tcp_share({end})")
            return self.paths(self.client.pid)

        wait_until(lambda: reasons() == ["peer-silent"], "a failed attempt", PATIENT)
        before = notices(self.client.pid)
        self.order("on", self.server)
        self.assertGreater(notices(self.client.pid), before)
        self.expect_lane(end)

    def test_workers_and_later_children_are_covered(self):
        worker = self.start_both("fork_worker()")
        end = self.connect()
        self.expect_lane(end)
        self.assertEqual(self.order("off", self.server), "2 processes turned off\n")
        self.expect_tcp(end)
        for start in ("fork_worker()", "spawn_worker()"):
            os.kill(worker, signal.SIGKILL)
            self.server("os.wait()")
            worker = self.server(start)
            end = self.connect()
            self.expect_tcp(end)
            self.assertEqual(self.paths(worker), ["off"])
        self.order("on", self.server)
        self.expect_lane(end)

    def test_a_stopped_process_obeys_when_it_goes_on(self):
        self.start_both()
        end = self.connect()
        self.expect_lane(end)
        self.server.send_signal(signal.SIGSTOP)
        os.waitpid(self.server.pid, os.WUNTRACED)
        self.assertIn("has not answered", self.rspreload("off", str(self.server.pid))[1])
        self.server.send_signal(signal.SIGCONT)
        self.expect_tcp(end)

    def test_reload_applies_to_open_connections(self):
        self.start_both()
        end = self.connect()
        for rules, reason in {"tcp any *:*": "tcp-rule", "tcp any *:1": "no-rule"}.items():
            self.expect_lane(end)
            self.write("server.conf", rules)
            self.order("reload", self.server)
            wait_until(lambda reason=reason: self.paths(self.server.pid) == [reason], reason)
            self.assertEqual(self.status(self.server.pid)["processes"][0]["rules"], [rules])
            self.expect_tcp(end)
            self.write("server.conf", AUTO)
            self.order("reload", self.server)
        self.expect_lane(end)

    def test_a_reload_that_changes_nothing_keeps_the_lane(self):
        self.start_both()
        end = self.connect()
        self.expect_lane(end)
        before = self.client(f"tcp_bytes({end})")
        self.write("server.conf", f"tcp any *:1\n{AUTO}")
        self.order("reload", self.server)
        self.client(f"tcp_share({end})")
        self.assertEqual(self.client(f"tcp_bytes({end})"), before)

    def test_bad_rules_are_refused_and_the_old_stay(self):
        self.start_both("None")
        self.write("server.conf", "tcp any *:https\ntcp any *:*")
        self.order("reload", self.server)
        self.write("server.conf", f"{AUTO}\nauto any *:70000")
        self.assertIn("server.conf:2: error: bad port", self.order("reload", self.server, 1))
        self.assertIn("2: tcp any *:*", self.rspreload("status", str(self.server.pid))[0])
        self.assertIn("now has an error", self.rspreload("doctor", str(self.server.pid))[0])
        # It was idle throughout, and its child cannot see the files.
        worker = self.server(f"fork_worker({str(self.folder) if not os.getuid() else None!r})")
        self.expect_tcp(self.connect())
        self.assertEqual(self.paths(worker), ["tcp-rule"])

    def test_a_reload_mends_rules_that_were_bad_at_the_start(self):
        self.write("server.conf", "auto any *:70000")
        self.start_both()
        end = self.connect()
        self.expect_tcp(end)
        self.assertTrue(self.status(self.server.pid)["processes"][0]["bad_rules"])
        self.write("server.conf", AUTO)
        self.order("reload", self.server)
        self.expect_lane(end)

    def test_a_reload_before_the_first_socket(self):
        self.write("server.conf", "tcp any *:*")
        self.server, self.client = self.actor("server.conf"), self.actor("client.conf")
        self.write("server.conf", AUTO)
        self.order("reload", self.server)
        self.port = self.server(f"listen({HOST!r})")
        self.server("serve()")
        self.expect_lane(self.connect())

    def test_rounds_under_load_lose_no_byte(self):
        self.start_both()
        # The lab has one processor, and the commands need their share of it.
        for actor in (self.server, self.client) if VERBS else ():
            actor("[os.setpriority(0, int(task), 8) for task in os.listdir('/proc/self/task')]")
        sizes = (64, 4096, 65536)
        for most in sizes:
            self.client(f"start_load({self.connect()}, {most})")

        def on_lanes():
            return self.paths(self.server.pid) == [TRANSPORT] * len(sizes)

        for number in range(ROUNDS):
            # The other rounds meet connections that are still on their way.
            if number % 5 == 0:
                wait_until(on_lanes, f"lanes in round {number}", PATIENT)
            actor, name = (self.server, "server") if number % 3 else (self.client, "client")
            self.rspreload("off", str(actor.pid))
            time.sleep(number % 4 / 1000)
            self.rspreload("on", str(actor.pid))
            for rules in ["tcp any *:*", AUTO] if number % 7 == 1 else [f"{AUTO} # {number}"]:
                self.write(f"{name}.conf", rules)
                self.rspreload("reload", str(actor.pid))
            if number % 100 == 99:
                print(f"{number + 1} rounds", file=sys.stderr)
        totals = self.client("stop_load()")
        self.assertEqual(len(totals), len(sizes))
        by_tcp = [self.client(f"tcp_bytes({end})") for end in range(len(sizes))]
        print(f"{ROUNDS} rounds: {sum(totals)} bytes, {sum(by_tcp)} by TCP", file=sys.stderr)
        self.assertTrue(0 < sum(by_tcp) < sum(totals))

    def test_a_new_key_applies_to_open_connections(self):
        """Shared memory needs none, so there a change of transport stands in."""
        self.start_both()
        end = self.connect()
        self.expect_lane(end)
        self.rspreload("keygen", "other")
        self.write("server.conf", "auto any *:* via=verbs key=other")
        self.order("reload", self.server)
        self.expect_tcp(end)
        self.write("server.conf", AUTO.replace("key=key", "key=other"))
        self.write("client.conf", AUTO.replace("key=key", "key=other"))
        self.rspreload("reload", str(self.server.pid), str(self.client.pid))
        self.expect_lane(end)

    def test_an_idle_process_without_lanes_shows_its_order(self):
        self.start_both()
        self.connect()
        self.order("off", self.client)
        self.assertEqual(self.paths(self.client.pid), ["off"])
        self.order("on", self.client)
        self.assertEqual(self.paths(self.client.pid), ["not-busy"])
        self.write("client.conf", "tcp connect *:*")
        self.order("reload", self.client)
        self.assertEqual(self.paths(self.client.pid), ["tcp-rule"])

    def test_an_option_is_named(self):
        self.start_both()
        end = self.connect()
        self.expect_lane(end)
        self.client(f"ends[{end}].setsockopt(socket.SOL_SOCKET, {SO_TIMESTAMP}, 1)")
        [row] = self.status(self.client.pid)["connections"]
        self.assertEqual((row["reason"], row["option"]), ("socket-option", "SO_TIMESTAMP"))
        self.assertIn("SO_TIMESTAMP", self.rspreload("status", str(self.client.pid))[0])

    def test_later_attempts_do_not_hide_why_pairing_fails(self):
        self.write("server.conf", "tcp any *:*")
        self.start_both()
        self.client(f"start_load({self.connect()}, 64)")
        wait_until(lambda: self.paths(self.client.pid) == ["peer-silent"], "the first failure")
        for _ in range(25):
            self.assertEqual(self.paths(self.client.pid), ["peer-silent"])
            time.sleep(0.1)

    def test_pairing_ends_in_a_child_that_was_forked_during_it(self):
        self.write("server.conf", "tcp any *:*")
        self.start_both()
        end = self.connect()

        def is_pairing():
            return self.client(f"tcp_share({end})") and self.paths(self.client.pid) == ["pairing"]

        wait_until(is_pairing, "pairing")
        child = self.client(f"os.fork() or [ends[{end}].send(b'x'), time.sleep(600)]")
        wait_until(lambda: self.paths(child), "the child's use")
        for pid in (self.client.pid, child):
            wait_until(lambda pid=pid: self.paths(pid) != ["pairing"], "the end of pairing", 20)

    def test_only_processes_under_the_preload_take_orders(self):
        self.assertIn("does not run the preload", self.order("off", os.getpid(), 1))
        self.assertIn("no process", self.order("off", 2147483647, 1))

    def test_only_the_own_user_and_root_may(self):
        if os.getuid():
            self.assertIn("only root", self.order("off", 1, 1))
            return
        self.folder.chmod(0o755)
        command = shutil.copy(RSPRELOAD, self.folder)
        self.start_both()
        for words in (
            ["off", self.server.pid],
            ["reload", self.server.pid],
            ["status", "--prometheus"],
        ):
            done = subprocess.run(
                [command, *map(str, words)],
                user=STRANGER,
                env={"ASAN_OPTIONS": "detect_leaks=0"},
                capture_output=True,
                check=False,
            )
            self.assertEqual((done.returncode, done.stdout), (1, b""))
            self.assertIn(b"only root", done.stderr)
        self.expect_lane(self.connect())

    def test_a_reload_gives_no_key_to_one_who_may_not_read_it(self):
        """A worker has its master's; a process of its own keeps the one that it had."""
        self.folder.chmod(0o755)
        user = None if os.getuid() else STRANGER
        self.write("server.conf", "auto any *:* key=key")
        worker = self.start_both(f"fork_worker(user={user})")
        self.rspreload("keygen", "secret")
        self.write("server.conf", "auto any *:* key=secret")
        (self.folder / "secret").chmod(0)
        wait_until(
            lambda: f"Uid:\t{user or os.getuid()}" in Path(f"/proc/{worker}/status").read_text(),
            "its user",
        )
        self.assertIn("cannot read the key", self.rspreload("reload", str(worker))[1])
        self.assertNotIn(f"key: {self.folder}/secret", self.diagnosis(worker))
        (self.folder / "secret").chmod(0o600)
        self.order("reload", self.server)
        self.assertIn(f"key: {self.folder}/secret", self.diagnosis(worker))
        (self.folder / "secret").chmod(0)
        self.order("reload", worker)
        self.assertIn(f"key: {self.folder}/secret", self.diagnosis(worker))


if __name__ == "__main__":
    unittest.main()
