"""PostgreSQL: a process forked for each connection, woken by signals, under pgbench."""

import signal
from pathlib import Path

from apps.scenario import Scenario, amount, main, number
from support import LOCAL, free_port, wait_until

# The statements of one of pgbench's transactions, and their replies, take more than this.
TRANSACTION_BYTES = 500


def tool(name):
    """Debian keeps them off the path, in a folder for each version."""
    versions = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    return max(versions, key=lambda path: int(path.parts[-3]), default=name)


class Postgresql(Scenario):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.data = cls.site.folder / "data"
        initdb = [tool("initdb"), "--no-sync", "--no-locale", "-A", "trust", "-U", "test", cls.data]
        LOCAL.run(cls.site.as_user(*initdb), timeout=600)
        with (cls.data / "pg_hba.conf").open("a") as access:
            print(f"host all all {cls.site.client_address}/32 trust", file=access)

    def setUp(self):
        port = free_port()
        command = [tool("postgres"), "-D", self.data, "-F", "-k", self.site.folder, "-p", port]
        server = self.serve(port, self.site.as_user(*command, "-h", self.site.address), env={})
        self.addCleanup(server.stop, signal.SIGINT)
        wait_until(lambda: "ready to accept" in server.errors, "PostgreSQL")
        self.by_tcp = ["-h", self.site.address, "-p", port, "-U", "test", "postgres"]
        self.by_unix_socket = ["-h", self.site.folder, *self.by_tcp[2:]]

    def query(self, text):
        return LOCAL.run([tool("psql"), "-XAtc", text, *self.by_unix_socket], timeout=400)

    def test_pgbench(self):
        clients, each = 2, amount(3000, 1500)
        LOCAL.run([tool("pgbench"), "-i", "-I", "dtGp", *self.by_unix_socket], timeout=400)
        with self.on_lanes() as traffic:
            report = self.run_client(
                [tool("pgbench"), "-n", "-c", clients, "-t", each, *self.by_tcp]
            )
            traffic.payload = clients * each * TRANSACTION_BYTES
        self.assertEqual(number(r"actually processed: (\d+)", report), clients * each)
        books = self.query(
            "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts)"
            " from pgbench_history"
        )
        self.assertEqual(books, f"{clients * each}|t\n")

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
