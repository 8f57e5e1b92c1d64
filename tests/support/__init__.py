"""What scripted tests share. In Meson, run them with `python` and `env: test_env`."""

from .counters import loopback_bytes, rdma_packets, tcp_segments
from .hosts import LOCAL, PEER, Host, Process
from .network import enter_private_network, free_port, wait_until
from .product import build_path, preload_env

__all__ = [
    "LOCAL",
    "PEER",
    "Host",
    "Process",
    "build_path",
    "enter_private_network",
    "free_port",
    "loopback_bytes",
    "preload_env",
    "rdma_packets",
    "tcp_segments",
    "wait_until",
]
