"""mpi_exchange.py BYTES, on two ranks: they swap messages, and the first prints the bytes moved."""

import sys

from messages import SIZE, there_and_back
from mpi4py import MPI

world = MPI.COMM_WORLD
other = 1 - world.rank
received = bytearray(SIZE)
moved = 0
for message in there_and_back(sys.argv[1]):
    versions = message, message[::-1]
    world.Sendrecv(versions[world.rank], other, recvbuf=received, source=other)
    assert received == versions[other], "the message differs"
    moved += SIZE
total = world.allreduce(moved)
if world.rank == 0:
    print(total)
