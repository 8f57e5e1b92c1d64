"""Two things that CPython's suites rely on, kept here too because those are too slow for CI.

This process is itself under the preload, with after=0.
"""

import contextlib
import select
import socket
import time
import unittest

from support import enter_private_network, loopback_bytes


class Unnoticed(unittest.TestCase):
    def setUp(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.client = self.enterContext(socket.create_connection(listener.getsockname()))
            self.server = self.enterContext(listener.accept()[0])

    def is_on_lane(self):
        before = loopback_bytes()
        self.client.sendall(bytes(10_000))
        self.server.recv(10_000, socket.MSG_WAITALL)
        return loopback_bytes() - before < 10_000

    def test_switching_an_idle_connection_is_no_edge(self):
        epoll = self.enterContext(select.epoll())
        for end in (self.client, self.server):
            epoll.register(end, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
        self.assertEqual([events for _, events in epoll.poll(10)], [select.EPOLLOUT] * 2)
        self.assertEqual(epoll.poll(1), [])
        self.assertTrue(self.is_on_lane())
        self.client.send(b"x")
        self.assertIn((self.server.fileno(), select.EPOLLIN | select.EPOLLOUT), epoll.poll(10))

    def test_tiny_buffers_hold_the_sender_back(self):
        self.client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        time.sleep(0.2)
        taken = 0
        with contextlib.suppress(BlockingIOError):
            while taken < 1 << 20:
                taken += self.client.send(bytes(1024), socket.MSG_DONTWAIT)
        # The window that the server offered before it shrank its buffer still stands.
        self.assertLess(taken, 128 * 1024)


if __name__ == "__main__":
    enter_private_network()
    unittest.main()
