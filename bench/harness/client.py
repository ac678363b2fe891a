"""The engine behind its HTTP server, and a client light enough not to be what is measured."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

from bench.harness.processes import LOOPBACK
from engine import Engine
from engine.server.app import create_app
from engine.server.network import bind, frozen_heap, http_server


class LightClient:
    """Posts to /v1/systemone on loopback, keeping its connections open."""

    def __init__(self, port: int, key: str | None = None) -> None:
        self._port = port
        self._authorization = f"authorization: Bearer {key}\r\n".encode() if key else b""
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def message(self, request: object) -> bytes:
        """The bytes that `post` sends."""
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        head = b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\n%bcontent-length: %d\r\n\r\n"
        return head % (self._authorization, len(body)) + body

    async def post(self, request: object) -> tuple[int, Any]:
        """The status and the reply. Cancelling it closes its connection, as a client that leaves does."""
        while self._idle and self._idle[-1][0].at_eof():  # the server has closed this idle connection
            self._idle.pop()[1].close()
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(LOOPBACK, self._port)
        )
        try:
            writer.write(self.message(request))
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        except BaseException:
            writer.close()
            raise
        self._idle.append((reader, writer))
        return int(head.split()[1]), json.loads(reply)

    async def answer(self, request: object) -> Any:
        """The reply to a request that must succeed."""
        status, reply = await self.post(request)
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {reply}")
        return reply


@contextmanager
def serving(engine: Engine) -> Iterator[LightClient]:
    """Serve the engine from a thread of this process, and yield a client of it."""
    with bind(LOOPBACK, 0, loopback_only=True) as listener, frozen_heap():
        listener.listen()
        server = http_server(create_app(engine))
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield LightClient(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
