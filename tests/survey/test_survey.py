"""`rspreload survey`."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from command.harness import RSPRELOAD, environment
from containers.namespaces import Site, add_rules, address, configure
from support import LOCAL, build_path, free_port, preload_env, wait_until
from survey.harness import STATIC_ECHO, ServiceTest, main

# Connections, requests on each, and microseconds between requests.
BUSIEST, BUSY, LIGHT = (60, 0, 10000), (20, 0, 10000), (1, 0, 10000)
SHORT, SPARSE = (1, 1, 10000), (1, 0, 300_000_000)
# A sock_diag socket in the groups for destroyed TCP sockets.
SUBSCRIBED = re.compile(r"^\S+ +4 +\d+ +0*5 ", re.MULTILINE)
BURST_PAUSE = 0.25
MANY_CLOSINGS = 6000
NOBODY = 65534
ODD_NAME = 'a\x1b[2J";\nauto'

# It has a connection for each line of its input, to the port and with the requests named there.
COUNTED = """
import socket, sys
for line in sys.stdin:
    port, requests = map(int, line.split())
    with socket.create_connection(("127.0.0.1", port)) as end:
        for _ in range(requests):
            end.sendall(bytes(100))
            end.recv(100, socket.MSG_WAITALL)
"""

HOARDER = """
import socket, sys, time
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
ends = [(socket.create_connection(listener.getsockname()), listener.accept())
        for _ in range(int(sys.argv[2]))]
print("ready", flush=True)
time.sleep(600)
"""


def by_port(report):
    return {service["port"]: service for service in report["services"]}


def places(service):
    return [place for place, count in service["peers"].items() if count]


def has_real_users():
    return "4294967295" in Path("/proc/self/uid_map").read_text()


def once_gaining(survey, *ports):
    """Repeats a survey while the clients of these ports, the busiest first, lack a core."""
    for _ in range(10):
        report = survey()
        best = [each["port"] for each in report["services"] if each["outlook"] == "gain"]
        if [port for port in best if port in ports] == list(ports):
            break
    return report


class MixedHost(ServiceTest):
    def start_mixed_host(self, site, env=None):
        """Returns each kind of service's server and port."""
        container, far = site.attach(1, 2), site.attach(2, 2)
        add_rules(
            LOCAL,
            "chain far { type nat hook input priority 100; "
            f"ip saddr {address(2, 2)} snat ip to 192.0.2.7; }}",
        )
        configure(LOCAL, f"route add 192.0.2.7 via {address(2, 2)}")
        services = {}
        for kind, shape, serving, asking in [
            ("idle", None, {}, {}),
            ("sparse", SPARSE, {}, {}),
            ("short", SHORT, {}, {}),
            ("static", LIGHT, {"program": STATIC_ECHO}, {}),
            ("static client", LIGHT, {}, {"program": STATIC_ECHO}),
            ("far", LIGHT, {}, {"host": far, "to": address(2, 1)}),
            ("light", LIGHT, {}, {"to": "::1"}),
            ("container", BUSY, {"host": container}, {"to": address(1, 2)}),
            ("busiest", BUSIEST, {}, {}),
        ]:
            # What stands for another host shares no directory with this one.
            apart = {"RSPRELOAD_DIR": ""} if env and kind == "far" else {}
            services[kind] = self.serve(env=env, **serving)
            if shape:
                self.ask(services[kind][1], shape, env and env | apart, **asking)
        return services

    def survey_mixed_host(self):
        """Returns each kind's entry, in the report's order, and the rules."""
        with Site() as site:
            services = self.start_mixed_host(site)
            busy = [services[kind][1] for kind in ("busiest", "container")]
            report = once_gaining(lambda: self.report("survey", "--seconds", 1), *busy)
            for server, port in services.values():
                self.assertEqual(by_port(report)[port]["pid"], server.pid)
            self.stop_all()
        kinds = {port: kind for kind, (_, port) in services.items()}
        found = {kinds[service["port"]]: service for service in report["services"]}
        self.assertEqual(len(report["services"]), len(kinds))
        return found, report["rules"]


class Survey(MixedHost):
    def lane_share(self, server):
        rows = self.report("status", server.pid)["connections"]
        return sum(row["transport"] == "shm" for row in rows) / max(len(rows), 1)

    def start_survey(self, seconds):
        """It stands still until finish_survey(), and the kernel keeps its notices."""
        survey = self.start("survey", "--seconds", str(seconds), "--json")
        wait_until(lambda: SUBSCRIBED.search(LOCAL.read("/proc/net/netlink")), "the survey")
        survey.send_signal(signal.SIGSTOP)
        return survey

    def finish_survey(self, survey):
        survey.send_signal(signal.SIGCONT)
        return json.loads(survey.communicate()[0])

    def test_a_mixed_host(self):
        found, rules = self.survey_mixed_host()
        self.assertEqual(
            [(kind, service["outlook"], places(service)) for kind, service in found.items()],
            [
                ("busiest", "gain", ["here"]),
                ("container", "gain", ["container"]),
                ("light", "little", ["here"]),
                ("static", "obstacle", ["here"]),
                ("static client", "client-obstacle", ["here"]),
                ("far", "elsewhere", ["elsewhere"]),
                ("short", "short", ["here"]),
                ("sparse", "idle", ["here"]),
                ("idle", "idle", []),
            ],
        )
        self.assertEqual(found["busiest"]["open"], BUSIEST[0])
        self.assertIsNone(found["busiest"]["lifetime_seconds"])
        self.assertLess(found["short"]["lifetime_seconds"], 1)
        self.assertEqual([each["program"] for each in found["container"]["clients"]], ["echo"])
        self.assertIsNotNone(found["container"]["container_pid"])
        for kind, end in ("static", "service"), ("static client", "client"):
            [obstacle] = found[kind]["obstacles"]
            self.assertEqual((obstacle["obstacle"], obstacle["end"]), ("static", end))
        ports = [found[kind]["port"] for kind in ("busiest", "container")]
        self.assertEqual(rules, [f"auto any *:{port}" for port in ports])

        # With the preload everywhere, those that were put first leave TCP, and no other can.
        with Site() as site:
            services = self.start_mixed_host(site, site.env())
            for kind in "busiest", "container":
                wait_until(lambda kind=kind: self.lane_share(services[kind][0]) > 0.5, kind)
            for kind in "static client", "far", "short", "sparse":
                self.assertEqual(self.lane_share(services[kind][0]), 0, kind)
            self.stop_all()

    def test_short_connections_are_counted_exactly(self):
        _, port = self.serve()
        _, paying = self.serve()
        survey = self.start_survey(2)
        script = f"{port} 3\n" * 20 + f"{paying} 50\n" * 2
        LOCAL.run([sys.executable, "-Sc", COUNTED], stdin=script.encode())
        report = self.finish_survey(survey)
        service = by_port(report)[port]
        self.assertEqual(service["peers"]["here"], 20)
        self.assertAlmostEqual(service["requests_per_second"] * report["seconds"], 60, delta=2)
        self.assertAlmostEqual(service["bytes_per_second"] * report["seconds"], 12000, delta=100)
        self.assertEqual(service["outlook"], "short")
        self.assertEqual(by_port(report)[paying]["outlook"], "little")

    def test_a_backlog_of_closings_is_counted_or_owned_up_to(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            survey = self.start_survey(2)
            for _ in range(MANY_CLOSINGS):
                with socket.create_connection(listener.getsockname()) as end:
                    end.send(b"x")
                    with listener.accept()[0] as far:
                        far.recv(1)
            time.sleep(2)
            report = self.finish_survey(survey)
        [service] = report["services"]
        seen = service["peers"]["here"] + report["missed_closings"]
        self.assertGreaterEqual(seen, MANY_CLOSINGS * 0.9)

    def test_a_client_with_a_low_port_is_no_service(self):
        with socket.create_server(("0.0.0.0", 0)) as listener:
            port = listener.getsockname()[1]
            with socket.create_connection(("127.0.0.1", port), None, ("127.0.0.1", 2000)):
                services = self.report("survey", "--seconds", 1)["services"]
        self.assertEqual([service["port"] for service in services], [port])

    def test_the_text_is_safe_and_its_rules_pass_the_check(self):
        _, port = self.serve(f"name={ODD_NAME}")
        self.ask(port, BUSIEST)
        for _ in range(10):
            text, shown = self.on_terminal("survey", "--seconds", 1)
            if "Would gain, best first" in text:
                break
        self.assertRegex(shown, r"^\rwatching .* 1 s left.*\r +\r$")
        self.assertIn(r"a\x1b[2J", text)
        self.assertNotIn("\x1b", text)
        rules = re.search(r"at both ends:\n\n(.*?\n)(\n|$)", text, re.DOTALL)[1]
        self.assertRegex(rules, rf"^auto any \*:{port} +# \w+\n$")
        output, errors = self.rspreload("check", self.write("rules.conf", rules))
        self.assertIn("1 rule, no errors", output)
        self.assertEqual(errors, "")

    def test_the_rules_in_force_and_the_preload_are_heeded(self):
        (_, kept), (_, named), (_, unnamed) = (self.serve(f"name={ODD_NAME}") for _ in range(3))
        _, loaded = self.serve(env=preload_env())
        for port in kept, named, unnamed:
            self.ask(port, BUSIEST)
        rules = f"tcp listen *:{kept}; auto any *:{named}; tcp any *:* program=other"
        report = once_gaining(
            lambda: self.report("survey", "--seconds", 1, RSPRELOAD_RULES=rules), unnamed
        )
        services = by_port(report)
        self.assertEqual(services[kept]["outlook"], "tcp-rule")
        self.assertEqual(services[loaded]["outlook"], "preloaded")
        self.assertEqual(services[named]["rule"], f"RSPRELOAD_RULES:2: auto any *:{named}")
        self.assertEqual(services[named]["program"], ODD_NAME)
        self.assertEqual(report["rules"], [f"auto any *:{unnamed}"])

    def test_without_rights_it_says_what_it_cannot_see(self):
        with Site() as site:
            _, port = self.serve()
            _, inner = self.serve(host=site.attach(1, 2))
            self.ask(port, BUSIEST)
            self.ask(inner, BUSY, to=address(1, 2))
            user = [f"--reuid={NOBODY}"] if has_real_users() else []
            drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *user]
            command = [*drop, site.copy(RSPRELOAD), "survey", "--seconds", "1", "--json"]
            report = once_gaining(
                lambda: json.loads(subprocess.check_output(command, env=environment())), port
            )
            self.stop_all()
        services = by_port(report)
        self.assertEqual((services[port]["outlook"], services[port]["program"]), ("gain", None))
        self.assertEqual(services[port]["user"], 0)
        self.assertEqual(services[inner]["role"], "connect")
        self.assertEqual(places(services[inner]), ["container"])
        self.assertEqual(report["unseen_networks"], 1)
        self.assertGreaterEqual(report["unseen_processes"], 4)

    def test_large_replies_with_long_pauses_are_no_gain(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            survey = self.start_survey(2)
            end = socket.create_connection(listener.getsockname())
            with end, listener.accept()[0] as far:
                for _ in range(64):
                    far.sendall(bytes(1 << 15))
                    end.recv(1 << 15, socket.MSG_WAITALL)
                time.sleep(BURST_PAUSE * 1.2)
                [service] = self.finish_survey(survey)["services"]
        self.assertEqual(service["outlook"], "not-busy")

    def test_bad_arguments(self):
        for words in ["--seconds", "0"], ["--seconds", "1x"], ["--seconds"], ["redis"], ["--all"]:
            self.assertIn("Usage: rspreload survey", self.rspreload("survey", *words, status=2)[1])


class Go(ServiceTest):
    def test_a_go_program_is_pointed_to_run_go(self):
        port = free_port()
        command = [build_path("tests/go/peer-static"), "server", "127.0.0.1", port]
        self.run_on(LOCAL, command, None).wait_for_port(port)
        self.ask(port, BUSIEST)
        [service] = once_gaining(lambda: self.report("survey", "--seconds", 1), port)["services"]
        self.assertEqual(service["outlook"], "gain")
        self.assertIn("`rspreload run --go`", service["obstacles"][0]["remedy"])


class Scale(ServiceTest):
    def test_a_hundred_thousand_sockets(self):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        each = min(10_000, (most - 100) // 2)
        ports = [1024 + i for i in range(-(-50_000 // each))]
        for port in ports:
            command = [sys.executable, "-Sc", HOARDER, port, each]
            self.run_on(LOCAL, command, None).wait_for_output("ready", 300)
        _, busy = self.serve()
        self.ask(busy, BUSIEST)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        report = self.report("survey", "--seconds", 2)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"CPU: {after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.2f} s")
        self.assertEqual(report["services"][0]["port"], busy)
        self.assertEqual([by_port(report)[port]["open"] for port in ports], [each] * len(ports))


if __name__ == "__main__":
    main()
