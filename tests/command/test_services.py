"""What the command says of a service that is a tree of processes, and that it is true."""

import datetime
import json
import os
import re
import signal
import subprocess
import unittest
from pathlib import Path

from command.harness import RSPRELOAD, Actor, CommandTest, environment
from support import preload_env, wait_until

VERBS = os.environ.get("TEST_TRANSPORT") == "verbs"
LANE = "verbs" if VERBS else "shm"
HOST = os.environ["TEST_RDMA_ADDRESS"] if VERBS else "127.0.0.1"
RULES = "auto any *:* via=verbs key=none" if VERBS else None
PATIENCE = 30
NOBODY = 65534
RLIMIT_LOCKS = 10


class ServiceTest(CommandTest):
    def actor(self, *, plain=False, **more):
        actor = Actor(environment(**({} if plain else preload_env(RULES)) | more))
        self.addCleanup(actor.end)
        return actor

    def setUp(self):
        super().setUp()
        self.server, self.client = self.actor(), self.actor()
        self.port = self.server(f"listen({HOST!r})")

    def connect(self):
        return self.client(f"connect({HOST!r}, {self.port})")

    def open_lane(self, how="fork_for_one()"):
        """Returns the client's index for a connection that has left TCP, and its worker."""
        index = self.connect()
        worker = self.server(how)
        self.assertTrue(self.client(f"leaves_tcp({index}, {PATIENCE})"))
        return index, worker

    def status(self, *words):
        return json.loads(self.rspreload("status", "--json", *map(str, words))[0])

    def reasons(self, actor):
        return [row["reason"] for row in self.status(actor.pid)["connections"]]

    def doctor(self):
        command = [RSPRELOAD, "doctor", str(self.server.pid)]
        return subprocess.run(
            command, env=environment(), capture_output=True, text=True, check=False
        ).stdout


class Trees(ServiceTest):
    def metrics(self):
        text = self.rspreload("status", "--prometheus", str(self.server.pid))[0]
        samples = re.findall(r"(?m)^rspreload_service_(\S+) (\d+)$", text)
        return {series: int(value) for series, value in samples}

    def received(self):
        return sum(count for name, count in self.metrics().items() if "received_bytes" in name)

    def sent_by_client(self):
        totals = self.status(self.client.pid)["totals"]
        return totals["lane_sent"] + totals["tcp_sent"]

    def test_status_and_doctor_cover_the_workers(self):
        workers = [self.open_lane()[1] for _ in range(2)]

        def lanes(report):
            return sorted(row["pid"] for row in report["connections"] if row["transport"] == LANE)

        def both_have_lanes():
            self.client("[tcp_share(0), tcp_share(1)]")
            return lanes(self.status(self.server.pid)) == sorted(workers)

        wait_until(both_have_lanes, "the workers' lanes")
        report = self.status(self.server.pid)
        self.assertEqual({row["service"] for row in report["processes"]}, {self.server.pid})
        [service] = report["services"]
        self.assertEqual((service["pid"], service["processes"]), (self.server.pid, 3))
        self.assertEqual(service["lane_received"] + service["tcp_received"], self.sent_by_client())
        self.assertRegex(self.doctor(), rf"connections so far:.* 2 {LANE}")
        table = self.rspreload("status", str(self.server.pid))[0]
        self.assertRegex(table, rf"\nPID +SERVICE .*\n{self.server.pid} +\S+ +3 ")

    def test_a_name_or_a_port_chooses(self):
        name = f"svc{self.server.pid}"
        self.server(f"os.write(os.open('/proc/self/comm', os.O_WRONLY), b'{name}')")
        self.connect()
        worker = self.server("fork_for_one()")
        self.client("tcp_share(0)")
        self.client(f"connect({HOST!r}, listen({HOST!r}))")

        def pids(word):
            return {row["pid"] for row in self.status(word)["processes"]}

        self.assertEqual(pids(name), {self.server.pid, worker})
        # Processes in other network namespaces may use the same number.
        users, bystander = {self.server.pid, worker, self.client.pid}, self.actor()
        bystander(f"listen({HOST!r})")
        self.assertEqual(pids(f":{self.port}") & {*users, bystander.pid}, users)
        rows = self.status(f":{self.port}")["connections"]
        self.assertEqual(sum(row["pid"] in users for row in rows), 2)
        self.assertIn("is called 'x y'", self.rspreload("status", "x y", status=1)[1])
        self.assertIn("uses port 1\n", self.rspreload("status", ":1", status=1)[1])
        self.assertIn("not a port", self.rspreload("status", ":65536", status=2)[1])

    def test_metrics_keep_the_workers_that_exit(self):
        series = self.metrics().keys()
        for reads_meanwhile in (False, True):
            index, worker = self.open_lane()
            if reads_meanwhile:
                self.assertEqual(self.received(), self.sent_by_client())
                self.assertEqual({name for name in self.metrics() if "reason" not in name}, series)
                self.client(f"tcp_share({index})")
            self.client(f"ends[{index}].close()")
            self.server(f"os.waitpid({worker}, 0)")
            self.assertEqual(self.received(), self.sent_by_client())
        self.assertEqual(self.metrics().keys(), series)
        self.assertRegex(self.doctor(), rf"connections so far:.* 2 {LANE}")

    def test_metrics_keep_the_workers_that_are_killed(self):
        for how in ("fork_worker()", "spawn_worker()"):
            _, worker = self.open_lane(how)
            self.assertEqual(self.received(), self.sent_by_client())
            os.kill(worker, signal.SIGKILL)
            self.server(f"os.waitpid({worker}, 0)")
            self.assertEqual(self.received(), self.sent_by_client())

    def test_a_killed_worker_has_reported_what_it_closed(self):
        index, worker = self.open_lane("fork_worker()")
        self.client(f"ends[{index}].close()")
        # Reading the worker alone passes nothing on to its master.
        wait_until(lambda: not self.status(worker)["connections"], "the close")
        os.kill(worker, signal.SIGKILL)
        self.server(f"os.waitpid({worker}, 0)")
        self.assertEqual(self.received(), self.sent_by_client())

    def test_a_child_that_still_has_its_parents_descriptors_counts_nothing(self):
        index, worker = self.open_lane()
        self.client(f"ends[{index}].close()")
        self.server(f"os.waitpid({worker}, 0)")
        fifo, pid = self.folder / "fifo", self.server.pid
        os.mkfifo(fifo)
        waits = f"[(os.POSIX_SPAWN_OPEN, 0, '{fifo}', os.O_RDONLY, 0)]"
        spawn = f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={waits})"
        print(spawn, file=self.server.stdin, flush=True)
        wait_until(lambda: len(self.status(pid)["processes"]) == 2, "the child")
        self.assertEqual(self.received(), self.sent_by_client())
        self.assertRegex(self.doctor(), rf"connections so far:.* 1 {LANE}")

    # Over verbs, a writer whose reader has stopped stays until its lane is full.
    if not VERBS:

        def test_bytes_that_go_back_to_tcp_count_once(self):
            index, worker = self.open_lane()
            os.kill(worker, signal.SIGSTOP)
            self.client(f"ends[{index}].sendall(BLOCK)")
            wait_until(lambda: self.reasons(self.client) != [None], "the return to TCP")
            os.kill(worker, signal.SIGCONT)
            self.client(f"len(ends[{index}].recv(len(BLOCK), socket.MSG_WAITALL))")
            self.assertEqual(self.received(), self.sent_by_client())

    def test_the_counts_give_up_their_descriptor(self):
        index, worker = self.open_lane()
        links = {
            path.name: str(path.readlink())
            for path in Path(f"/proc/{self.server.pid}/fd").iterdir()
        }
        [number] = [name for name, target in links.items() if "rspreload-workers" in target]
        self.assertEqual(self.server(f"os.dup2(1, {number})"), int(number))
        self.client(f"ends[{index}].close()")
        self.server(f"os.waitpid({worker}, 0)")
        self.assertEqual(self.received(), self.sent_by_client())


class Servers(ServiceTest):
    def test_one_that_switches_user_as_samba_does(self):
        index, worker = self.open_lane(f"fork_for_one(lambda: act_as({NOBODY}))")
        self.assertIn(f"Uid:\t0\t{NOBODY}\t", Path(f"/proc/{worker}/status").read_text())
        self.client(f"ends[{index}].close()")

    if "TEST_SANITIZER_RUNTIME" not in os.environ:

        def test_one_with_the_address_space_that_dovecot_allows(self):
            self.server("limit(resource.RLIMIT_AS, 256 << 20)")
            self.open_lane()


class Reasons(ServiceTest):
    def test_a_socket_that_was_passed(self):
        receiver = self.server("fork_receiver()")
        index = self.connect()
        self.server("pass_one()")
        self.assertEqual(self.client(f"tcp_share({index})"), 1)
        for words in ([self.server.pid], []):
            [row] = [row for row in self.status(*words)["connections"] if row["pid"] == receiver]
            self.assertEqual((row["transport"], row["reason"]), ("tcp", "passed"))
            self.assertEqual(row["local"], f"{HOST}:{self.port}")
        self.assertIn("(passed)", self.doctor())

    def test_a_duplicate_is_not_another_connection(self):
        self.connect()
        self.client("ends.extend([ends[0].dup(), ends[0].dup()]) or ends[0].close()")
        [row] = self.status(self.client.pid)["connections"]
        self.assertEqual(row["reason"], "not-busy")
        self.assertIsNotNone(row["local"])

    def test_one_burst_is_not_called_idle(self):
        index = self.connect()
        self.server("threading.Thread(target=drain, args=listener.accept()[:1]).start()")
        self.client(f"ends[{index}].sendall(bytes(16 << 20))")
        self.assertNotIn("not-busy", self.reasons(self.client))

    def test_neither_a_fork_nor_a_shutdown_is_blamed_for_a_short_one(self):
        index = self.connect()
        self.server("fork_for_one()")
        self.client(f"ends[{index}].send(b'x') and len(ends[{index}].recv(1))")
        wait_until(lambda: self.reasons(self.server) == ["not-busy"], "the worker's reason")
        self.client(f"ends[{index}].shutdown(socket.SHUT_WR)")
        self.assertEqual(self.reasons(self.client), ["not-busy"])

    def test_a_shutdown_does_not_hide_a_silent_peer(self):
        plain = self.actor(plain=True)
        self.port = plain(f"listen({HOST!r})")
        plain("serve()")
        index = self.connect()
        wait_until(
            lambda: (
                self.client(f"tcp_share({index})") and self.reasons(self.client) == ["peer-silent"]
            ),
            "the attempt",
        )
        self.client(f"ends[{index}].shutdown(socket.SHUT_WR)")
        self.assertEqual(self.reasons(self.client), ["peer-silent"])

    def test_a_lane_that_no_byte_takes_is_not_shown(self):
        """Both ends read only what has arrived, and so are never seen to wait."""
        self.connect()
        self.server("ends.append(listener.accept()[0])")
        for end in (self.client, self.server):
            end("ends[0].setblocking(False)")

        def has_paired():
            for writer, reader in ((self.client, self.server), (self.server, self.client)):
                size = writer("ends[0].send(BLOCK * 4)")
                reader(f"read_without_waiting(ends[0], {size})")
            [row] = self.status(self.client.pid)["connections"]
            self.assertEqual((row["transport"], row["lane_sent"]), ("tcp", 0))
            return row["reason"] == "no-reader"

        wait_until(has_paired, "the pairing")
        self.client("ends[0].shutdown(socket.SHUT_WR)")
        self.assertNotIn("shut-down", self.reasons(self.client))


class Doctor(ServiceTest):
    def test_workers_that_have_lost_the_preload(self):
        self.assertNotIn("PROBLEM", self.doctor())
        start = "subprocess.Popen(['sh', '-c', 'env -i sleep 99 & env -i sleep 99; :'])"
        self.server(f"{start}.pid")
        lost = (
            r"PROBLEM process: its descendant \d+ \(sleep\) has not loaded .*and 1 more.*\n.*LD_P"
        )
        wait_until(lambda: re.search(lost, self.doctor()), "the finding")

    def test_a_process_that_cannot_be_turned_off(self):
        self.server(f"limit({RLIMIT_LOCKS}, 1000)")
        pid = str(self.server.pid)
        self.assertIn("hard limit on file locks", self.rspreload("off", pid, status=1)[1])
        self.assertRegex(self.rspreload("doctor", pid, status=1)[0], "PROBLEM.*be turned off")


class Log(ServiceTest):
    def log_of(self, level):
        path = self.folder / f"log-{level}"
        self.client = self.actor(RSPRELOAD_LOG=level, RSPRELOAD_LOG_FILE=str(path))
        self.open_lane()
        return path.read_text() if path.exists() else ""

    def test_it_has_times_and_words(self):
        start = datetime.datetime.now(datetime.UTC)
        text = self.log_of("debug")
        for line in text.splitlines():
            time = datetime.datetime.strptime(line.split()[0], "%Y-%m-%dT%H:%M:%S.%f%z")
            self.assertTrue(start <= time <= datetime.datetime.now(datetime.UTC), line)
        self.assertRegex(text, r"descriptor \d+: the lane is running; sends are on the lane")

    def test_a_file_that_cannot_be_written_is_named(self):
        env = preload_env(RSPRELOAD_LOG="1", RSPRELOAD_LOG_FILE=f"{self.folder}/no/log")
        errors = self.folder / "errors"
        with errors.open("w") as file:
            subprocess.run(["true"], env=environment(**env), stderr=file, check=True)
        self.assertIn("cannot write to RSPRELOAD_LOG_FILE", errors.read_text())

    def test_an_unknown_level_is_named_and_logs(self):
        self.assertRegex(self.log_of("1"), r"RSPRELOAD_LOG is '1'(.*\n)+.*has a lane")
        self.assertEqual(self.log_of("0"), "")


if __name__ == "__main__":
    unittest.main()
