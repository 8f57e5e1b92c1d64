"""PostgreSQL: a process forked for each connection, woken by signals, under pgbench."""

import shlex

from apps.postgres import PostgresScenario, tool
from apps.scenario import ONE_WAY_WORK, WORK, amount, main
from support import LOCAL

ROW_BYTES = 256 * 32 + 1


class Postgresql(PostgresScenario):
    def test_pgbench(self):
        self.pgbench(self.port, clients=2, each=amount(3000, 1500))

    def test_copy_out(self):
        rows = amount(ONE_WAY_WORK, WORK) // ROW_BYTES
        row = "repeat(md5(i::text), 256)"
        copy = f"copy (select {row} from generate_series(1, {rows}) i) to stdout"

        def checksum(where):
            return shlex.join(map(str, [tool("psql"), "-Xc", copy, *where])) + " | cksum"

        expected = LOCAL.run(checksum(self.by_unix_socket), timeout=400)
        with self.on_lanes() as traffic:
            received = self.run_client(checksum(self.by_tcp))
            traffic.payload = rows * ROW_BYTES
        self.assertEqual(received, expected)
        self.assertEqual(int(received.split()[1]), traffic.payload)


if __name__ == "__main__":
    main()
