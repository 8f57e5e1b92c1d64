"""curl: a non-blocking connect, poll(), and one long transfer each way."""

import hashlib

from apps.scenario import MIB, amount, main
from apps.web import CURL, WebScenario

SIZE = 16 * MIB
# TCP takes a socket buffer of some MiB before there is a lane, so the connection must carry many.
REPEATS = amount(24, 12)


class Curl(WebScenario):
    def test_download(self):
        path, _ = self.random_file("large", SIZE)
        _, where = self.start_nginx()
        expected = f"<(for _ in $(seq {REPEATS}); do cat {path}; done)"
        with self.on_lanes() as traffic:
            self.run_client(f"{CURL} 'http://{where}/large?[1-{REPEATS}]' | cmp - {expected}")
            traffic.payload = REPEATS * SIZE

    def test_upload(self):
        path, digest = self.random_file("large", SIZE)
        _, where = self.start_nginx(server="dav_methods PUT;")
        with self.on_lanes() as traffic:
            self.run_client(CURL + f" --upload-file {path} http://{where}/copy" * REPEATS)
            traffic.payload = REPEATS * SIZE
        copy = (self.site.folder / "copy").read_bytes()
        self.assertEqual(hashlib.sha256(copy).hexdigest(), digest)


if __name__ == "__main__":
    main()
