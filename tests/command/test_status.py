"""What `status`, `doctor` and `run --summary` say of programs under the preload."""

import json
import os
import re
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

from command.harness import BLOCK, RSPRELOAD, CommandTest, environment
from support import LOCAL, build_path, free_port, preload_env, wait_until

AT_ONCE = ("--rule", "auto any *:* via=shm after=0")


class Status(CommandTest):
    def test_a_lane_shows_with_exact_counts(self):
        self.start_talker("--summary", *AT_ONCE)
        wait_until(lambda: self.talk()["lane_received"], "bytes on the lane")
        row = self.talk()
        self.assertEqual((row["transport"], row["reason"]), ("shm", None))
        self.assertEqual(row["local"], f"127.0.0.1:{self.client_port}")
        self.assertEqual(row["peer"], f"127.0.0.1:{self.port}")
        self.assertEqual(row["lane_sent"] + row["tcp_sent"], self.blocks * BLOCK)
        self.assertEqual(row["lane_received"] + row["tcp_received"], self.blocks * BLOCK)

        rows = [row for row in self.rspreload("status")[0].splitlines() if f":{self.port} " in row]
        self.assertEqual([row.split()[4] for row in rows], ["shm", "shm"])
        self.assertRegex(
            self.rspreload("status", "--prometheus")[0],
            rf'_sent_bytes_total{{pid="{self.pid}",.*transport="shm"}} {row["lane_sent"]}\n',
        )
        self.assertRegex(self.talker.communicate("")[1], r"shm +2 +\S+K +\S+K\n.*tcp +0 ")

    def test_tcp_has_a_reason(self):
        for rule, reason in {
            "auto any *:1 via=shm": "no-rule",
            "auto any *:1 via=shm; tcp any *:*": "tcp-rule",
            "auto any *:* via=shm after=1G": "not-busy",
        }.items():
            self.start_talker("--rule", rule)
            row = self.talk()
            self.assertEqual((row["transport"], row["reason"]), ("tcp", reason))
            self.assertEqual(row["local"], f"127.0.0.1:{self.client_port}")
            self.assertIn(f"{row['reason_text']} ({reason})", self.rspreload("status", self.pid)[0])

    def test_an_old_kernel_keeps_it_on_tcp(self):
        self.start_talker(*AT_ONCE, prefix=["setarch", "--uname-2.6"])
        wait_until(lambda: self.talk()["reason"] == "old-kernel", "the reason")
        self.assertEqual(self.talk()["lane_sent"], 0)

    def test_doctor_points_to_the_fork_handshake(self):
        for options, points in (("", True), ("handshake=fork", False)):
            env = {"RSPRELOAD_RULES": f"direct any *:7000 {options}", "RDMAV_FORK_SAFE": "1"}
            self.assertEqual("add handshake=fork" in self.rspreload("doctor", **env)[0], points)

    def test_a_killed_program_is_in_the_summary(self):
        self.start_talker("--summary", "--rule", "auto connect *:* via=shm after=1G")
        self.talk()
        os.kill(int(self.pid), signal.SIGKILL)
        self.assertRegex(self.talker.communicate("")[1], r"1 on tcp: .*\(not-busy\)")
        self.assertEqual(self.talker.returncode, -signal.SIGKILL)

    def test_watch_follows(self):
        self.start_talker("--rule", "auto any *:* via=shm after=1G")
        watcher = self.start("status", self.pid, "--watch", "--json")

        def sent():
            return json.loads(watcher.stdout.readline())["connections"][0]["tcp_sent"]

        self.assertEqual(sent(), 0)
        self.talk()
        wait_until(lambda: sent() == BLOCK, "the next report")

    def test_other_users_are_not_shown(self):
        if os.getuid():
            self.assertIn("only root", self.rspreload("status", "1", status=1)[1])
            return
        self.start_talker(*AT_ONCE)
        self.folder.chmod(0o755)
        copy = shutil.copy(RSPRELOAD, self.folder)
        output = subprocess.check_output([copy, "status"], user=65534, text=True)
        self.assertNotIn(f":{self.port} ", output)
        self.assertIn(f":{self.port} ", self.rspreload("status")[0])

    def test_a_process_without_the_preload(self):
        own = str(os.getpid())
        self.assertIn("does not run the preload", self.rspreload("status", own, status=1)[1])
        self.assertIn("has not loaded the preload", self.rspreload("doctor", own, status=1)[0])
        for command in ("status", "doctor"):
            self.assertIn("no process", self.rspreload(command, "2147483647", status=1)[1])

    def test_doctor_takes_the_rules_of_the_process(self):
        self.start_talker("--rule", "tcp any *:1; auto any *:2 via=shm")
        self.talk()
        output = self.rspreload("doctor", self.pid)[0]
        self.assertIn("rules: 2 from RSPRELOAD_RULES", output)
        self.assertIn("2 on tcp: no rule names it", output)

    def start_redis(self, *prefix, **env):
        self.port = free_port()
        words = ["redis-server", "--port", self.port, "--bind", "127.0.0.1", "--save", ""]
        server = LOCAL.start([*prefix, *words], env)
        self.addCleanup(server.stop)
        server.wait_for_port(self.port)
        LOCAL.run(["redis-cli", "-p", self.port, "ping"])
        return server

    def test_rules_are_known_after_the_environment_is_overwritten(self):
        name = "r\u00e9\t\x9b\udcff\udcc3"
        rules = self.write(name, 'tcp any *:1 program=redis-*,"a\\b"\nauto any *:*')
        pid = str(self.start_redis(**preload_env(RSPRELOAD_CONFIG=rules)).pid)
        self.assertNotIn(b"RSPRELOAD_CONFIG", Path(f"/proc/{pid}/environ").read_bytes())
        os.remove(rules)
        [process] = json.loads(self.rspreload("status", "--json", pid)[0])["processes"]
        self.assertEqual(process["rules"], ["tcp any *:1 program=redis-*,a\\b", "auto any *:*"])
        self.assertEqual(process["rules_source"], f"{self.folder}/r\u00e9\t\x9b\ufffd\ufffd")
        shown = f"2 from {self.folder}/r\u00e9\\x09\\xc2\\x9b\\xff\\xc3\n"
        self.assertIn(shown, self.rspreload("status", pid)[0])
        report = subprocess.run(
            [RSPRELOAD, "doctor", pid], env=environment(), capture_output=True, check=False
        ).stdout
        self.assertIn(b"rules: 2 from", report)

    def test_a_replaced_library_is_named(self):
        library = str(build_path("preload/librspreload.so"))
        for part in build_path("preload").glob("librspreload*.so"):
            shutil.copy(part, self.folder)
        copy = f"{self.folder}/librspreload.so"
        env = preload_env()
        pid = str(
            self.start_redis(**env | {"LD_PRELOAD": env["LD_PRELOAD"].replace(library, copy)}).pid
        )
        self.assertIn(" current ", self.rspreload("status", pid)[0])
        os.rename(shutil.copy(library, self.folder / "new"), copy)
        self.assertIn(" old ", self.rspreload("status", pid)[0])
        self.assertIn("old library", self.rspreload("doctor", pid)[0])
        metrics = self.rspreload("status", "--prometheus", pid)[0]
        self.assertRegex(metrics, r"\nrspreload_old_library{.*} 1\n")

    def test_an_unreadable_key_costs_no_shared_memory_and_prints_nothing(self):
        self.rspreload("keygen", "key")
        (self.folder / "key").chmod(0)
        env = preload_env(f"auto any *:* key={self.folder}/key")
        prefix = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
        server = self.start_redis(*prefix, **env)
        load = [*prefix, "redis-benchmark", "-p", self.port, "-c", 1, "-t", "get", "-n", 10**9]
        with LOCAL.start(load, env):
            metrics = ["status", "--prometheus", str(server.pid)]
            on_lane = r'_sent_bytes_total{.*"shm"} [1-9]'
            wait_until(lambda: re.search(on_lane, self.rspreload(*metrics)[0]), "a lane")
        self.assertEqual(server.errors, "")
        self.assertIn("cannot read the key", self.rspreload("doctor", str(server.pid))[0])
        question = [*prefix, RSPRELOAD, "explain", "psql", "connect", "10.0.0.1:5432"]
        answer = LOCAL.run(question, {"RSPRELOAD_RULES": env["RSPRELOAD_RULES"] + " via=verbs"})
        self.assertRegex(answer, "this host: +TCP, because")


if __name__ == "__main__":
    unittest.main()
