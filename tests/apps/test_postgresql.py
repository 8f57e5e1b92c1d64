"""PostgreSQL: a process forked for each connection, woken by signals, under pgbench."""

from apps.postgres import PostgresScenario, tool
from apps.scenario import amount, main


class Postgresql(PostgresScenario):
    def test_pgbench(self):
        self.pgbench(self.port, clients=2, each=amount(3000, 1500))

    def test_copy_out(self):
        rows = amount(100_000, 10_000)
        copy = f"copy (select repeat(md5(i::text), 99) from generate_series(1, {rows}) i) to stdout"
        expected = self.query(copy)
        with self.on_lanes() as traffic:
            received = self.run_client([tool("psql"), "-Xc", copy, *self.by_tcp])
            traffic.payload = len(expected)
        self.assertTrue(received == expected, "the rows differ")


if __name__ == "__main__":
    main()
