"""The scripts install a daemon's package without leaving the daemon enabled or started."""

import os
from pathlib import Path

from loading.host import HostTest, main, run

INSTALL = Path(__file__).parents[2] / "scripts/lib/apt-install"
FILES = {
    "DEBIAN/control": "Package: example\nVersion: 1\nArchitecture: all\n"
    "Maintainer: test <test@localhost>\nDescription: a daemon\n",
    "DEBIAN/postinst": """#!/bin/sh -e
deb-systemd-helper enable example.service
update-rc.d example defaults
ls /etc/systemd/system/*.wants/example.service /etc/rc2.d/S??example >/etc/was-enabled
invoke-rc.d --force example start
""",
    "etc/init.d/example": """#!/bin/sh
### BEGIN INIT INFO
# Provides: example
# Default-Start: 2 3 4 5
# Default-Stop: 0 1 6
### END INIT INFO
touch /etc/was-started
""",
    "etc/systemd/system/example.service": "[Install]\nWantedBy=multi-user.target\n",
}


def links_that_enable():
    return {*Path("/etc/systemd/system").glob("*.wants/*"), *Path("/etc").glob("rc?.d/S*")}


class Daemons(HostTest):
    def test_a_new_one_is_left_off_and_the_others_as_they_were(self):
        os.umask(0o022)
        for name, text in FILES.items():
            path = self.top / "package" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        package = self.top / "example.deb"
        self.assertEqual(run("dpkg-deb", "--build", self.top / "package", package)[0], 0)
        # A package database of our own.
        for folder in ("/var/lib", "/var/cache", "/var/log", "/run", "/etc/apt/apt.conf.d"):
            self.assertEqual(run("mount", "-t", "tmpfs", "none", folder)[0], 0)
        for folder in ("lib/dpkg", "lib/apt/lists", "cache/apt/archives", "log/apt"):
            Path("/var", folder).mkdir(parents=True)
        Path("/var/lib/dpkg/status").touch()
        before = links_that_enable()

        status, *said = run(INSTALL, package)
        self.assertEqual(status, 0, said)
        self.assertEqual(len(Path("/etc/was-enabled").read_text().split()), 2)
        self.assertFalse(Path("/etc/was-started").exists())
        self.assertEqual(links_that_enable(), before)


if __name__ == "__main__":
    main()
