"""`rspreload run` as a launcher."""

import os
import signal
import subprocess
import sys
import unittest

from command.harness import CommandTest, environment
from support.product import build_path

PRELOAD = str(build_path("preload/librspreload.so").resolve())
MODES = (["run"], ["run", "--summary"])


class Run(CommandTest):
    def test_other_preloads_stay_and_ours_is_added_once(self):
        others = environment().get("LD_PRELOAD", "libm.so.6")
        for before in (others, f"{others}:{PRELOAD}"):
            output = self.rspreload("run", "printenv", "LD_PRELOAD", LD_PRELOAD=before)[0]
            self.assertEqual(output, f"{others}:{PRELOAD}\n")

    def test_the_status_is_the_programs(self):
        for mode in MODES:
            self.rspreload(*mode, "sh", "-c", "exit 42", status=42)
            self.rspreload(*mode, "sh", "-c", "kill -USR1 $$", status=-signal.SIGUSR1)
            self.rspreload(*mode, "no-such-program", status=127)
            self.rspreload(*mode, self.write("plain", ""), status=126)

    def test_signals_reach_the_program(self):
        for mode in MODES:
            process = self.start(*mode, "sh", "-c", "trap 'exit 7' TERM; echo; read line")
            process.stdout.readline()
            process.terminate()
            self.assertEqual(process.wait(60), 7)

    def test_bad_rules_start_nothing(self):
        for option in (["--rule", "auto any *:0"], ["--rules", "absent"]):
            output, errors = self.rspreload("run", *option, "echo", "ran", status=125)
            self.assertEqual(output, "")
            self.assertIn("error", errors)

    def test_rules_hold_from_any_directory(self):
        self.rspreload("keygen", "my key")
        self.write("r", 'auto any *:1 key="my key"')
        show = ["sh", "-c", 'echo "$RSPRELOAD_RULES|$RSPRELOAD_CONFIG"']
        output = self.rspreload("run", "--rules", "r", *show, RSPRELOAD_RULES="tcp any *:*")[0]
        self.assertEqual(output, f"|{self.folder}/r\n")
        output = self.rspreload("run", "--rules", "r", "--rule", "tcp any *:2", *show)[0]
        self.assertEqual(output, f'tcp any *:2;auto any *:1 key="{self.folder}/my key";|\n')

    def test_the_preload_refuses_bad_rules_in_one_line(self):
        rules = self.write("r", "auto any *:1\nauto any *:0\nworse\n")
        program = [sys.executable, "-Sc", "import socket; socket.socket(); print('ran')"]
        output, errors = self.rspreload(
            "run", "--", *program, RSPRELOAD_CONFIG=rules, RSPRELOAD_LOG="error"
        )
        self.assertEqual(output, "ran\n")
        self.assertRegex(errors, rf"^rspreload\[\d+\]: {rules}:2: bad port '0'.*\n$")

    def compile(self, name, source, *flags):
        program = str(self.folder / name)
        source += "int main(void) { return 0; }"
        subprocess.run(["cc", "-xc", "-", "-o", program, *flags], input=source.encode(), check=True)
        return program

    def test_it_warns_of_programs_that_ignore_the_preload(self):
        static = self.compile("static", "", "-static")
        go = self.compile("go", '__attribute__((section(".go.buildinfo"))) char mark = 1;')
        script = self.write("script", f"#!{static}\n", 0o755)
        for program, cause in ((static, "statically"), (script, "statically"), (go, "Go prog")):
            self.assertIn(cause, self.rspreload("run", program)[1])
        plain = self.compile("plain", "")
        self.assertEqual(self.rspreload("run", plain)[1], "")
        # Root can make a program that is set-uid to another; for others, the system has one.
        if os.getuid() == 0:
            os.chown(plain, 65534, -1)
            os.chmod(plain, 0o4755)
        command = [plain] if os.getuid() == 0 else ["su", "--version"]
        self.assertIn("set-uid", self.rspreload("run", *command)[1])


if __name__ == "__main__":
    unittest.main()
