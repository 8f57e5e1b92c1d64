"""A small Go program, dynamic and static: its lanes, and what must stay as it is without them."""

import os
import sys
from pathlib import Path

from apps.scenario import MIB, PATIENCE, PROGRAMS, amount, main
from go.common import DYNAMIC, RSPRELOAD, RUN_GO, STATIC
from go.scenario import WORK, GoScenario
from support import LOCAL


class EitherKind:
    program: Path

    def beside_lanes(self, mode):
        server = self.echo_server(*RUN_GO, self.program)
        self.expect_lanes([*RUN_GO, self.program, mode, *server, WORK], share=0.5)

    def test_both_ends(self):
        server = self.echo_server(*RUN_GO, self.program)
        self.expect_lanes([*RUN_GO, self.program, "client", *server, 2 * WORK])

    def test_peers_that_use_libc(self):
        work = amount(96, 16) * MIB
        server = self.echo_server(sys.executable, PROGRAMS / "asyncio_echo.py")
        self.expect_lanes([*RUN_GO, self.program, "client", *server, work], share=0.2)
        server = self.echo_server(*RUN_GO, self.program)
        self.expect_lanes([sys.executable, PROGRAMS / "echo_client.py", *server, work], share=0.2)

    def test_children(self):
        self.beside_lanes("children")

    def test_signals(self):
        self.beside_lanes("signals")

    def test_profiling(self):
        self.beside_lanes("profile")

    def test_profiling_across_a_spawn(self):
        LOCAL.run([*RUN_GO, self.program, "profile-spawns"], self.site.env())

    def test_threads_end(self):
        self.beside_lanes("threads")

    def test_no_thread_keeps_dropped_rights(self):
        server = self.echo_server(*RUN_GO, self.program)
        client = self.start_client([*RUN_GO, self.program, "rights", *server, amount(4, 2)])
        if os.geteuid():
            client.wait_for_output("panic: ")
            self.assertRegex(client.errors, "panic: (operation not permitted|invalid argument)")
        else:
            client.finish(PATIENCE)

    def test_it_knows_itself(self):
        # By a link, by the search path, and with arguments that look like options.
        link = self.site.folder / f"link-{self.program.name}"
        link.symlink_to(self.program)
        env = self.site.env() | {"PATH": f"{link.parent}:{os.environ['PATH']}"}
        command = [link.name, "itself", "--go", ""]
        alone = LOCAL.run(command, {"PATH": env["PATH"]}, stdin=b"the end")
        self.assertIn(f'"{self.program}"', alone)
        self.assertEqual(LOCAL.run([*RUN_GO, *command], env, stdin=b"the end"), alone)

    def test_summary(self):
        server = self.echo_server(*RUN_GO, self.program)
        command = [RSPRELOAD, "run", "--summary", "--go", self.program, "client", *server, WORK]
        client = self.start_client(command)
        client.finish()
        self.assertRegex(client.errors, r"(shm|tcp) +[1-4] ")
        self.assertNotIn("PROBLEM process", self.doctor())

    def test_untouched_unless_asked(self):
        server = self.echo_server(self.program)
        command = [self.program, "client", *server, 16 * MIB]
        self.expect_tcp([*RUN_GO, *command])
        self.assertNotIn("rspreload-go", LOCAL.read(f"/proc/{self.server.pid}/maps"))
        self.assertRegex(self.doctor(), "PROBLEM process: .* Go program.*run --go")
        self.assertIn("run --go", self.expect_tcp([RSPRELOAD, "run", *command]))

    def stays_on_tcp(self, cause, *command):
        server = self.echo_server(*command)
        errors = self.expect_tcp([*command, "client", *server, 16 * MIB])
        self.assertRegex(self.doctor(), f"PROBLEM process: .* Go program .*{cause}")
        return errors

    def changed(self, old, new):
        content = self.program.read_bytes()
        self.assertIn(old, content)
        return self.site.write(self.id(), content.replace(old, new), 0o755)

    def test_unknown_version(self):
        program = self.changed(b"go1.", b"go2.")
        self.assertIn("version", self.stays_on_tcp("version", *RUN_GO, program))

    def test_unknown_code(self):
        # Another encoding of `mov %rbx, %rdi`, so the program still runs.
        program = self.changed(b"\x48\x89\xdf\x0f\x05", b"\x48\x8b\xfb\x0f\x05")
        self.assertIn("runtime", self.stays_on_tcp("runtime", *RUN_GO, program))

    def test_unknown_names(self):
        program = self.changed(b"runtime.exitThread\0", b"runtime.endsThread\0")
        self.assertIn("runtime", self.stays_on_tcp("runtime", *RUN_GO, program))

    def test_a_sandbox_that_forbids_new_code(self):
        self.stays_on_tcp("sandbox", STATIC, "under", "no-new-code", *RUN_GO, self.program)


class Dynamic(EitherKind, GoScenario):
    program = DYNAMIC

    def test_the_variable(self):
        server = self.echo_server(self.program, RSPRELOAD_GO="1")
        command = [self.program, "client", *server]
        self.expect_lanes([*command, WORK], share=0.5, RSPRELOAD_GO="1")
        self.expect_tcp([*command, 16 * MIB], RSPRELOAD_GO="0")


class Static(EitherKind, GoScenario):
    program = STATIC

    def test_a_filter_of_its_own(self):
        self.beside_lanes("filter")

    def test_a_file_that_may_not_be_run_is_refused(self):
        program = self.site.write(self.id(), self.program.read_bytes(), 0o644)
        with LOCAL.start([*RUN_GO, program, "describe"], self.site.env()) as run:
            self.assertEqual(run.wait(), 126)
            self.assertIn("Permission denied", run.errors)

    def test_a_file_keeps_its_privileges(self):
        program = self.site.write(self.id(), self.program.read_bytes(), 0o755)
        groups = set(os.getgroups()) - {os.getgid()}
        try:
            os.chown(program, -1, min(groups, default=65534))
        except OSError:
            # No other group can be had, and then the bit changes nothing.
            self.assertEqual(program.stat().st_gid, os.getgid())
        program.chmod(0o2755)
        alone = LOCAL.run([program, "group"])
        self.assertEqual(LOCAL.run([*RUN_GO, program, "group"], self.site.env()), alone)

    def test_a_direct_rule_does_not_apply(self):
        rules = {"RSPRELOAD_RULES": "direct any *:*"}
        server = self.echo_server(*RUN_GO, self.program, **rules)
        self.expect_tcp([*RUN_GO, self.program, "client", *server, 16 * MIB], **rules)

    def test_a_sandbox_that_forbids_libcs_threads(self):
        self.stays_on_tcp("sandbox", STATIC, "under", "no-libc-threads", *RUN_GO, self.program)


if __name__ == "__main__":
    main()
