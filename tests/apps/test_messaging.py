"""Brokers, and libraries that pass messages without one."""

import sys

from apps.scenario import MIB, PATIENCE, PROGRAMS, Scenario, amount, main
from support import LOCAL, free_port

WORK = amount(128, 32) * MIB

MOSQUITTO = """
listener {port} {address}
allow_anonymous true
set_tcp_nodelay true
"""

RABBITMQ = """
listeners.tcp.default = {address}:{port}
loopback_users = none
distribution.listener.interface = 127.0.0.1
log.console = true
log.file = false
"""


class Messaging(Scenario):
    def through_broker(self, protocol, port):
        self.run_counting_client("broker_client.py", protocol, self.site.address, port, WORK)

    def test_beanstalkd(self):
        port = free_port()
        self.serve(port, ["beanstalkd", "-l", self.site.address, "-p", port])
        self.through_broker("beanstalk", port)

    def test_mosquitto(self):
        self.through_broker("mqtt", self.serve_configured(MOSQUITTO, "mosquitto", "-c"))

    def test_rabbitmq(self):
        folder, port, names_port = self.site.folder, free_port(), free_port()
        # Left to itself, Erlang would start this as a daemon, on every address.
        self.serve(names_port, ["epmd", "-address", "127.0.0.1", "-port", names_port], env={})
        configuration = RABBITMQ.format(address=self.site.address, port=port)
        settings = {
            "HOME": folder,
            "ERL_EPMD_PORT": names_port,
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": folder / "none",
            "RABBITMQ_CONFIG_FILE": self.site.write("rabbitmq.conf", configuration),
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "log",
        }
        command = [f"{name}={value}" for name, value in settings.items()]
        command.append("/usr/lib/rabbitmq/bin/rabbitmq-server")
        server = self.serve(port, self.site.as_user(*command), env={})
        server.wait_for_output("Server startup complete", PATIENCE)
        self.through_broker("amqp", port)

    def test_zeromq(self):
        port = free_port()
        endpoint = f"tcp://{self.site.address}:{port}"
        self.serve(port, [sys.executable, PROGRAMS / "zeromq_echo.py", "server", endpoint])
        self.run_counting_client("zeromq_echo.py", "client", endpoint, 2 * WORK)

    def test_open_mpi(self):
        """Both ranks run on this host, and are told to use TCP."""
        network = f"{self.site.address.rpartition('.')[0]}.0/24"
        if network.startswith("127."):
            network = "lo"
        options = {
            "pml": "ob1",
            "btl": "tcp,self",
            "btl_tcp_if_include": network,
            "oob_tcp_if_include": "lo",
            "mpi_yield_when_idle": "1",
        }
        env = self.site.env() | {f"OMPI_MCA_{name}": value for name, value in options.items()}
        launch = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        ranks = ["-n", 2, sys.executable, PROGRAMS / "mpi_exchange.py", amount(8, 4) * WORK]
        with self.on_lanes() as traffic:
            traffic.payload = int(self.start(LOCAL, launch + ranks, env).finish(PATIENCE))


if __name__ == "__main__":
    main()
