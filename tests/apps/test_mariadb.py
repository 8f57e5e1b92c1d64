"""MariaDB: a thread for each connection, in a process that writes its files through io_uring."""

import hashlib

from apps.scenario import PATIENCE, Scenario, main
from support import LOCAL, free_port

ROW_BYTES = 4096
CLIENTS = 2


class Mariadb(Scenario):
    def setUp(self):
        data, self.port = self.site.folder / "data", free_port()
        LOCAL.run(self.site.as_user("mkdir", "-p", data / "test"))
        self.server = self.serve(
            self.port,
            self.site.as_user(
                *("mariadbd", "--no-defaults", f"--datadir={data}", f"--socket={data}/socket"),
                *(f"--bind-address={self.site.address}", f"--port={self.port}"),
                *("--skip-grant-tables", "--skip-name-resolve", "--innodb-log-file-size=16M"),
                # A pool this small makes it write pages while the clients work.
                *("--innodb-buffer-pool-size=8M", "--innodb-flush-log-at-trx-commit=0"),
            ),
            env={},
        )
        self.server.wait_for_output("ready for connections", PATIENCE)

    def client(self, script):
        where = f"-h {self.site.address} -P {self.port}"
        return f"mariadb --no-defaults {where} --batch --skip-column-names test <{script}"

    def test_rows_written_and_read_back(self):
        self.assertRegex(self.server.errors, "Using (liburing|io_uring)|io_uring_queue_init.. fail")
        count = 1200
        rows = [hashlib.shake_128(b"%d" % key).hexdigest(ROW_BYTES // 2) for key in range(count)]
        work = "".join(
            f"insert into TABLE values ({key}, '{row}');\n"
            + "".join(f"select v from TABLE where k = {key // part};\n" for part in (1, 2, 3))
            for key, row in enumerate(rows)
        )
        expected = "".join(f"{rows[key // part]}\n" for key in range(count) for part in (1, 2, 3))
        work = f"create table TABLE (k int primary key, v text) engine=innodb;\n{work}"
        scripts = [
            self.site.write(f"{n}.sql", work.replace("TABLE", f"t{n}")) for n in range(CLIENTS)
        ]
        with self.on_lanes() as traffic:
            clients = [self.start_client(f"{self.client(path)} | sha256sum") for path in scripts]
            digests = {client.finish(PATIENCE).split()[0] for client in clients}
            traffic.payload = CLIENTS * 4 * count * ROW_BYTES
        self.assertEqual(digests, {hashlib.sha256(expected.encode()).hexdigest()})


if __name__ == "__main__":
    main()
