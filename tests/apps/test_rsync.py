"""rsync: whichever end receives forks, and then one process reads the socket while one writes."""

from apps.scenario import MIB, Scenario, amount, main
from support import LOCAL

FILES = amount(128, 16)

CONFIGURATION = """
address = {address}
port = {port}
use chroot = no
reverse lookup = no
log file = {folder}/{port}.log
[files]
path = {folder}
read only = no
"""


class Rsync(Scenario):
    def setUp(self):
        self.digests = [self.random_file(f"file-{n:03}", MIB)[1] for n in range(FILES)]
        command = ["rsync", "--daemon", "--no-detach", "--config"]
        port = self.serve_configured(CONFIGURATION, *command)
        self.module = f"rsync://{self.site.address}:{port}/files"

    def copy(self, source, target, host, folder):
        with self.on_tcp() as traffic:
            self.run_client(f"rsync {source} {target}/{folder}/")
            traffic.payload = FILES * MIB
        listing = host.run(f"sha256sum {self.site.folder}/{folder}/*")
        self.assertEqual(listing.split()[::2], self.digests)

    def test_pull(self):
        self.copy(f"'{self.module}/file-*'", self.site.folder, self.site.client, "pulled")

    def test_push(self):
        self.copy(f"{self.site.folder}/file-*", self.module, LOCAL, "pushed")


if __name__ == "__main__":
    main()
