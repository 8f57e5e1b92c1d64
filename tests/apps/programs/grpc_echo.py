"""grpc_echo.py server ADDRESS:PORT, or unary|stream ADDRESS:PORT BYTES.

The client checks each echo, and prints the bytes moved.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from messages import there_and_back


def serve(where: str) -> None:
    methods = {
        "unary": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    }
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    server.add_insecure_port(where)
    server.start()
    server.wait_for_termination()


def call(manner: str, where: str, work: str) -> None:
    with grpc.insecure_channel(where, [("grpc.enable_http_proxy", 0)]) as channel:
        if manner == "unary":
            echoes = map(channel.unary_unary("/Echo/unary"), there_and_back(work))
        else:
            echoes = channel.stream_stream("/Echo/stream")(there_and_back(work))
        for echo, message in zip(echoes, there_and_back(work), strict=True):
            assert echo == message, "the echo differs"
    print(work)


if sys.argv[1] == "server":
    serve(sys.argv[2])
else:
    call(*sys.argv[1:])
