"""Streams whose client has sent get lanes in every layout, at default settings."""

from containers import layouts
from containers.harness import SHAPES, ContainerTest, main, reasons_of, report_of
from containers.talker import BLOCK_BYTES, BLOCKS
from support import wait_until

HOLD_FIRST_SENDMSG = "strace -fqq -o /dev/null -e inject=sendmsg:delay_enter=200000:when=1"


class Layouts(ContainerTest):
    def stream_by_proxy(self, layout, shape):
        proxies = [self.start_proxy(layout)] if layout.proxy else []
        return [*self.stream(layout, shape), *proxies]

    def check(self, layout, shapes):
        for shape in shapes:
            with self.subTest(shape):
                for proxy in self.expect_lanes(self.stream_by_proxy, layout, shape)[2:]:
                    self.assertGreater(report_of(proxy)["forwarded"], BLOCKS * BLOCK_BYTES)
                    self.assertEqual(report_of(proxy)["original_port"], layout.port)
        wait_until(lambda: not any(self.site.directory.iterdir()), "an empty directory", 5)

    def test_every_shape_through_nat(self):
        self.check(layouts.published(self.site, False), SHAPES.keys() - {"download"})

    def test_random_source_ports(self):
        layout = layouts.published(self.site, False, "masquerade fully-random")
        self.check(layout, ["upload", "request"])

    def test_an_acknowledgement_overtakes_the_stamped_send(self):
        layout = layouts.published(self.site, False)
        near, far = ([*options, "--greeting"] for options in SHAPES["upload"])
        server = self.listen(layout.server, layout.wildcard, layouts.PORT, *far)
        talker = self.script("talker.py", "connect", layout.address, layout.port, *near)
        client = self.start(layout.client, [*HOLD_FIRST_SENDMSG.split(), *talker])
        # Pairing is held up too, so more trickles by than usual.
        for end in (client, server):
            self.assertLess(report_of(end)["on_tcp"], 0.5, end.errors)
            self.assertNotIn("wrong-proof", reasons_of(end))


def add_test(maker, v6):
    def test(self):
        self.check(maker(self.site, v6), ["upload", "request"])

    setattr(Layouts, f"test_{maker.__name__}_ipv{6 if v6 else 4}", test)


for each in layouts.DIRECT + layouts.PROXIED:
    add_test(each, False)
    add_test(each, True)

if __name__ == "__main__":
    main()
