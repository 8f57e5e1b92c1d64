"""curl: a non-blocking connect, poll(), and one long transfer each way."""

import hashlib

from apps.scenario import MIB, ONE_WAY_WORK, amount, main
from apps.web import CURL, WebScenario
from support import LOCAL

SIZE = 16 * MIB
REPEATS = amount(ONE_WAY_WORK // SIZE, 12)


class Curl(WebScenario):
    def test_download(self):
        path, _ = self.random_file("large", SIZE)
        _, where = self.start_nginx()
        expected = LOCAL.run(f"for _ in $(seq {REPEATS}); do cat {path}; done | cksum", timeout=400)
        with self.on_lanes() as traffic:
            received = self.run_client(f"{CURL} 'http://{where}/large?[1-{REPEATS}]' | cksum")
            traffic.payload = REPEATS * SIZE
        self.assertEqual(received, expected)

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
