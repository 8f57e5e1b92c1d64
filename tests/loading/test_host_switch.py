"""`rspreload off --host` and `on --host`, and what `reload` says of a whole host."""

import json
import os
import subprocess

from command.harness import Actor
from loading.host import LOADER_LIST, SETTINGS, HostTest, main

PATIENT, BRIEF = 60, 0.15
OWN_RULES = {"RSPRELOAD_RULES": "auto any *:* after=0"}


class Host(HostTest):
    def setUp(self):
        super().setUp()
        LOADER_LIST.write_text(self.line)

    def actor(self, **env):
        actor = Actor(os.environ | env)
        self.addCleanup(actor.end)
        return actor

    def pair(self, **env):
        server, client = self.actor(**env), self.actor(**env)
        port = server("listen('127.0.0.1')")
        server("serve()")
        client(f"connect('127.0.0.1', {port})")
        return server, client

    def expect_lanes(self, pairs):
        for _, client in pairs:
            self.assertTrue(client(f"leaves_tcp(0, {PATIENT})"))

    def expect_tcp(self, pairs):
        for _, client in pairs:
            self.assertEqual(client("tcp_share(0)"), 1)
            self.assertFalse(client(f"leaves_tcp(0, {BRIEF})"))

    def status(self, *words):
        return json.loads(self.rspreload("status", "--json", *words))

    def test_the_switch_covers_running_and_later_processes(self):
        pairs = [self.pair(), self.pair(**OWN_RULES)]
        self.expect_lanes(pairs)
        self.assertIn("The host is off", self.rspreload("off", "--host"))
        # The next ones inherit no order, as after a reboot.
        self.assertEqual(subprocess.getoutput("bash -c 'ulimit -Sx'"), "unlimited")
        pairs += [self.pair(), self.pair(**OWN_RULES)]
        self.expect_tcp(pairs)

        status = self.status()
        self.assertTrue(status["host_off"])
        self.assertEqual({process["off"] for process in status["processes"]}, {True})
        self.assertEqual({row["reason"] for row in status["connections"]}, {"off"})
        self.assertIn("host is turned off", self.rspreload("status"))
        self.assertIn("\nrspreload_host_off 1\n", self.rspreload("status", "--prometheus"))
        self.assertIn("host is turned off", self.rspreload("explain", "x", "connect", "[::1]:1"))
        self.assertIn("host: it is turned off", self.rspreload("doctor"))
        for words in (["--all"], [pairs[0][0].pid]):
            self.assertIn("on --host", self.rspreload("on", *words, status=1))
        self.rspreload("off", "--host")
        self.expect_tcp(pairs[:1])

        self.rspreload("on", "--host")
        self.assertFalse(self.status()["host_off"])
        self.expect_lanes([*pairs, self.pair()])

    def test_the_switch_follows_a_process_into_a_chroot(self):
        self.rspreload("off", "--host")
        server = self.actor()
        server(f"os.chroot({str(self.top / 'installed')!r})")
        client = self.actor()
        port = server("listen(b'127.0.0.1')")
        client(f"connect('127.0.0.1', {port})")
        server("serve()")
        client("tcp_share(0)")
        self.assertEqual([row["reason"] for row in self.status(server.pid)["connections"]], ["off"])

    def test_reload_tells_of_a_vanished_file_and_of_own_rules(self):
        rules = SETTINGS / "rules.conf"
        rules.write_text("tcp any *:*\n")
        usual, own = self.pair(), self.pair(**OWN_RULES)
        self.assertNotIn("is gone", self.rspreload("reload", "--all"))
        rules.unlink()
        said = self.rspreload("reload", "--all")
        for actor in usual:
            self.assertRegex(
                said, rf"warning: {rules} is gone, so process {actor.pid} .*every port"
            )
        for actor in own:
            self.assertRegex(said, rf"process {actor.pid} .* has its rules in RSPRELOAD_RULES")


if __name__ == "__main__":
    main()
