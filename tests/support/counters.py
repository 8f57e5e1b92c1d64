"""The kernel's and the devices' own counts, which prove the path that bytes took."""

import json
import os

from .hosts import LOCAL, Host


def loopback_bytes(host: Host = LOCAL) -> int:
    """Bytes, with headers, between this network namespace's own addresses.

    Soft-RoCE's packets to its own host are not among them.
    """
    return int(host.read("/proc/net/dev").partition(" lo:")[2].split()[0])


def tcp_segments(host: Host = LOCAL) -> int:
    """Segments sent and received in this network namespace."""
    lines = host.read("/proc/net/snmp").splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return sum(int(values[names.index(name)]) for name in ("InSegs", "OutSegs"))


def rdma_packets(host: Host = LOCAL) -> int:
    """Packets sent and received by the host's RDMA devices."""
    if os.environ.get("TEST_RDMA_KIND") == "siw":
        # The lab counts its TCP traffic, in which one packet may stand for many.
        words = host.run(["nft", "list counter inet siw traffic"]).split()
        return int(words[words.index("packets") + 1]) + int(words[words.index("bytes") + 1]) // 4096
    links = json.loads(host.run(["rdma", "--json", "statistic", "show", "link"]))
    if any("sent_pkts" in link for link in links):
        return sum(link.get("sent_pkts", 0) + link.get("rcvd_pkts", 0) for link in links)
    # Adapters name their own statistics as they like, but all have the standard port counters.
    counts = host.run("cat /sys/class/infiniband/*/ports/*/counters/port_{xmit,rcv}_packets")
    return sum(map(int, counts.split()))
