"""Which connections leave TCP, and that those which cannot lose nothing by it."""

import sys

from apps.scenario import PROGRAMS, TRANSPORT, WORK, Scenario, main
from support import LOCAL, PEER, free_port


class Echoing(Scenario):
    def echo(self, path, server_env, client_env, port=None):
        """`path` is on_tcp or on_lanes."""
        port, address = port or free_port(), self.site.address
        listen = f"tcp4-listen:{port},bind={address},nodelay"
        server = self.serve(port, ["socat", "-t60", listen, "pipe"], env=server_env)
        work = WORK // 2 if path == self.on_lanes else WORK // 8
        client = [sys.executable, PROGRAMS / "echo_client.py", address, port, work]
        with path() as traffic:
            traffic.payload = int(self.run_client(client, client_env))
            server.finish()
        self.assertEqual(server.errors, "")
        return traffic


class Routing(Echoing):
    def test_only_the_server_is_preloaded(self):
        self.echo(self.on_tcp, self.site.env(), {})

    def test_only_the_client_is_preloaded(self):
        self.echo(self.on_tcp, {}, self.site.env())

    def test_neither_is_preloaded(self):
        self.echo(self.on_tcp, {}, {})

    def test_only_the_named_port_leaves_tcp(self):
        named = free_port()
        env = self.site.env(self.site.rules.replace("*:*", f"*:{named}"))
        self.echo(self.on_lanes, env, env, named)
        self.echo(self.on_tcp, env, env)

    def test_programs_without_sockets_are_unchanged(self):
        path, _ = self.random_file("file", 100_000)
        for line in (
            f"gzip -n <{path} | tee >(cat >/dev/null) | gzip -d | od -x | sort | sha256sum",
            "ls /proc/self/fd /proc/self/task/*/fd -1 | grep -v proc",
            "grep -E '^(Threads|Sig(Blk|Ign|Cgt))' /proc/self/status",
            "yes | head -n 1; echo ${PIPESTATUS[*]}; cat /nonexistent 2>&1; (exit 3); echo $?",
            f"{sys.executable} -c 'import os; print(os.system(\"echo child\"), os.dup(1))'",
        ):
            with self.subTest(line):
                preloaded = self.start(LOCAL, line)
                self.assertEqual(preloaded.finish(), LOCAL.run(line))
                self.assertEqual(preloaded.errors, "")


if TRANSPORT == "verbs":

    class BetweenHosts(Echoing):
        def test_wrong_key(self):
            other = self.site.env(f"auto any *:* key={self.site.new_key('other-key')}")
            traffic = self.echo(self.on_tcp, self.site.env(), other)
            self.assertGreater(traffic.rdma_packets, 0, "they never tried to pair")

        def test_peer_without_a_device(self):
            self.addCleanup(PEER.run, "$TEST_ADD_DEVICE $TEST_RDMA_DEVICE eth0")
            PEER.run("rdma link delete $TEST_RDMA_DEVICE")
            self.echo(self.on_tcp, self.site.env(), self.site.env())


if __name__ == "__main__":
    main()
