"""memcached: it changes its user, and one thread accepts what others serve, with libevent."""

import sys

from apps.scenario import PROGRAMS, WORK, Scenario, amount, main, number
from support import LOCAL, free_port


class Memcached(Scenario):
    def test_threads_of_another_user(self):
        port, address, user = free_port(), self.site.address, self.site.user
        server = self.serve(
            port, ["memcached", "-l", address, "-p", port, "-t", 4, "-u", user.pw_name, "-m", 256]
        )
        self.assertEqual(
            number(r"Uid:\s+(\d+)", LOCAL.read(f"/proc/{server.pid}/status")), user.pw_uid
        )
        client = [sys.executable, PROGRAMS / "memcached_client.py", address, port]
        with self.on_lanes() as traffic:
            traffic.payload = int(self.run_client([*client, amount(8, 2), WORK]))


if __name__ == "__main__":
    main()
