"""The subcommands that need no running program."""

import re
import subprocess
import unittest
from pathlib import Path

from command.harness import CommandTest

COMPLETION = Path(__file__).parents[2] / "preload/command/completion.bash"


class Usage(CommandTest):
    def commands(self):
        names = re.findall(r"(?m)^  (\w+) ", self.rspreload("--help")[0])
        released = "run status off on reload check explain doctor probe keygen import"
        self.assertLessEqual({*released.split()}, {*names})
        return names

    def test_help_and_version(self):
        self.assertRegex(self.rspreload("--version")[0], r"^rspreload \d+\.\d+\.\d+\n$")
        for name in self.commands():
            self.assertIn(f"  {name} ", self.rspreload("--help")[0])
            self.assertIn(f"Usage: rspreload {name} ", self.rspreload(name, "--help")[0])

    def test_bad_usage_is_named(self):
        for words, cause in {
            "": "a command is missing",
            "stat": "unknown command 'stat'",
            "run": "an argument is missing",
            "run --rule": "--rule needs a value",
            "status --jsn": "unknown option --jsn",
            "status -xy": "unknown option -x",
            "status 0": "not a process id",
            "status --json --prometheus": "neither",
            "off": "an argument is missing",
            "on --all 1": "unexpected argument '1'",
            "reload --host": "unknown option --host",
            "reload redis": "not a process id",
            "check a b": "unexpected argument 'b'",
            "explain x any 1.2.3.4:1": "listen or connect",
            "explain x listen ::1:80": "not ADDRESS:PORT",
            "explain x listen 1.2.3.4:1-2": "more than one",
        }.items():
            output, errors = self.rspreload(*words.split(), status=2)
            self.assertEqual(output, "")
            self.assertIn(cause, errors)

    def complete(self, *words):
        script = '. "$0"; COMP_WORDS=(x "$@") COMP_CWORD=$#; _rspreload; echo "${COMPREPLY[@]}"'
        command = ["bash", "-c", script, COMPLETION, *words]
        return subprocess.check_output(command, cwd=self.folder, text=True).split()

    def test_completion(self):
        self.write("my.conf", "")
        self.assertEqual(self.complete(""), self.commands())
        self.assertEqual(self.complete("status", "--j"), ["--json"])
        self.assertEqual(self.complete("reload", "--a"), ["--all"])
        self.assertIn("1", self.complete("off", "1"))
        self.assertEqual(self.complete("run", "--rules", "my"), ["my.conf"])
        self.assertIn("sleep", self.complete("run", "--", "slee"))
        self.assertEqual(self.complete("run", "cat", "my"), ["my.conf"])


class Check(CommandTest):
    def test_every_error_has_a_line_and_a_hint(self):
        self.write("r", "auto any *:0\nauto any *:1 key=none\n\nfast\x1b[2J any *:*\n")
        output, errors = self.rspreload("check", "r", status=1)
        self.assertRegex(
            errors,
            r"^r:1: error: bad port '0'.*\n +hint: .*\n"
            r"r:4: error: unknown action 'fast\\x1b\[2J'\n +hint: .*\n$",
        )
        self.assertIn("2 errors", output)

    def test_rules_that_can_never_match(self):
        for rules, never in {
            "tcp any *:*; tcp listen 10.0.0.1:80": True,
            "tcp listen *:80; tcp any *:80": False,
            "tcp listen *:80; tcp connect *:80; tcp any *:80": True,
            "tcp any *:1-5; tcp any *:6-9; tcp any *:3-8": True,
            "tcp any *:1-5; tcp any *:7-9; tcp any *:3-8": False,
            "tcp any 10.0.0.0/8:1; tcp any 10.1.0.0/16:1": True,
            "tcp any 10.1.0.0/16:1; tcp any 10.0.0.0/8:1": False,
            "tcp any 0.0.0.0/0:1; tcp any *:1": False,
            "tcp any *:1 program=pg*; tcp any *:1 program=pgb*": True,
            "tcp any *:1 program=pg?; tcp any *:1 program=pg*": False,
            "tcp any *:1 program=pg*; tcp any *:1": False,
            "tcp any *:1 peer=10.0.0.0/8; tcp any *:1 peer=10.1.1.1": True,
            "tcp any *:1 peer=10.0.0.0/8; tcp any *:1": False,
            "tcp any *:2; tcp connect 10.0.0.1:1 peer=10.0.0.2": True,
        }.items():
            errors = self.rspreload("check", RSPRELOAD_RULES=rules)[1]
            self.assertEqual("can never match" in errors, never, rules)

    def test_a_tcp_rule_that_is_dead_in_part(self):
        for rules, is_named in {
            "auto any 10.0.0.0/8:*; tcp any *:22": True,
            "auto listen *:*; tcp any *:22": True,
            "auto any *:6379; tcp any 10.0.0.5:*": True,
            "auto any *:1-30 program=ssh*; tcp any *:22,40 program=sshd": True,
            "auto any *:6379; tcp any *:*": False,
            "auto any *:6379; tcp any *:22": False,
            "auto any *:* program=psql; tcp any *:22 program=ssh": False,
        }.items():
            errors = self.rspreload("check", RSPRELOAD_RULES=rules)[1]
            self.assertEqual("moves some of what" in errors, is_named, rules)

    def test_doctor_takes_tcp_for_everything_as_meant(self):
        report = self.rspreload("doctor", RSPRELOAD_RULES="tcp any *:*")[0]
        self.assertIn("note    rules: none", report)

    def test_thousands_of_rules_that_thousands_of_others_cover(self):
        singles = [f"tcp any *:{port}" for port in range(1, 2001)]
        ranges = [f"tcp any *:1-{2000 + number % 2} program=p{number}" for number in range(2000)]
        self.write("r", "\n".join(singles + ranges))
        self.assertEqual(self.rspreload("check", "r")[1].count("never match: line 2000 "), 1000)

    def test_an_empty_file_is_named(self):
        self.write("r", "# nothing yet\n")
        self.assertIn("every connection stays on TCP", self.rspreload("check", "r")[1])

    def test_ten_thousand_rules_for_programs(self):
        names = [f"service-{number}-*" for number in range(9999)] + ["service-7-b"]
        self.write("r", "".join(f"tcp any *:* program={name}\n" for name in names))
        [warning] = re.findall("r:.*", self.rspreload("check", "r")[1])
        self.assertRegex(warning, "r:10000: .*never match: line 8 ")

    def test_rivals_are_found_among_hundreds_of_rules(self) -> None:
        long = "x" * 60
        for first, second, verdict in (
            ("tcp any *:995-1005", "tcp any *:7,1000", None),
            ("tcp any *:7,995-1005", "tcp any *:1000,7", "never"),
            ("tcp any 10.16.0.0/12:1", "tcp any 10.31.2.3:1", "never"),
            ("tcp any 10.16.0.0/12:1", "tcp any 10.32.2.3:1", None),
            ("tcp any [fd00::/8]:1", "tcp any [fd12::1]:1", "never"),
            ("tcp any *:1 program=a,*sql", "tcp any *:1 program=psql,a", "never"),
            (f"tcp any *:1 program={long}a*", f"tcp any *:1 program={long}ab", "never"),
            (f"tcp any *:1 program={long}a*", f"tcp any *:1 program={long}b", None),
            ("tcp connect *:1 peer=10.1.0.0/16", "tcp connect 10.1.2.3:1", "never"),
            ("auto any 10.1.2.3:*", "tcp any 10.0.0.0/8:22", "moves"),
            ("auto any *:* program=sshd", "tcp any *:22 program=ssh*", "moves"),
            ("auto listen *:* peer=10.1.2.3", "tcp listen *:22 peer=10.0.0.0/8", "moves"),
        ):
            others = [f"auto any 192.0.2.1:{port}" for port in range(2000, 2200)]
            self.write("r", "\n".join([*others[:63], first, *others[63:], second]))
            found = re.findall(r"(?m)^r:(\d+): warning: (.*)", self.rspreload("check", "r")[1])
            texts = {
                "never": "this rule can never match: line 64 comes first",
                "moves": "line 64 comes first, and moves some of what this rule names",
            }
            self.assertEqual(found, [("202", texts[verdict])] if verdict else [], second)

    def test_mistakes_are_named(self):
        for rule, warning in {
            "*:1 program=a,b; tcp any *:1 program=b": "can never match",
            "10.0.0.1:1 peer=fd00::1": "can never match",
            "239.1.1.1:1": "multicast",
            "10.1.0.0:1": "that one host",
            "*:1 peer=fd00::": "that one host",
            '*:1 program="pgbench psql"': "one name with a space",
            "*:1 program=pgbench+psql": "one name",
            "*:1 program=all": "* stands for all",
            "*:1 program=pg.*": "needs a dot",
            "*:1 program=redis-server.service": "names a unit",
            "*:1 program=server.py": "interpreter",
        }.items():
            self.assertIn(warning, self.rspreload("check", RSPRELOAD_RULES="tcp any " + rule)[1])
        sound = "tcp any *:1 program=python3.*,g++; tcp any *:1 program=g++,cc"
        self.assertEqual(self.rspreload("check", RSPRELOAD_RULES=sound)[1], "")

    def test_explain(self):
        self.write(
            "r",
            "tcp listen *:80 peer=10.0.0.5\nauto any *:80 program=ngin? key=none\n"
            "direct connect [fd00::/8]:https\n",
        )
        for words, answer in {
            "--peer 10.0.0.5 nginx listen 10.0.0.1:80": "r:1: tcp listen",
            "--peer 10.0.0.6 /usr/sbin/nginx listen 10.0.0.1:http": "verbs, with no key",
            "nginx listen *:80": "ask about one with --peer",
            "curl connect 10.0.0.1:80": "No rule of r matches",
            "curl connect [fd00::1]:443": "r:3: direct",
        }.items():
            self.assertIn(answer, self.rspreload("explain", "--rules", "r", *words.split())[0])

    def test_doctor_says_how_to_mend_a_key(self):
        self.rspreload("keygen", "k")
        (self.folder / "k").chmod(0o644)
        output = self.rspreload("doctor", status=1, RSPRELOAD_RULES="auto any *:1 key=k")[0]
        self.assertRegex(output, r"PROBLEM .*everyone can read it\n +to mend: .*chmod")


class Keygen(CommandTest):
    def test_keys_are_private_distinct_and_usable(self):
        for name in "ab":
            self.rspreload("keygen", name)
            self.assertEqual((self.folder / name).stat().st_mode & 0o777, 0o600)
        self.assertNotEqual((self.folder / "a").read_text(), (self.folder / "b").read_text())
        self.rspreload("check", RSPRELOAD_RULES="auto any *:* via=verbs key=a")

    def test_nothing_is_overwritten_or_left(self):
        self.write("old", "precious")
        (self.folder / "link").symlink_to("absent")
        for name in ("old", "link"):
            self.assertIn("never overwritten", self.rspreload("keygen", name, status=1)[1])
        self.assertIn("No such file", self.rspreload("keygen", "no/key", status=1)[1])
        self.assertEqual((self.folder / "old").read_text(), "precious")
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"old", "link"})


class Import(CommandTest):
    def convert(self, text, status):
        output, errors = self.rspreload("import", self.write("old", text), status=status)
        return [line for line in output.splitlines() if not line.startswith("#")], errors

    def test_libsdp(self):
        rules, errors = self.convert(
            "log min-level 9 destination file x\r\nUSE tcp listen * *:22 # ssh\r\n"
            "use both server ttcp* 192.168.1.0/24:5000-5010\nuse sdp connect * fd00::1:*",
            status=0,
        )
        self.assertEqual(
            rules,
            [
                "tcp listen *:22",
                "auto listen 192.168.1.0/24:5000-5010 program=ttcp*",
                "auto connect [fd00::1]:*",
                "auto any *:*",
            ],
        )
        self.assertIn("old:1: logging", errors)

    def test_libvma_names_what_is_lost(self):
        rules, errors = self.convert(
            "application-id redis* *\nuse vma tcp_server *:6379\nuse os tcp_client 10.0.0.1:*:*:*\n"
            "use vma udp_sender *:*\nuse vma tcp_client *:1:10.0.0.2:*\nuse vma tcp_server *:0\n"
            "application-id * B\nuse os tcp_client [::1]:7\nnonsense\n",
            status=1,
        )
        self.assertEqual(
            rules,
            [
                "auto listen *:6379 program=redis*",
                "tcp connect 10.0.0.1:* program=redis*",
                "tcp connect [::1]:7",
                "auto any *:*",
            ],
        )
        for line in (4, 5, 6, 9):
            self.assertIn(f"old:{line}: not carried over", errors)
        self.assertIn("old:7: the id is dropped", errors)

    def test_the_meaning_is_kept(self):
        for text, meaning in {
            "# nothing but comments": ["auto any *:*"],
            "application-id * *\nuse os tcp_server *:22": ["tcp listen *:22", "auto any *:*"],
            "use xlio tcp_server *:6379\nuse os tcp_server *:*\nuse os tcp_client *:*": [
                "auto listen *:6379",
                "tcp listen *:*",
                "tcp connect *:*",
            ],
        }.items():
            self.assertEqual(self.convert(text, status=0)[0], meaning)

    def test_what_is_lost_errs_towards_tcp(self):
        rules = self.convert("use os tcp_client *:22:10.0.0.2:*", status=1)[0]
        self.assertEqual(rules, ["tcp connect *:22", "auto any *:*"])
        self.assertEqual(self.convert("not a configuration", status=1)[0], [])


if __name__ == "__main__":
    unittest.main()
