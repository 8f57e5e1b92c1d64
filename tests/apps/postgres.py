"""What the scenarios with PostgreSQL share: a server, and pgbench with its books checked."""

import signal
from pathlib import Path

from support import LOCAL, free_port, wait_until

from .scenario import Scenario, number

# The statements of one of pgbench's transactions, and their replies, take more than this.
TRANSACTION_BYTES = 500


def tool(name):
    """Debian keeps them off the path, in a folder for each version."""
    versions = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    return max(versions, key=lambda path: int(path.parts[-3]), default=name)


class PostgresScenario(Scenario):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.data = cls.site.folder / "data"
        initdb = [tool("initdb"), "--no-sync", "--no-locale", "-A", "trust", "-U", "test", cls.data]
        LOCAL.run(cls.site.as_user(*initdb), timeout=600)
        with (cls.data / "pg_hba.conf").open("a") as access:
            for address in (cls.site.address, cls.site.client_address):
                print(f"host all all {address}/32 trust", file=access)

    def setUp(self):
        port = self.port = free_port()
        command = [tool("postgres"), "-D", self.data, "-F", "-k", self.site.folder, "-p", port]
        server = self.serve(port, self.site.as_user(*command, "-h", self.site.address), env={})
        self.addCleanup(server.stop, signal.SIGINT)
        wait_until(lambda: "ready to accept" in server.errors, "PostgreSQL")
        self.by_tcp = ["-h", self.site.address, "-p", port, "-U", "test", "postgres"]
        self.by_unix_socket = ["-h", self.site.folder, *self.by_tcp[2:]]

    def query(self, text):
        return LOCAL.run([tool("psql"), "-XAtc", text, *self.by_unix_socket], timeout=400)

    def pgbench(self, port, clients, each, legs=1):
        """A pooler's bytes cross two legs."""
        LOCAL.run([tool("pgbench"), "-i", "-I", "dtGp", *self.by_unix_socket], timeout=400)
        where = [*self.by_tcp[:3], port, *self.by_tcp[4:]]
        with self.on_lanes() as traffic:
            report = self.run_client([tool("pgbench"), "-n", "-c", clients, "-t", each, *where])
            traffic.payload = legs * clients * each * TRANSACTION_BYTES
        self.assertEqual(number(r"actually processed: (\d+)", report), clients * each)
        books = self.query(
            "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts)"
            " from pgbench_history"
        )
        self.assertEqual(books, f"{clients * each}|t\n")
