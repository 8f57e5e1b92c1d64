"""A WSGI and an ASGI application, which answer every request with the file $PAGE."""

import os
from collections.abc import Callable
from pathlib import Path

PAGE = Path(os.environ["PAGE"]).read_bytes()


def wsgi(_request: dict, start_response: Callable) -> list[bytes]:
    start_response("200 OK", [("Content-Length", str(len(PAGE)))])
    return [PAGE]


async def asgi(_request: dict, _receive: Callable, send: Callable) -> None:
    headers = [(b"content-length", b"%d" % len(PAGE))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": PAGE})
