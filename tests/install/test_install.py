"""Installs and packages the product, from a git clone and from a release archive.

There are two full builds, made as unlike as can be. Every case shares them.
"""

import filecmp
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path

from support.counters import loopback_bytes
from support.network import free_port, wait_until

ROOT = Path(__file__).parents[2]
SOURCES = "meson.build meson_options.txt LICENSE conf docs include lib preload scripts tests"
REQUESTS, VALUE_BYTES = 2000, 16384


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise AssertionError(f"{command}:\n{done.stdout}{done.stderr}")
    return done.stdout


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def clone_working_tree(origin, clone):
    """Through a repository of its own, so that changes not yet committed are tested too."""
    origin.mkdir()
    run("cp", "-a", *SOURCES.split(), origin, cwd=ROOT)
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", "--", ".", ":!*.pyc")
    run(*git, "commit", "--no-gpg-sign", "--message=test")
    run("git", "clone", f"file://{origin}", clone)


def unpack_backwards(archive, folder):
    with tarfile.open(archive) as tar:
        for member in reversed(tar.getmembers()):
            tar.extract(member, folder)
    return next(folder.iterdir())


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Install(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = top = Path(folder.name)
        clone, first = top / "clone", top / "clone/build-package"
        clone_working_tree(top / "origin", clone)
        env = os.environ | {"LC_ALL": "C", "TZ": "UTC"}
        cls.packages = [run(clone / "scripts/package", top / "a", env=env, umask=0o022).strip()]
        cls.rpms = [run(clone / "scripts/package", "--rpm", top / "a", env=env).strip()]
        run("meson", "install", "-C", first, "--destdir", top / "first")

        run("meson", "dist", "-C", first, "--no-tests", "--formats=gztar")
        release = unpack_backwards(next(first.glob("meson-dist/*.tar.gz")), top / "un/packed")
        second = top / "some/other/place"
        # From a compiler's cache, the second build would not be a build.
        unlike = {"LC_ALL": "C.UTF-8", "TZ": "Etc/GMT-14", "CCACHE_DISABLE": "1"}
        options = {"env": os.environ | unlike, "umask": 0o077}
        later = ["faketime", "-f", "+400d"]
        # The script settles the locale and umask, so the second build starts without it.
        run(*later, "meson", "setup", second, release, *cls.options_of(first), **options)
        run(*later, "meson", "install", "-C", second, "--destdir", top / "second", **options)
        command = [*later, release / "scripts/package", "--build", second, top / "b"]
        cls.packages.append(run(*command, **options).strip())
        cls.rpms.append(run(*command, "--rpm", **options).strip())

        # Left to itself, a new prefix moves sysconfdir too, and everything is built again.
        folders = [f"--prefix={top}/opt", "--bindir=tools/bin", "--sysconfdir=/etc"]
        run("meson", "configure", first, *folders)
        run("meson", "install", "-C", first)
        for source in (clone, release, second):
            shutil.rmtree(source)

    @staticmethod
    def options_of(build):
        lines = (build / "meson-private/cmd_line.txt").read_text().splitlines()
        return ["-D" + line.replace(" = ", "=", 1) for line in lines if " = " in line]

    def do_the_main_job(self, rspreload):
        port = free_port()
        start = [rspreload, "run", "--rule", f"auto any *:{port} via=shm"]
        server = [*start, "redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
        load = f"redis-benchmark -p {port} -c 1 -t set -n {REQUESTS} -d {VALUE_BYTES}"
        with subprocess.Popen(server, cwd=self.folder, stdout=subprocess.DEVNULL) as redis:
            try:
                wait_until(lambda: answers(port), "Redis")
                maps = Path(f"/proc/{redis.pid}/maps").read_text()
                self.assertRegex(maps, rf"{self.folder}/\S+/rsocket/librspreload.so")
                before = loopback_bytes()
                self.assertIn("requests per second", run(*start, *load.split()))
                self.assertLess(loopback_bytes() - before, REQUESTS * VALUE_BYTES / 2)
            finally:
                redis.kill()

    def test_installed_files_are_identical(self):
        first, second = self.folder / "first", self.folder / "second"
        names = files_under(first)
        self.assertEqual(names, files_under(second))
        self.assertIn("usr/lib/rspreload/rsocket/librdmacm.a", names)
        self.assertEqual(filecmp.cmpfiles(first, second, names, shallow=False)[1:], ([], []))
        for name in names:
            self.assertEqual((first / name).stat().st_mode, (second / name).stat().st_mode, name)

    def test_packages_are_identical(self):
        self.assertTrue(filecmp.cmp(*self.packages, shallow=False))
        self.assertTrue(filecmp.cmp(*self.rpms, shallow=False))

    def test_the_rpm_holds_what_is_installed_and_shadows_nothing(self):
        rpm = ["rpm", "--dbpath", self.folder / "records", "--query", "--package", self.rpms[0]]
        listed = {name[1:].removesuffix(".gz") for name in run(*rpm, "--list").split()}
        self.assertLessEqual(set(files_under(self.folder / "first")), listed)
        self.assertNotIn("librdmacm", run(*rpm, "--provides"))
        self.assertIn("/etc/ld.so.preload", run(*rpm, "--scripts"))

    def test_a_plain_setup_needs_nothing_that_only_tests_do(self):
        hiding = self.folder / "pkg-config"
        hiding.write_text(
            '#!/bin/sh\ncase "$*" in *liburing*) exit 1; esac; exec pkg-config "$@"\n'
        )
        hiding.chmod(0o755)
        env = os.environ | {"PKG_CONFIG": str(hiding)}
        self.assertRegex(
            run("meson", "setup", self.folder / "plain", ROOT, env=env), "Tests: False"
        )

    def test_any_prefix_works(self):
        self.do_the_main_job(self.folder / "opt/tools/bin/rspreload")

    def test_a_destdir_from_the_archive_works(self):
        self.do_the_main_job(self.folder / "second/usr/bin/rspreload")

    def test_nothing_shadows_the_system(self):
        for name in files_under(self.folder / "first"):
            self.assertRegex(name, r"^usr/.*rspreload")

    def test_the_drop_in_names_the_installed_preload(self):
        drop_in = self.folder / "opt/share/doc/rspreload/examples/systemd/rspreload.conf"
        preload = drop_in.read_text().partition("Environment=LD_PRELOAD=")[2].split()[0]
        self.assertTrue(preload.startswith(f"{self.folder}/opt/") and Path(preload).is_file())

    def test_the_package_installs_beside_rdma_core_and_leaves_cleanly(self):
        # An empty root with a copy of this machine's records, by which dpkg finds any clash.
        root = self.folder / "root"
        records = root / "var/lib/dpkg"
        (records / "updates").mkdir(parents=True)
        shutil.copy("/var/lib/dpkg/status", records)
        (records / "info").mkdir()
        for path in Path("/var/lib/dpkg/info").iterdir():
            if path.suffix == ".list" or path.name == "format":
                shutil.copy(path, records / "info")
        rules = root / "etc/rdma/rsocket/rules.conf"
        rules.parent.mkdir(parents=True)
        rules.write_text("tcp any *:22\n")
        env = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        dpkg = ["dpkg", f"--root={root}", "--log=/dev/null", "--force-not-root", "--no-triggers"]
        # dpkg gives its files to root, whom an ordinary user's namespace cannot name.
        if Path("/proc/self/uid_map").read_text().split()[0] != "0":
            dpkg = ["unshare", "--map-root-user", *dpkg]

        self.assertIn("/rsocket/librspreload.so", run(*dpkg, "--listfiles", "librdmacm1", env=env))
        loader_list = root / "etc/ld.so.preload"
        lines = "/lib/a.so /usr/lib/rspreload/rsocket/librspreload.so\n# b\n\n"
        loader_list.write_text(lines + "/usr/lib/rspreload/rsocket/$LIB/librspreload.so\n")
        dpkg.append("--force-script-chrootless")
        for package in self.packages:
            run(*dpkg, "--install", package, env=env)
        self.assertEqual(loader_list.read_text().count("librspreload.so"), 2)
        manual = root / "usr/share/doc/rspreload/manual"
        self.assertIn("| `peer-silent` |", (manual / "troubleshooting.md").read_text())
        self.do_the_main_job(root / "usr/bin/rspreload")
        run(*dpkg, "--purge", "rspreload", env=env)
        left = [name for name in files_under(root) if not name.startswith("var/lib/dpkg/")]
        self.assertEqual(left, ["etc/ld.so.preload", "etc/rdma/rsocket/rules.conf"])
        self.assertEqual(loader_list.read_text(), "/lib/a.so \n# b\n\n")
        self.assertEqual(rules.read_text(), "tcp any *:22\n")
        self.assertEqual(list(root.rglob("*rspreload*")), [])


if __name__ == "__main__":
    unittest.main()
