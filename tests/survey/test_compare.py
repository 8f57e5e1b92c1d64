"""`rspreload compare`."""

import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

from command.harness import RSPRELOAD, environment
from containers.namespaces import Site
from support import PEER, preload_env, rdma_packets, tcp_segments, wait_until
from survey.harness import ServiceTest, main
from survey.test_survey import MixedHost, by_port

# Connections, requests on each, and microseconds between requests.
STEADY, FLAT_OUT = (32, 0, 1000), (48, 0, 0)
RLIMIT_LOCKS = 10


def is_off(pid):
    limit = resource.prlimit(pid, RLIMIT_LOCKS)[0]
    return limit != resource.RLIM_INFINITY and limit % 2 == 1


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Comparing(ServiceTest):
    def start_service(self, *options, shape=STEADY, plain_peer=False):
        server, port = self.serve(*options, env=preload_env())
        self.client = self.ask(port, shape, None if plain_peer else preload_env())
        return server.pid

    def compare(self, pid, seconds):
        command = [RSPRELOAD, "compare", "--json", "--seconds", str(seconds), str(pid)]
        done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, check=False)
        report = json.loads(done.stdout)
        self.assertEqual(done.returncode, report["verdict"] is None)
        self.assertIsNone(self.client.status, "the client has had a wrong answer")
        return report


class Compare(Comparing):
    def start_compare(self, pid):
        """Returns in the middle of a long round with lanes off, and with its own process group."""
        command = [RSPRELOAD, "compare", "--seconds", "13", str(pid)]
        compare = subprocess.Popen(
            command, env=environment(), stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        self.addCleanup(compare.__exit__, None, None, None)
        self.addCleanup(compare.kill)

        def stop_while_off():
            compare.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, compare.pid, os.WSTOPPED)
            if all(map(is_off, [pid, *children(pid)])):
                return True
            compare.send_signal(signal.SIGCONT)
            return False

        wait_until(stop_while_off, "a round with lanes off")
        return compare

    def expect_verdict(self, pid, verdict):
        """A host that stands still for a whole round spoils it, and may leave a tie."""
        for seconds in 2, 6, 18:
            output = self.compare(pid, seconds)
            if output["verdict"] not in (None, "tie"):
                break
        self.assertEqual(output["verdict"], verdict, output)
        return output

    def test_gain_by_the_rate(self):
        pid = self.start_service("slow-off")
        report = self.expect_verdict(pid, "gain")
        self.assertEqual(report["unit"], "request")
        self.assertGreater(report["lane_share"]["on"], 0)
        self.assertLess(report["lane_share"]["off"], 0.1)
        self.assertFalse(is_off(pid))

    def test_loss_by_the_cpu_of_workers(self):
        pid = self.start_service("forks", "costly-on", shape=(8, 0, 10000))
        [worker, *others] = children(pid)
        self.rspreload("off", str(worker))
        report = self.expect_verdict(pid, "loss")
        self.assertEqual(report["processes"], 9)
        self.assertGreater(report["cpu_us"]["on"]["median"], 150)
        self.assertEqual([each for each in [pid, worker, *others] if is_off(each)], [worker])

    def test_a_plain_peer_is_no_gain_even_if_the_rate_rises(self):
        pid = self.start_service("slow-off", "name=a\x1b[2J", plain_peer=True)
        text, shown = self.on_terminal("compare", "--seconds", 3, pid)
        self.assertRegex(text, r"\ntie: its traffic stays on TCP either way\n$")
        self.assertRegex(text, r"\nbytes on lanes +0% +0%\n")
        self.assertNotIn("\x1b", text)
        self.assertRegex(shown, r"\rround 24 of 24: lanes o.*\r +\r$")

    def test_no_verdict_without_traffic(self):
        server, _ = self.serve(env=preload_env())
        report = self.report("compare", server.pid, status=1)
        self.assertIsNone(report["verdict"])
        self.assertIn("no traffic", report["text"])

    def test_no_verdict_with_little_traffic(self):
        pid = self.start_service(shape=(1, 0, 200_000))
        output, _ = self.rspreload("compare", "--seconds", "1", str(pid), status=1)
        self.assertRegex(output, "^no verdict: ")

    def test_it_restores_the_service_when_it_is_ended(self):
        server, port = self.serve("orphans", env=preload_env())
        self.ask(port, STEADY, preload_env())
        for number in signal.SIGKILL, signal.SIGTERM:
            compare = self.start_compare(server.pid)
            server.wait_for_output("orphan ")
            orphan = int(re.search(r"orphan (\d+)", server.output)[1])
            os.killpg(compare.pid, number)
            compare.send_signal(signal.SIGCONT)
            compare.communicate()
            self.assertEqual(compare.returncode, -number)
            self.assertFalse(is_off(server.pid))
            self.assertFalse(is_off(orphan))
        os.kill(orphan, signal.SIGKILL)

    def test_it_restores_new_workers_and_outlives_its_restorer(self):
        server, port = self.serve("forks", env=preload_env())
        self.ask(port, (2, 0, 1000), preload_env())
        compare = self.start_compare(server.pid)
        self.ask(port, (2, 0, 1000), preload_env())
        self.assertEqual(list(map(is_off, children(server.pid))), [True] * 4)
        for other in server.pid, children(server.pid)[0]:
            self.assertIn("another", self.rspreload("compare", str(other), status=1)[1])
        os.kill(children(compare.pid)[0], signal.SIGKILL)
        compare.terminate()
        compare.send_signal(signal.SIGCONT)
        self.assertIn("as it was found", compare.communicate()[1])
        self.assertFalse(any(map(is_off, [server.pid, *children(server.pid)])))

    def test_an_order_that_comes_meanwhile_stands(self):
        pid = self.start_service()
        compare = self.start_compare(pid)
        self.rspreload("off", str(pid))
        compare.send_signal(signal.SIGCONT)
        self.assertIn("that order stands", compare.communicate()[1])
        self.assertEqual(compare.returncode, 1)
        self.assertTrue(is_off(pid))

    def test_bad_arguments(self):
        for words in [], ["redis"], ["0"], ["1", "2"], ["--seconds", "-1", "1"]:
            self.assertIn("Usage: rspreload comp", self.rspreload("compare", *words, status=2)[1])
        self.assertIn("no process", self.rspreload("compare", "4000000", status=1)[1])
        plain = str(self.serve()[0].pid)
        self.assertIn("does not run the preload", self.rspreload("compare", plain, status=1)[1])


class Verdicts(Comparing, MixedHost):
    def test_a_plain_peer_ties_in_19_runs_of_20(self):
        pid = self.start_service(shape=FLAT_OUT, plain_peer=True)
        verdicts = [self.compare(pid, 3)["verdict"] for _ in range(20)]
        self.assertGreaterEqual(verdicts.count("tie"), 19, verdicts)

    def test_what_the_survey_puts_first_gains_under_its_rules(self):
        with Site() as site:
            self.start_mixed_host(site)
            server, port = self.serve()
            self.ask(port, FLAT_OUT)
            report = self.report("survey", "--seconds", 2)
            self.stop_all()
        self.assertEqual(report["services"][0]["port"], port)
        env = preload_env(";".join(report["rules"]))
        server, _ = self.serve(env=env, port=port)
        self.client = self.ask(port, FLAT_OUT, env)
        report = self.compare(server.pid, 20)
        self.assertEqual(report["verdict"], "gain")
        self.assertAlmostEqual(report["bytes_per_unit"], 200, delta=10)
        segments, before = tcp_segments(), self.requests(server.pid)
        wait_until(lambda: self.requests(server.pid) > before + 100_000, "more requests")
        self.assertLess(tcp_segments() - segments, 100_000)

    def requests(self, pid):
        rows = self.report("status", pid)["connections"]
        return sum(row["lane_sent"] + row["tcp_sent"] for row in rows) // 100


class Verbs(Comparing):
    def test_survey_and_compare_between_hosts(self):
        here, shape = os.environ["TEST_RDMA_ADDRESS"], (8, 0, 0)
        _, port = self.serve()
        self.ask(port, shape, to=here, host=PEER)
        service = by_port(self.report("survey", "--seconds", 2))[port]
        self.assertEqual(service["peers"], {"here": 0, "container": 0, "rdma": 8, "elsewhere": 0})
        self.assertIn(service["outlook"], ("gain", "little"))
        self.stop_all()

        env = preload_env("auto any *:* key=none")
        server, port = self.serve(env=env)
        self.client = self.ask(port, shape, env, to=here, host=PEER)

        def transports():
            return {row["transport"] for row in self.report("status", server.pid)["connections"]}

        # The share of the first round is what later ones wait for.
        wait_until(lambda: transports() == {"verbs"}, "every lane")
        packets = rdma_packets()
        report = self.compare(server.pid, 13)
        on_lanes = sum(each["lane_bytes"] for each in report["rounds"])
        self.assertGreater(rdma_packets() - packets, on_lanes / 200)
        self.assertGreater(report["lane_share"]["on"], 0.9, report)
        self.assertLess(report["lane_share"]["off"], 0.05, report)
        self.assertFalse(is_off(server.pid))


if __name__ == "__main__":
    main()
