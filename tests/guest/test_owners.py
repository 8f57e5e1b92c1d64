"""Two ends in one network namespace pair, whatever their devices and their users."""

from containers.harness import SHAPES, ContainerTest, main, reasons_of
from containers.layouts import PORT
from containers.namespaces import configure


class Owners(ContainerTest):
    def setUp(self):
        super().setUp()
        self.network = self.site.network()
        configure(
            self.network,
            "link add eth0 up type veth peer name eth1",
            "link set eth1 up",
            "address add 10.0.1.2/24 dev eth0",
            "address add 10.0.1.3/24 dev eth0",
        )

    def start_ends(self, client, server, where="127.0.0.1", listens_at="0.0.0.0"):
        env = self.site.env({"RSPRELOAD_DIR": ""})
        near, far = SHAPES["both"]
        listener = self.listen(self.network, listens_at, PORT, *far, *server, env=env)
        command = self.script("talker.py", "connect", where, PORT, *near, *client)
        return self.start(self.network, command, env), listener

    def check(self, *options, **named):
        for end in self.expect_lanes(self.start_ends, *options, **named):
            self.assertNotIn("peer-user", reasons_of(end))

    def test_a_client_bound_to_a_device(self):
        self.check(["--device=lo"], [])
        self.check(["--device=lo"], [], "::1", "::")
        self.check(["--device=eth0"], [], "10.0.1.3")

    def test_a_server_bound_to_a_device(self):
        self.check([], ["--device=lo"], listens_at="::")

    def test_a_server_that_changes_its_user_after_accept(self):
        self.check([], ["--become", "seteuid", 61001])
        self.check([], ["--become", "setuid", 61001])

    def test_a_client_that_changes_its_user_after_connect(self):
        self.check(["--become", "setuid", 61001], [])

    def test_both_become_the_same_user(self):
        self.check(*[["--become", "setuid", 61001]] * 2)


class Vrf(Owners):
    """The lab's kernel has the module."""

    def test_both_in_a_vrf(self):
        configure(self.network, "link add red up type vrf table 7", "link set eth0 master red")
        self.check(["--device=red"], ["--device=red"], "10.0.1.3")


if __name__ == "__main__":
    main()
