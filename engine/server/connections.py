"""An HTTP server that no slow or silent client can fill up or keep from stopping.

uvicorn times a connection only between requests, and accepts new ones until the process has no file left.
"""

import asyncio
import logging
import socket
import sys
import time
from collections import OrderedDict
from functools import partial
from typing import Any

import psutil
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.server import limits

logger = logging.getLogger("engine")

_SPARE_FILES = 64  # for receipts, reloads, the playground's files and the device
_GRACE_SECONDS = 0.25  # a new connection has this long to send its request before it can lose its place
_RETRY_SECONDS = 0.02
_WARNING_SECONDS = 60


class Connection(H11Protocol):
    """An HTTP connection that tracks how long its client has been silent.

    It parses with h11, because httptools drops the body of a request that offers an upgrade, as Java's do.
    """

    def __init__(self, peers: "OrderedDict[Connection, None]", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._peers = peers  # all open connections, the longest silent first
        self._since = time.monotonic()
        self._between_requests = False
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._peers[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Headers get one period in all, so that a trickle of them cannot keep a connection.
        progressed, self._between_requests = self._between_requests, False
        state = self.conn.our_state
        super().data_received(data)
        if not self._has_request and self.conn.our_state is not state:
            self.on_response_complete()  # a body ended after its refusal, so the idle time starts now
        elif progressed or self._has_request:
            self._restart_clock()

    def on_response_complete(self) -> None:
        self._between_requests = True
        self._restart_clock()
        super().on_response_complete()

    def waited(self) -> float | None:
        """Seconds spent waiting for the client, or None while it is the client that waits."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent and self._has_request and not self.cycle.more_body:
            return None
        return time.monotonic() - self._since

    def drop_if_stalled(self) -> None:
        """Abort if the headers or the reading of a reply have stalled.

        The app times the body, so that it can reply 408, and uvicorn times the pause between requests.
        """
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent != before:
            self._restart_clock()
        timed = self._unsent or not (self._has_request or self._between_requests)
        if timed and time.monotonic() - self._since > limits.STALL_SECONDS:
            self.transport.abort()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _restart_clock(self) -> None:
        self._since = time.monotonic()
        if self in self._peers:
            self._peers.move_to_end(self)


class Server(uvicorn.Server):
    """A uvicorn server that accepts a connection only when it has a file descriptor to spare."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._open = OrderedDict[Connection, None]()
        self._room = connection_room()
        self._next_warning = 0.0
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or []]

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            for connection in list(self._open):
                connection.drop_if_stalled()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(limits.SHUTDOWN_SECONDS, self._drop_all)
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)
        deadline.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        connection = partial(
            Connection,
            self._open,
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:  # the client has already left
                continue
            except OSError as error:  # something else has taken the spare files
                await self._make_room(f"cannot accept a connection: {error.strerror}")
                continue
            try:
                while len(self._open) >= self._room:
                    await self._make_room(f"all {self._room:,} connections are taken")
            except asyncio.CancelledError:
                client.close()
                raise
            connecting = asyncio.ensure_future(loop.connect_accepted_socket(connection, client))
            try:
                await asyncio.shield(connecting)
            except OSError:
                client.close()
            finally:  # uvloop would never report the end of a connection that was cancelled half made
                if not connecting.done():
                    await asyncio.wait([connecting])

    async def _make_room(self, cause: str) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            logger.warning("%s; closing those that have been silent the longest", cause)
        idlest = next((each for each in self._open if each.waited() is not None), None)
        if idlest and (idlest.waited() or 0) >= _GRACE_SECONDS:
            idlest.transport.abort()
            await asyncio.sleep(0)
            return
        if busy := next((each for each in self._open if each.waited() is None), None):
            busy.shutdown()  # closes after its reply; otherwise busy clients would hold every slot
        await asyncio.sleep(_RETRY_SECONDS)

    def _drop_all(self) -> None:
        """Abort every connection. Their requests end as disconnects, so work stops and receipts are kept."""
        if self._open:
            logger.warning(
                "closing %d connections still open after %g s", len(self._open), limits.SHUTDOWN_SECONDS
            )
        for connection in list(self._open):
            connection.transport.abort()


def connection_room() -> int:
    """How many connections fit under the process's limit on open files."""
    if sys.platform == "win32":
        return limits.MAX_CONNECTIONS
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    free = files - psutil.Process().num_fds()
    return min(max(free - _SPARE_FILES, free // 2, 1), limits.MAX_CONNECTIONS)
