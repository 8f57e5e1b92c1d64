"""zeromq_echo.py server ENDPOINT, or client ENDPOINT BYTES, which prints the bytes moved."""

import sys

import zmq
from messages import there_and_back

role, endpoint, *work = sys.argv[1:]
with zmq.Context() as context, context.socket(zmq.REP if role == "server" else zmq.REQ) as peer:
    if role == "server":
        peer.bind(endpoint)
        while True:
            peer.send(peer.recv())
    peer.connect(endpoint)
    for message in there_and_back(work[0]):
        peer.send(message)
        assert peer.recv() == message, "the echo differs"
print(work[0])
