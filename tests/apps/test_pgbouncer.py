"""pgbouncer: more clients than servers, which take turns by the transaction."""

from apps.postgres import PostgresScenario
from apps.scenario import amount, main

CONFIGURATION = """
[databases]
postgres = host={address} port={backend} user=test
[pgbouncer]
listen_addr = {address}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
"""


class Pgbouncer(PostgresScenario):
    def test_pgbench_through_a_pool(self):
        port = self.serve_configured(CONFIGURATION, "pgbouncer", backend=self.port)
        self.pgbench(port, clients=4, each=amount(1500, 1000), legs=2)


if __name__ == "__main__":
    main()
