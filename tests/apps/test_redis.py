"""Redis: an event loop that forks to save, and that replicates."""

import socket

from apps.scenario import KIB, ONE_WAY_WORK, PATIENCE, WORK, Scenario, amount, main, number
from support import LOCAL, free_port, wait_until

VALUE = "v" * (16 * KIB)


def ask(address: str, port: int, command: str) -> str:
    """One command, over plain TCP, since this process has no preload."""
    with socket.create_connection((address, port), timeout=60) as connection:
        connection.sendall(f"{command}\r\n".encode())
        with connection.makefile("rb") as reply:
            line = reply.readline().decode()
            assert line[0] != "-", line
            return reply.read(int(line[1:])).decode() if line[0] == "$" else line[1:].strip()


class Redis(Scenario):
    def start_redis(self, host, address, *options):
        port = free_port()
        self.serve(
            port,
            ["redis-server", "--bind", address, "--port", port, "--protected-mode", "no"]
            + ["--dir", self.site.folder, "--dbfilename", f"{port}.rdb", "--save", ""]
            + ["--enable-debug-command", "yes", "--repl-diskless-sync-delay", "0", *options],
            host,
        )
        return port

    def setUp(self):
        self.port = self.start_redis(LOCAL, self.site.address)

    def ask(self, command):
        return ask(self.site.address, self.port, command)

    def benchmark(self, requests, *arguments):
        where = ["-h", self.site.address, "-p", self.port]
        return ["redis-benchmark", *where, "-q", "-n", requests, "-c", amount(8, 2), *arguments]

    def test_benchmark(self):
        # Sixteen connections share the work, and each must last far longer than its pairing.
        requests = amount(8, 1) * WORK // len(VALUE) // 2
        with self.on_lanes() as traffic:
            self.run_client(self.benchmark(requests, "-t", "set,get", "-d", len(VALUE)))
            traffic.payload = 2 * requests * len(VALUE)
        calls = self.ask("info commandstats")
        self.assertEqual(number(r"cmdstat_set:calls=(\d+)", calls), requests)
        self.assertEqual(number(r"cmdstat_get:calls=(\d+)", calls), requests)
        self.assertEqual(len(self.ask("get key:__rand_int__")), len(VALUE))

    def test_background_saves_under_load(self):
        requests = WORK // len(VALUE)
        script = "assert(ARGV[1] == redis.call('get', 'value')); return redis.call('incr', 'count')"
        self.ask("debug populate 1000")
        self.ask("set count 0")
        self.ask(f"set value {VALUE}")
        counts_at_forks = []
        with self.on_lanes() as traffic:
            load = self.start_client(self.benchmark(requests, "eval", script, 0, VALUE))
            for share in (0.1, 0.2, 0.3):
                wait_until(lambda s=share: int(self.ask("get count")) > s * requests, "load")
                self.ask("bgsave")
                counts_at_forks.append(int(self.ask("get count")))
                wait_until(lambda: "bgsave_in_progress:0" in self.ask("info persistence"), "a save")
            load.finish(PATIENCE)
            traffic.payload = requests * len(VALUE)
        self.assertLess(counts_at_forks[0], requests)
        self.assertEqual(int(self.ask("get count")), requests)
        self.assertIn("rdb_last_bgsave_status:ok", self.ask("info persistence"))
        saved = LOCAL.run(["redis-check-rdb", self.site.folder / f"{self.port}.rdb"])
        self.assertIn("1002 keys read", saved)

    def test_replica(self):
        requests = amount(ONE_WAY_WORK, WORK) // len(VALUE) // 2
        self.ask("debug populate 1000")
        self.ask("config set client-output-buffer-limit 'replica 0 0 0'")
        with self.on_lanes() as traffic:
            address = self.site.client_address
            port = self.start_redis(
                self.site.client, address, "--replicaof", self.site.address, self.port
            )
            wait_until(lambda: "state=online" in self.ask("info replication"), "the replica")
            self.run_client(self.benchmark(requests, "-r", 50, "set", "k:__rand_int__", VALUE))
            digest = self.ask("debug digest")
            wait_until(lambda: ask(address, port, "debug digest") == digest, "equal data")
            traffic.payload = 2 * requests * len(VALUE)
        statistics = self.ask("info stats")
        self.assertEqual(number(r"sync_full:(\d+)", statistics), 1)
        self.assertEqual(number(r"sync_partial_ok:(\d+)", statistics), 0, "the link broke")


if __name__ == "__main__":
    main()
