"""What an operator does to a whole host. It rewrites /etc and /usr, so it runs only in the lab."""

import json
import os
import re
import shutil
import signal
import unittest
from pathlib import Path
from typing import Any

from support import LOCAL, Process, loopback_bytes, rdma_packets, wait_until

assert Path("/.lab/run").is_dir(), "this is not a lab host"
os.environ["PATH"] = "/usr/sbin:/usr/bin:/sbin:/bin"

PACKAGES = Path(os.environ["PACKAGES"])
ADDRESS = os.environ["TEST_RDMA_ADDRESS"]
PRELOAD = "/usr/lib/rspreload/rsocket/librspreload.so"
SETTINGS = Path("/etc/rdma/rsocket")
REQUESTS, VALUE_BYTES = 2000, 8192
PATIENCE = 900
# An emulated host can stand still for longer than pairing waits.
OVER_VERBS = "auto any *:* via=verbs timeout=20s\n"


class HostCase(unittest.TestCase):
    def shell(self, command: str) -> str:
        """It must succeed, and print no error."""
        with LOCAL.start(f"set -e; {command}") as process:
            output = process.finish(PATIENCE)
            self.assertEqual(process.errors, "", command)
            return output

    def install_deb(self) -> None:
        LOCAL.run(f"dpkg --no-triggers --install {PACKAGES}/*.deb", timeout=PATIENCE)
        self.addCleanup(LOCAL.run, "dpkg --no-triggers --purge rspreload", timeout=PATIENCE)
        self.addCleanup(shutil.rmtree, SETTINGS, ignore_errors=True)

    def start_redis(self, prefix: str) -> Process:
        server = LOCAL.start(f"cd /; exec {prefix} redis-server --protected-mode no --save ''")
        self.addCleanup(server.stop)
        server.wait_for_port(6379, PATIENCE)
        return server

    def expect_lanes(self, prefix: str, transport: str) -> None:
        """Loads Redis, and asks the kernel and the device where the bytes went."""
        load = f"redis-benchmark -h {ADDRESS} -c 1 -t set -n {REQUESTS} -d {VALUE_BYTES} -q"
        before = loopback_bytes(), rdma_packets()
        self.assertIn("requests per second", self.shell(f"{prefix} {load}"))
        self.assertLess(loopback_bytes() - before[0], REQUESTS * VALUE_BYTES / 2)
        self.assertEqual(rdma_packets() - before[1] > REQUESTS, transport == "verbs")

    def expect_verbs_from_the_package(self) -> None:
        self.shell("rspreload keygen")
        (SETTINGS / "rules.conf").write_text(OVER_VERBS)
        server = self.start_redis("rspreload run --")
        self.assertIn(PRELOAD, Path(f"/proc/{server.pid}/maps").read_text())
        self.expect_lanes("rspreload run --", "verbs")


class Packages(HostCase):
    def test_the_deb_over_verbs(self) -> None:
        self.install_deb()
        self.expect_verbs_from_the_package()

    def test_the_rpm_over_verbs(self) -> None:
        # What it depends on came from dpkg, of which rpm knows nothing.
        LOCAL.run(f"rpm --install --nodeps {PACKAGES}/*.rpm", timeout=PATIENCE)
        self.addCleanup(lambda: self.assertEqual(list(Path("/usr/lib").glob("rspreload")), []))
        self.addCleanup(LOCAL.run, "rpm --erase rspreload")
        self.addCleanup(shutil.rmtree, SETTINGS, ignore_errors=True)
        self.expect_verbs_from_the_package()


class Systemd(HostCase):
    def boot(self) -> str:
        """Starts systemd as the init of new namespaces. Returns the way to run a command there."""
        units = Path("/etc/systemd/system")
        (units / "lab.target").write_text("[Unit]\nWants=systemd-journald.service\n")
        # The host is set up already.
        (units / "sysinit.target").write_text("[Unit]\nDefaultDependencies=no\n")
        shutil.rmtree("/lib/systemd/system/sysinit.target.wants")
        shutil.rmtree(units / "sysinit.target.wants", ignore_errors=True)
        init = LOCAL.start(
            "exec unshare --pid --fork --kill-child --mount-proc --cgroup --uts sh -c '"
            "mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs none /run && "
            "exec env -i container=lab /lib/systemd/systemd --unit=lab.target'"
        )
        self.addCleanup(init.stop, signal.SIGKILL)
        children = Path(f"/proc/{init.pid}/task/{init.pid}/children")
        pid = wait_until(children.read_text, "init").strip()
        wait_until(Path(f"/proc/{pid}/root/run/systemd/private").exists, "systemd", PATIENCE)
        return f"nsenter --target {pid} --all"

    def test_debians_hardened_redis_gets_lanes_from_the_drop_in(self) -> None:
        self.install_deb()
        with Path("/etc/redis/redis.conf").open("a") as settings:
            settings.write(f"bind {ADDRESS}\nprotected-mode no\n")
        self.shell(f"rspreload keygen; chgrp redis {SETTINGS}/key; chmod 640 {SETTINGS}/key")
        inside = self.boot()
        self.shell(
            "install -D -m 644 -t /etc/systemd/system/redis-server.service.d "
            "/usr/share/doc/rspreload/examples/systemd/rspreload.conf; "
            f"{inside} systemctl daemon-reload; {inside} systemctl restart redis-server"
        )
        pid = self.shell(f"{inside} systemctl show --value -p MainPID redis-server").strip()
        status = self.shell(f"{inside} cat /proc/{pid}/status")
        self.assertIn("Seccomp:\t2", status)
        self.assertNotIn("Uid:\t0", status)
        self.expect_lanes(f"{inside} rspreload run --", "shm")

        (SETTINGS / "rules.conf").write_text(OVER_VERBS)
        self.shell(f"{inside} rspreload reload {pid}")
        self.expect_lanes(f"{inside} rspreload run --", "verbs")
        self.assertIn("via=verbs", self.shell(f"{inside} rspreload doctor {pid}"))


class WholeHost(HostCase):
    AS_USER = "setpriv --reuid=operator1 --regid=users --clear-groups --reset-env"

    @classmethod
    def setUpClass(cls) -> None:
        LOCAL.run("useradd --create-home --gid users --password '*' --shell /bin/bash operator1")
        Path("/etc/sudoers.d/operator1").write_text("operator1 ALL=(ALL) NOPASSWD: ALL\n")

    def setUp(self) -> None:
        self.install_deb()
        # Most users cannot read it.
        self.shell(f"{self.AS_USER} sudo rspreload keygen")
        Path("/etc/ld.so.preload").write_text(
            PRELOAD.replace("/librspreload.so", "/$LIB/librspreload.so")
        )

    def processes(self) -> list[dict[str, Any]]:
        return list(json.loads(self.shell("rspreload status --json"))["processes"])

    def test_shells_and_set_uid_programs(self) -> None:
        script = "trap 'echo trapped' USR1; kill -USR1 $$; (echo $(echo a | tr a b)) & wait"
        for shell in ("bash", "dash"):
            self.assertEqual(LOCAL.run([shell, "-c", script]), "trapped\nb\n")
        self.assertEqual(self.shell("su operator1 -c 'id -un'"), "operator1\n")
        self.assertRegex(self.shell(f"{self.AS_USER} passwd --status"), "^operator1 ")
        self.assertIn(PRELOAD, self.shell(f"{self.AS_USER} sudo sh -c 'cat /proc/$PPID/maps'"))
        # A set-uid program takes no settings from whoever starts it.
        settings = "RSPRELOAD_RULES=wrong RSPRELOAD_LOG=debug RSPRELOAD_LOG_FILE=/etc/written"
        self.assertEqual(self.shell(f"{self.AS_USER} env {settings} sudo id -u"), "0\n")
        self.assertFalse(Path("/etc/written").exists())

    def test_sshd(self) -> None:
        Path("/run/sshd").mkdir(exist_ok=True)
        self.shell(
            "cd /home/operator1; ssh-keygen -q -t ed25519 -N '' -f host; "
            "ssh-keygen -q -t ed25519 -N '' -f user; head -c 4M /dev/urandom >file"
        )
        options = "-o AuthorizedKeysFile=user.pub -o StrictModes=no -h /home/operator1/host"
        server = LOCAL.start(f"exec /usr/sbin/sshd -D -e -p 2222 {options}")
        self.addCleanup(server.stop)
        server.wait_for_port(2222, PATIENCE)
        ssh = "ssh -q -p 2222 -i user -o StrictHostKeyChecking=no operator1@127.0.0.1"
        self.shell(f"cd /home/operator1; {ssh} cat <file >copy; cmp file copy")

    def test_a_service_through_an_upgrade(self) -> None:
        server = self.start_redis(self.AS_USER)
        self.expect_lanes(self.AS_USER, "shm")
        self.assertEqual([process["old_library"] for process in self.processes()], [False])

        apt = "apt-get -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null"
        options = "-o DPkg::NoTriggers=true -o DPkg::ConfigurePending=false --reinstall"
        LOCAL.run(f"{apt} {options} install {PACKAGES}/*.deb", timeout=PATIENCE)
        self.assertEqual([process["old_library"] for process in self.processes()], [True])
        self.assertIn("old library", self.shell(f"rspreload doctor {server.pid}"))
        self.expect_lanes(self.AS_USER, "shm")

        self.shell(f"{self.AS_USER} sudo rspreload off --all")
        self.assertEqual({process["off"] for process in self.processes()}, {True})
        with self.assertRaises(AssertionError):
            self.expect_lanes("", "shm")
        self.shell("rspreload on --all")
        self.expect_lanes("", "shm")


class WithoutUpstream(HostCase):
    """Its name puts it last, since it leaves the system's library replaced."""

    def test_debians_rdma_tools_run_on_our_librdmacm(self) -> None:
        self.shell(f"cp -a {PACKAGES}/system/usr /; ldconfig")
        [path] = re.findall(r"librdmacm.so.1 => (\S+)", self.shell("ldd /usr/bin/rping"))
        self.assertIn(b"RSPRELOAD", Path(path).read_bytes())
        for server, client in {
            "rping -s -C 10 -V": f"rping -c -C 10 -V -a {ADDRESS}",
            "ucmatose": f"ucmatose -s {ADDRESS}",
            "rdma_server": f"rdma_client -s {ADDRESS}",
            "rstream -T v -S 4096 -C 20": f"rstream -T v -S 4096 -C 20 -s {ADDRESS}",
            "ib_send_lat -R -n 20": f"ib_send_lat -R -n 20 {ADDRESS}",
        }.items():
            with self.subTest(server), LOCAL.start(server, {"RSPRELOAD_VIA": "verbs"}) as serving:
                before = rdma_packets()
                wait_until(lambda: "LISTEN" in LOCAL.run("rdma resource show cm_id"), server)
                LOCAL.run(client, {"RSPRELOAD_VIA": "verbs"})
                serving.finish()
                self.assertGreater(rdma_packets(), before)
