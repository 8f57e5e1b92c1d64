"""Servers that hand their connections to other programs. They must work, on whichever path."""

import os
import pwd
import shlex
import shutil

from apps.scenario import MIB, Scenario, amount, main
from support import LOCAL, free_port

SIZE = amount(16, 2) * MIB

SSHD_CONFIGURATION = """
ListenAddress {address}:{port}
HostKey {key}
AuthorizedKeysFile {key}.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
Subsystem sftp internal-sftp
"""


class Inheritors(Scenario):
    def each_start(self):
        """Pairing at the usual point, and from the first byte, ahead of the handing over."""
        return [self.site.env(), self.site.env(f"{self.site.rules} after=0")]

    def start_sshd(self, key, env):
        port = free_port()
        configuration = SSHD_CONFIGURATION.format(address=self.site.address, port=port, key=key)
        sshd = [shutil.which("sshd"), "-De", "-f", self.site.write("sshd.conf", configuration)]
        if os.geteuid() == 0:
            # Root's sshd confines a child to this folder, which only its service makes.
            line = "mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec "
            sshd = ["unshare", "--mount", "sh", "-c", line + shlex.join(map(str, sshd))]
        self.serve(port, sshd, env=env)
        return port

    def prepare_ssh(self, env):
        """Starts sshd. Returns the options for its clients, and the login."""
        key = self.site.folder / f"ssh-key-{free_port()}"
        LOCAL.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
        self.site.write(key.name, key.read_bytes(), 0o600)
        known = self.site.write("known", "* " + key.with_suffix(".pub").read_text())
        options = (
            f"-F none -i {key} -o Port={self.start_sshd(key, env)} -o UserKnownHostsFile={known}"
            " -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none"
        )
        return options, f"{pwd.getpwuid(os.geteuid()).pw_name}@{self.site.address}"

    def test_ssh_stays_on_tcp(self):
        path, digest = self.random_file("file", 4 * SIZE)
        options, server = self.prepare_ssh(self.site.env())
        with self.on_tcp() as traffic:
            self.assertIn(digest, self.run_client(f"ssh {options} {server} sha256sum <{path}"))
            traffic.payload = 4 * SIZE

    def test_sshd_with_ssh_and_scp(self):
        path, digest = self.random_file("file", SIZE)
        for turn, env in enumerate(self.each_start()):
            with self.subTest(env.get("RSPRELOAD_RULES")):
                options, server = self.prepare_ssh(env)
                ssh = f"ssh {options} {server} cat <{path} | sha256sum"
                self.assertIn(digest, self.run_client(ssh, env))
                copy = self.site.folder / f"copy-{turn}"
                self.run_client(f"scp {options} {path} {server}:{copy}", env)
                self.assertIn(digest, LOCAL.run(["sha256sum", copy]))

    def test_socat_fork_exec(self):
        path, digest = self.random_file("file", SIZE)
        # With nofork, cat gets the socket itself. Without, socat relays.
        for program in ("exec:cat", "exec:cat,nofork"):
            for env in self.each_start():
                with self.subTest(program, rules=env.get("RSPRELOAD_RULES")):
                    port, address = free_port(), self.site.address
                    listen = f"tcp4-listen:{port},bind={address},fork"
                    self.serve(port, ["socat", "-t60", listen, program], env=env)
                    client = f"socat -t60 - tcp4:{address}:{port} <{path} | sha256sum"
                    for _ in range(2):
                        self.assertIn(digest, self.run_client(client, env))


if __name__ == "__main__":
    main()
