"""A lane joins the two ends of one connection, and nobody else."""

import os
import signal
import time

from containers import layouts
from containers.harness import BRIEFLY, SHAPES, ContainerTest, main, reasons_of, report_of
from containers.layouts import PORT, Layout
from containers.namespaces import add_rules, address, configure
from containers.talker import BLOCK_BYTES, BLOCKS
from support import LOCAL, build_path, wait_until


class Twins(ContainerTest):
    """Two networks with the same addresses, whose clients connect at the same moment."""

    def make_twin(self):
        near, far = self.site.network(), self.site.network()
        configure(near, f"link add eth0 up type veth peer name eth0 netns {far.pid}")
        for host, network in enumerate((near, far), 2):
            configure(network, f"address add {address(1, host)}/24 dev eth0", "link set eth0 up")
        return Layout(self.site.container(near), self.site.container(far), address(1, 3))

    def run_twins(self, shape, *options):
        twins = [self.make_twin(), self.make_twin()]

        def tagged(end, twin):
            return [f"{word}{twin}" if "=" in word else word for word in SHAPES[shape][end]]

        ends = [
            self.listen(twin.server, "0.0.0.0", PORT, *tagged(1, number), *options)
            for number, twin in enumerate(twins)
        ]
        options += ("--source-port", 40000, "--at", time.monotonic() + 0.7)
        return ends + [
            self.connect(twin, *tagged(0, number), *options) for number, twin in enumerate(twins)
        ]

    def test_each_gets_its_own_lane(self):
        for shape in ("both", "upload", "request"):
            with self.subTest(shape):
                self.expect_lanes(self.run_twins, shape)


class Floor(ContainerTest):
    def test_a_client_that_never_sends_stays_on_tcp(self):
        ends = self.stream(layouts.bridge(self.site, False), "download", *BRIEFLY)
        self.assert_on_tcp(*ends)
        self.assertIn("unproved", reasons_of(ends[0]))

    def bare_layout(self, v6, timestamps):
        layout = layouts.bridge(self.site, v6)
        layout.client.network.run("echo 0 >/proc/sys/net/ipv6/auto_flowlabels")
        layout.client.network.run(f"echo {timestamps} >/proc/sys/net/ipv4/tcp_timestamps")
        return layout

    def test_too_few_hidden_bits(self):
        layout = self.bare_layout(True, 0)
        for timestamps in (0, 2):
            with self.subTest(timestamps=timestamps):
                layout.client.network.run(f"echo {timestamps} >/proc/sys/net/ipv4/tcp_timestamps")
                ends = self.stream(layout, "both", "--patience=0.3")
                self.assert_on_tcp(*ends)
                for end in ends:
                    self.assertIn("weak-proof", reasons_of(end))

    def test_just_enough_hidden_bits(self):
        self.expect_lanes(self.stream, self.bare_layout(False, 0), "both")

    def with_key(self, name):
        path = self.site.folder / name
        if not path.exists():
            LOCAL.run([build_path("preload/command/rspreload"), "keygen", path])
        return self.site.env({"RSPRELOAD_RULES": f"auto any *:* via=shm key={path}"})

    def stream_with_keys(self, layout, client_env, server_env, *options):
        # Only their maker can read the keys.
        layout.client.keeps_privileges = layout.server.keeps_privileges = True
        return self.stream(layout, "both", *options, client_env=client_env, server_env=server_env)

    def test_a_named_key_makes_up_for_few_bits(self):
        env = self.with_key("ours")
        self.expect_lanes(self.stream_with_keys, self.bare_layout(True, 0), env, env)

    def test_groups_with_other_keys_keep_apart(self):
        layout = layouts.bridge(self.site, False)
        for env in (self.with_key("theirs"), self.site.env()):
            ends = self.stream_with_keys(layout, self.with_key("ours"), env, *BRIEFLY)
            self.assert_on_tcp(*ends)
            self.assertIn("wrong-proof", reasons_of(ends[0]))

    def test_no_offer_for_a_peer_on_another_host(self):
        """A tunnel stands in for an adapter: it is not of the kinds that join containers."""
        layout = layouts.bridge(self.site, False)
        for end, host in ((layout.client, 2), (layout.server, 3)):
            tunnel = f"link add far up type vxlan id 1 dstport 4789 remote {address(1, 5 - host)}"
            configure(end.network, tunnel, f"address add {address(9, host)}/24 dev far")
        layout.address = address(9, 3)
        touched = self.site.directory.stat().st_mtime_ns
        self.assert_on_tcp(*self.stream(layout, "both", "--patience=0.3"))
        self.assertEqual(self.site.directory.stat().st_mtime_ns, touched)


class Proxies(ContainerTest):
    def test_no_lane_goes_round_a_plain_sidecar(self):
        layout = layouts.redirect(self.site, False)
        for shape in ("upload", "request"):
            with self.subTest(shape):
                proxy = self.start_proxy(layout, env={})
                self.assert_on_tcp(*self.stream(layout, shape, *BRIEFLY))
                self.assertGreater(report_of(proxy)["forwarded"], BLOCKS * BLOCK_BYTES)

    def test_no_lane_goes_round_a_proxy_that_keeps_addresses_and_ports(self):
        """The client's connection and the server's then look the same in all four."""
        layout = layouts.routed(self.site, False)
        layout.upstream = (layout.address, PORT)
        middle = self.site.attach(3, 2)
        # What the client sends goes to the proxy's first network, and the server's to its second.
        back = self.site.attach(4, 2)
        for source, network, subnet in (("veth1-2", middle, 3), ("veth2-2", back, 4)):
            rule = f"rule add iif {source} table {subnet}"
            configure(LOCAL, rule, f"route add default via {address(subnet, 2)} table {subnet}")
            self.site.callback(configure, LOCAL, rule.replace("add", "delete"))
            configure(
                network, "rule add iif eth0 table 9", "route add local default dev lo table 9"
            )
        LOCAL.run("for each in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$each; done")
        for shape in ("upload", "request"):
            with self.subTest(shape):
                options = ["--transparent", "--upstream", *layout.upstream, "--spoof", back.pid]
                command = self.script("talker.py", "listen", "0.0.0.0", PORT, *options)
                proxy = self.start(middle, command, {})
                proxy.wait_for_port(PORT)
                self.assert_on_tcp(*self.stream(layout, shape, *BRIEFLY))
                self.assertGreater(report_of(proxy)["forwarded"], BLOCKS * BLOCK_BYTES)

    def test_a_policy_that_refuses_the_connection_leaves_no_lane(self):
        layout = layouts.routed(self.site, False)
        add_rules(LOCAL, "chain deny { type filter hook forward priority 0; reject; }")
        client, server = self.stream(layout, "both")
        self.assertNotEqual(client.wait(), 0)
        self.assertIn("ConnectionRefusedError", client.errors)
        self.assertNotIn("has a lane", client.errors + server.errors)


class Neighbours(ContainerTest):
    def meddle(self, trick, *options, server_env=None):
        """The server is held up, so that the neighbour is first. Returns its count of messages."""
        layout = layouts.published(self.site, False)
        stop = self.site.folder / "stop"
        host = layout.client if trick == "relay" else self.site.container(self.site.network())
        command = self.script("neighbour.py", trick, self.site.directory, stop)
        neighbour = self.start(host, command, {})
        neighbour.wait_for_output("ready")
        if server_env is None:
            server_env = self.site.env({"RSPRELOAD_RULES": "auto any *:* after=16K"})
        ends = self.stream(layout, "upload", *BRIEFLY, *options, server_env=server_env)
        for end in ends:
            end.finish()
        stop.touch()
        self.assertGreater(report_of(neighbour)["messages"], 0)
        self.assertEqual(report_of(neighbour)["memories"], 0)
        return report_of(neighbour)["messages"], reasons_of(ends[0])

    def test_guesses_are_few_and_gain_nothing(self):
        messages, reasons = self.meddle("guess")
        self.assertIn("wrong-proof", reasons)
        self.assertLessEqual(messages, 6 * (len(reasons) + 1))

    def test_a_dozen_wrong_proofs_end_it_for_good(self):
        messages, reasons = self.meddle("guess", "--patience=12", server_env={})
        self.assertGreater(len(reasons), 2)
        self.assertEqual(messages, 12)

    def test_a_caller_that_stalls_harms_no_stream(self):
        self.meddle("stall")

    def test_a_relay_gains_nothing(self):
        messages, _ = self.meddle("relay")
        self.assertGreaterEqual(messages, 2, "both ends spoke through it")


class Directory(ContainerTest):
    def names(self):
        return sorted(os.listdir(self.site.directory))

    def test_junk_is_left_alone(self):
        for number in range(3000):
            (self.site.directory / f"offer-x{number}").touch()
        (self.site.directory / "offer-loop").symlink_to("offer-loop")
        (self.site.directory / "bell-folder").mkdir()
        os.mkfifo(self.site.directory / "bell-pipe")
        before = self.names()
        self.expect_lanes(self.stream, layouts.bridge(self.site, False), "both")
        self.assertEqual(self.names(), before)

    def test_every_name_taken(self):
        for number in range(0x10000):
            (self.site.directory / f"offer-s{number:04x}").symlink_to("/dev/null")
        client, server = self.stream(layouts.bridge(self.site, False), "upload", *BRIEFLY)
        self.assert_on_tcp(client, server)
        self.assertIn("bad-directory", reasons_of(client))

    def test_missing_closed_or_full(self):
        layout = layouts.bridge(self.site, False)
        full = self.site.folder / "full"
        closed = self.site.folder / "closed"
        closed.mkdir(0o555)
        full.mkdir()
        LOCAL.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=1,mode=1777", "full", full])
        self.site.callback(LOCAL.run, ["umount", full])
        for path in (self.site.folder / "missing", closed, full):
            with self.subTest(path.name):
                env = self.site.env({"RSPRELOAD_DIR": str(path)})
                ends = self.stream(layout, "both", "--patience=0.3", client_env=env, server_env=env)
                self.assert_on_tcp(*ends)
                self.assertIn("bad-directory", reasons_of(ends[0]))

    def test_a_path_too_long_for_a_socket(self):
        path = self.site.folder / ("long " * 40)
        path.mkdir()
        path.chmod(0o1777)
        env = self.site.env({"RSPRELOAD_DIR": str(path)})
        layout = layouts.bridge(self.site, False)
        self.expect_lanes(self.stream, layout, "both", client_env=env, server_env=env)

    def test_without_one(self):
        env = self.site.env({"RSPRELOAD_DIR": ""})
        layout = layouts.bridge(self.site, False)
        ends = self.stream(layout, "both", "--patience=0.3", client_env=env, server_env=env)
        self.assert_on_tcp(*ends)
        for end in ends:
            self.assertEqual(set(reasons_of(end)), {"no-directory"})

    def test_a_program_that_ends_during_its_offer_leaves_nothing(self):
        layout = layouts.bridge(self.site, False)
        server = self.start(layout.server, self.script("watcher.py", "echo", "0.0.0.0", PORT), {})
        server.wait_for_port(PORT)
        client = self.start(layout.client, self.script("watcher.py", "chat", layout.address, PORT))
        wait_until(self.names, "an offer", 10)
        client.finish()
        self.assertEqual(self.names(), [])

    def test_killed_containers_leave_nothing_that_grows(self):
        layout = layouts.bridge(self.site, False)
        for _ in range(5):
            stale = self.names()
            client, server = self.stream(layout, "upload", server_env={})
            wait_until(lambda old=stale: set(self.names()) - set(old), "an offer", 10)
            client.stop(signal.SIGKILL)
            server.wait()
            self.assertLessEqual(len(self.names()), 1)
        self.expect_lanes(self.stream, layout, "both")
        self.assertEqual(self.names(), [])


class Unnoticed(ContainerTest):
    def test_a_plain_peer_gets_just_the_stream(self):
        layout = layouts.published(self.site, False)
        for plain in ("client_env", "server_env"):
            with self.subTest(plain):
                ends = self.stream(layout, "both", *BRIEFLY, **{plain: {}})
                self.assert_on_tcp(*ends)
                self.assertIn("peer-silent", reasons_of(ends[0]) + reasons_of(ends[1]))

    def start_echo(self, layout):
        server = self.start(layout.server, self.script("watcher.py", "echo", "0.0.0.0", PORT))
        server.wait_for_port(PORT)
        return server

    def run_watcher(self, layout, role, *more):
        command = self.script("watcher.py", role, layout.address, layout.port, *more)
        client = self.start(layout.client, command)
        client.finish()
        return client

    def test_no_wait_sees_a_stamp(self):
        layout = layouts.bridge(self.site, False)
        self.start_echo(layout)
        self.run_watcher(layout, "watch", 20)

    def test_no_wait_sees_the_stamp_of_a_retransmission(self):
        layout = layouts.routed(self.site, False)
        every_other = "tcp flags & psh == psh numgen inc mod 2 == 0 drop"
        rule = f"tcp dport {PORT} {every_other}"
        add_rules(LOCAL, f"chain lose {{ type filter hook forward priority 0; {rule}; }}")
        self.start_echo(layout)
        self.run_watcher(layout, "watch")

    def test_the_program_still_gets_its_own_stamps_and_syn(self):
        layout = layouts.bridge(self.site, False)
        server = self.start_echo(layout)
        self.run_watcher(layout, "stamp")
        self.run_watcher(layout, "chat")
        self.assertIn("unproved", reasons_of(server))
        wait_until(lambda: server.output.count("\n") == 2, "both reports")
        self.assertEqual(server.output, "SYN of 60 bytes, then 0\n" * 2)


if __name__ == "__main__":
    main()
