"""From HTTP bodies to requests, in bounded memory and without holding up the event loop."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import numpy as np
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from engine.errors import BusyError, TooLongError
from engine.schema import Bounds, validate
from engine.schema.decode import decode_json
from engine.schema.errors import Refusal
from engine.server.limits import MIB, STALL_SECONDS, Limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SMALL_BYTES = 16 * 1024  # parsed on the event loop, and never turned away for want of room
LARGEST_BODIES_HELD = 4
BYTES_PER_VALUE = 128  # as Python objects
UPLOAD_SECONDS = 120  # for a whole body, which counts against the budget while it arrives
_WINDOW_BYTES = 2**18  # other threads get a turn between windows

T = TypeVar("T", bound=BaseModel)

_DECODERS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {"gzip": gzip.open, "zstd": zstd.open}


class BodyReader:
    """Reads request bodies. Large ones share one memory budget, from their first bytes to their reply."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._max_bytes = limits.body_mib * MIB
        self._bounds = Bounds(limits.depth, limits.questions, short_names=True)
        self._room = LARGEST_BODIES_HELD * max(limits.body_mib, Limits.body_mib) * MIB
        self._held: dict[Request, int] = {}
        self._parsing = asyncio.Lock()  # parsing takes several times a body's size, so one at a time

    @asynccontextmanager
    async def read(self, http: Request, kind: type[T]) -> AsyncIterator[T]:
        """Receive, decompress and validate a body. It counts against the budget until the context ends."""
        try:
            yield await self._read(http, kind)
        finally:
            self._held.pop(http, None)

    def is_large(self, http: Request) -> bool:
        """Whether the body counts against the budget."""
        return http in self._held

    async def _read(self, http: Request, kind: type[T]) -> T:
        encoding = _encoding(http)
        sent = await self._receive(http)
        if len(sent) <= SMALL_BYTES and len(body := _inflate(sent, encoding, SMALL_BYTES)) <= SMALL_BYTES:
            return self._parse(body, kind)
        async with self._parsing:
            body, values = await run_in_threadpool(self._inflate_and_count, sent, encoding)
            self._hold(http, len(body) + values * BYTES_PER_VALUE)
            return await run_in_threadpool(self._parse, body, kind)

    async def _receive(self, http: Request) -> bytes:
        self._check_size(int(http.headers.get("content-length", 0)))
        sent = io.BytesIO()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
                async for chunk in http.stream():
                    stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                    size = sent.tell() + len(chunk)
                    self._check_size(size)
                    if size > SMALL_BYTES:
                        self._hold(http, size)
                    sent.write(chunk)
        except TimeoutError:
            message = f"the body paused for {STALL_SECONDS} s, or did not arrive within {UPLOAD_SECONDS} s"
            raise Refusal(408, message, headers={"connection": "close"}) from None
        return sent.getvalue()

    def _inflate_and_count(self, sent: bytes, encoding: str) -> tuple[bytes, int]:
        body = _inflate(sent, encoding, self._max_bytes)
        self._check_size(len(body))
        if (values := count_values(body)) > self._limits.tokens:
            raise TooLongError(
                f"the body has about {values:,} JSON values, and the limit is {self._limits.tokens:,} tokens"
            )
        return body, values

    def _parse(self, body: bytes, kind: type[T]) -> T:
        return validate(kind, decode_json(body, self._bounds.depth, "utf-8-sig"), self._bounds)

    def _hold(self, http: Request, size: int) -> None:
        self._held[http] = size
        if len(self._held) > 1 and sum(self._held.values()) > self._room:
            raise BusyError("the server is holding too many large bodies")

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            limit = self._limits.body_mib
            raise Refusal(413, f"the body is over the limit of {limit} MiB after decompression")


def _encoding(http: Request) -> str:
    if http.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Refusal(415, "images and multipart bodies are not supported; send text as one JSON body")
    encoding = http.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in ("identity", *_DECODERS):
        raise Refusal(415, f"Content-Encoding {encoding!r} is not supported; use zstd, gzip or none")
    return encoding


def _inflate(sent: bytes, encoding: str, limit: int) -> bytes:
    """Decompress, stopping one byte past `limit`."""
    if encoding == "identity":
        return sent
    body = io.BytesIO()
    try:
        with _DECODERS[encoding](io.BytesIO(sent)) as stream:
            # In pieces, because one large read holds three copies.
            while piece := stream.read(min(MIB, limit + 1 - body.tell())):
                body.write(piece)
    except (gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError) as error:
        raise Refusal(400, f"the body is not valid {encoding}: {error}") from error
    return body.getvalue()


def count_values(data: bytes) -> int:
    """The commas and opening brackets outside the strings of UTF-8 JSON: about one for each value.

    Parsing the three bytes `[],` allocates sixty, so a body is counted before it is parsed.
    """
    count, in_string, escape = 0, False, b""
    for start in range(0, len(data), _WINDOW_BYTES):
        window = (escape + data[start : start + _WINDOW_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if window.endswith(b"\\") else b""
        codes = np.frombuffer(window, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        marks = np.flatnonzero((codes == ord(",")) | (codes == ord("[")) | (codes == ord("{")))
        count += int(np.count_nonzero(np.searchsorted(quotes, marks) % 2 == in_string))
        in_string ^= len(quotes) % 2 == 1
    return count
