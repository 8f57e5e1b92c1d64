"""What holds on one host holds between containers, and the host can see it."""

import json
import re
import signal
import socket
from pathlib import Path

from containers import layouts, services
from containers.harness import ContainerTest, main
from containers.layouts import PORT
from containers.namespaces import add_rules
from support import LOCAL, build_path, wait_until


def rspreload(*arguments, env=None):
    with LOCAL.start([build_path("preload/command/rspreload"), *arguments], env) as command:
        command.wait()
        return command.output


def innermost(process):
    """The host's id for the first process of a container."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return int(wait_until(children.read_text, "the container to start").split()[0])


def connections(pid):
    return json.loads(rspreload("status", "--json", pid))["connections"]


class WithRedis(ContainerTest):
    def setUp(self):
        super().setUp()
        self.layout = layouts.published(self.site, False)
        self.server = self.start(self.layout.server, services.redis_server(self.layout))
        self.server.wait_for_port(PORT)
        self.pid = innermost(self.server)

    def start_client(self, env=None):
        where = ["-h", self.layout.address, "-p", self.layout.port]
        command = ["redis-cli", *where, "-r", "-1", "-i", "0.001", "incr", "count"]
        return self.start(self.layout.client, ["stdbuf", "-oL", *command], env)

    def await_state(self, pid, *wanted):
        def states():
            return sorted(
                each["reason"] if each["transport"] == "tcp" else each["transport"]
                for each in connections(pid)
            )

        wait_until(lambda: states() == sorted(wanted), f"{wanted} in process {pid}", 30)

    def assert_counts_on(self, client):
        lines = client.output.count("\n")
        wait_until(lambda: client.output.count("\n") > lines + 20, "replies")
        counts = [int(line) for line in client.output.split("\n")[:-1]]
        self.assertEqual(counts, list(range(1, len(counts) + 1)))

    def test_status_on_the_host_gives_each_true_reason(self):
        paired = self.start_client()
        self.start_client({})
        apart = self.start_client(self.site.env({"RSPRELOAD_DIR": ""}))
        self.await_state(self.pid, "shm", "peer-silent", "peer-silent")
        self.await_state(innermost(paired), "shm")
        self.await_state(innermost(apart), "no-directory")
        self.assertRegex(
            rspreload("status"), rf"(?m)^ *{self.pid} +redis-server .*10\.0\.2\.2:7000"
        )

    def test_the_lane_returns(self):
        client = self.start_client()
        self.await_state(self.pid, "shm")
        rspreload("off", self.pid)
        self.await_state(self.pid, "off")
        self.assert_counts_on(client)
        rspreload("on", self.pid)
        self.await_state(self.pid, "shm")
        self.await_state(innermost(client), "shm")
        self.assert_counts_on(client)

    def test_a_stopped_peer_is_no_fault(self):
        client = self.start_client()
        self.await_state(self.pid, "shm")
        LOCAL.kill(self.pid, signal.SIGSTOP)
        self.assertRaises(AssertionError, client.wait, 1)
        LOCAL.kill(self.pid, signal.SIGCONT)
        self.assert_counts_on(client)

    def test_a_later_policy_stops_the_lane_until_it_is_lifted(self):
        client = self.start_client()
        self.await_state(self.pid, "shm")
        add_rules(LOCAL, "chain deny { type filter hook forward priority 0; drop; }")

        def stands_still():
            before = client.output
            self.assertRaises(AssertionError, client.wait, 1)
            return client.output == before

        wait_until(stands_still, "the lane to stop", 20)
        LOCAL.run("nft delete chain inet test deny")
        self.assert_counts_on(client)

    def test_the_directory_may_be_emptied_under_a_lane(self):
        client = self.start_client()
        self.await_state(self.pid, "shm")
        self.site.directory.rmdir()
        self.assert_counts_on(client)
        self.await_state(self.pid, "shm")

    def test_a_killed_container_leaves_its_peer_as_it_was(self):
        def sockets():
            return len(self.layout.server.read("/proc/net/unix").splitlines())

        before = sockets()
        options = ["-t", "get", "-c", 20, "-n", 10**9]
        client = self.start(self.layout.client, services.redis_benchmark(self.layout, *options))
        self.await_state(self.pid, *["shm"] * 20)
        # Two doorbells, one line, and a little for the thread.
        self.assertLessEqual(sockets(), before + 6)
        client.stop(signal.SIGKILL)
        self.await_state(self.pid)
        wait_until(lambda: sockets() == before, "its sockets to close")
        self.assertNotIn("rspreload-lane", Path(f"/proc/{self.pid}/maps").read_text())
        self.assertEqual(list(self.site.directory.iterdir()), [])


class Doctor(ContainerTest):
    def finding(self, *pid, path=None):
        report = rspreload("doctor", *pid, env={"RSPRELOAD_DIR": str(path or self.site.directory)})
        return " ".join(re.search(r"(\w+) +directory: (.*)", report).groups())

    def test_the_directory(self):
        directory = self.site.directory
        self.assertEqual(self.finding(), f"ok {directory}")
        self.assertRegex(self.finding(path=directory / "missing"), "PROBLEM .* is no directory")
        for number in range(500):
            with socket.socket(socket.AF_UNIX) as stale:
                stale.bind(str(directory / f"offer-s{number:04x}"))
        self.assertRegex(self.finding(), "note .* 500 sockets")
        directory.chmod(0o777)
        self.assertRegex(self.finding(), "note .* not sticky")
        directory.chmod(0o755)
        self.assertRegex(self.finding(), "note .* mode 755")

    def test_as_a_container_sees_it(self):
        container = self.site.container(self.site.network())
        container.keeps_privileges = True
        for options, expected in (("ro", "read-only"), ("nr_inodes=1", "full")):
            script = (
                f"mount -t tmpfs -o {options} own $RSPRELOAD_DIR && echo ready && exec sleep 60"
            )
            process = self.start(container, script)
            process.wait_for_output("ready")
            self.assertRegex(self.finding(innermost(process)), f"PROBLEM .* {expected}")
        self.assertEqual(self.finding(), f"ok {self.site.directory}")


if __name__ == "__main__":
    main()
