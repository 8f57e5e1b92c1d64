"""Short connections between two containers take the lanes of earlier ones, each with its proof."""

from collections import Counter

from containers import layouts
from containers.harness import ContainerTest, main
from containers.layouts import PORT, PUBLISHED_PORT, Layout
from containers.namespaces import add_rules, address
from containers.pages import QUERIES
from support import LOCAL, wait_until

ENOUGH = 50
EARLY_REPLIES = 3


class Spares(ContainerTest):
    def serve(self, container, wildcard):
        self.start(container, self.script("pages.py", "serve", wildcard, PORT)).wait_for_port(PORT)

    def visit(self, layout):
        self.serve(layout.server, layout.wildcard)
        command = self.script("pages.py", "visit", layout.address, layout.port)
        self.client = self.start(layout.client, command)

    def pages(self):
        """The server of each, and its replies over TCP."""
        lines = self.client.output.split("\n")[:-1]
        self.assertNotIn("Traceback", self.client.errors)
        return [(token, int(replies)) for token, replies in map(str.split, lines)]

    def await_reuse(self, servers=1):
        def is_reusing():
            early = Counter(token for token, replies in self.pages() if replies <= EARLY_REPLIES)
            pairings = self.client.errors.count("has a lane")
            return len(early) == servers and min(early.values()) >= pairings + ENOUGH

        wait_until(is_reusing, "more early lanes than pairings", 60)

    def test_through_a_published_port(self):
        self.visit(layouts.published(self.site, False, "masquerade fully-random"))
        self.await_reuse()

    def test_in_every_layout(self):
        for make in layouts.DIRECT:
            for v6 in (False, True):
                with self.subTest(make.__name__, v6=v6), type(self.site)() as self.site:
                    self.visit(make(self.site, v6))
                    self.await_reuse()

    def test_two_backends_of_one_address_keep_to_their_own(self):
        client, first, second = (self.site.attach(subnet, 2) for subnet in (1, 2, 3))
        backends = f"numgen inc mod 2 map {{ 0: {address(2, 2)}, 1: {address(3, 2)} }}"
        rule = f"ip daddr {address(96, 10)} tcp dport {PUBLISHED_PORT} dnat ip to {backends}:{PORT}"
        add_rules(LOCAL, f"chain spread {{ type nat hook prerouting priority -100; {rule}; }}")
        self.serve(self.site.container(second), "0.0.0.0")
        ends = self.site.container(client), self.site.container(first)
        self.visit(Layout(*ends, address(96, 10), PUBLISHED_PORT))
        self.await_reuse(2)

    def test_a_partner_with_the_wrong_secret_gets_none(self):
        self.visit(layouts.routed(self.site, False))
        self.await_reuse()
        # The messages still name the right connection, since its sequence number is unchanged.
        rule = "tcp flags syn ip id set ip id ^ 1"
        add_rules(LOCAL, f"chain alter {{ type filter hook forward priority 0; {rule}; }}")
        start = len(self.pages()) + ENOUGH
        wait_until(lambda: len(self.pages()) > start + ENOUGH, "more pages", 60)
        self.assertEqual({replies for _, replies in self.pages()[start:]}, {QUERIES})


if __name__ == "__main__":
    main()
