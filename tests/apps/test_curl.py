"""curl: a non-blocking connect, poll(), and one long transfer each way."""

import hashlib

from apps.scenario import MIB, amount, main
from apps.web import WebScenario

# Pairing takes a while, whatever the rate: a limit keeps TCP from finishing the job meanwhile.
CURL = f"curl --disable --noproxy '*' --silent --show-error --fail --limit-rate {amount(64, 2)}M"


class Curl(WebScenario):
    size = amount(96, 24) * MIB

    def test_download(self):
        _, digest = self.random_file("large", self.size)
        _, where = self.start_nginx()
        with self.on_lanes() as traffic:
            self.assertIn(digest, self.run_client(f"{CURL} http://{where}/large | sha256sum"))
            traffic.payload = self.size

    def test_upload(self):
        path, digest = self.random_file("large", self.size)
        _, where = self.start_nginx(server="dav_methods PUT;")
        with self.on_lanes() as traffic:
            self.run_client(f"{CURL} --upload-file {path} http://{where}/copy")
            traffic.payload = self.size
        copy = (self.site.folder / "copy").read_bytes()
        self.assertEqual(hashlib.sha256(copy).hexdigest(), digest)


if __name__ == "__main__":
    main()
