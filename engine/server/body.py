"""From an HTTP body to a request, holding no more than the size limit at either step."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HTTPRequest

from engine.schema import Request
from engine.server.decode import decode_request
from engine.server.errors import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 32 * 2**20

_DECODERS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    "identity": lambda stream: stream,
    "gzip": lambda stream: gzip.GzipFile(fileobj=stream),
    "zstd": zstd.ZstdFile,
}


async def read_request(http: HTTPRequest) -> Request:
    if http.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Refusal(415, "images and multipart bodies are not supported; send text as one JSON body")
    encoding = http.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in _DECODERS:
        raise Refusal(415, f"Content-Encoding {encoding!r} is not supported; use zstd, gzip or none")
    _check_size(int(http.headers.get("content-length", 0)))
    sent = io.BytesIO()
    async for chunk in http.stream():
        _check_size(sent.tell() + len(chunk))
        sent.write(chunk)
    sent.seek(0)
    # Even a small body can inflate to megabytes, which must not hold up the event loop.
    return await run_in_threadpool(lambda: decode_request(_inflate(sent, encoding)))


def _inflate(sent: io.BytesIO, encoding: str) -> bytes:
    try:
        with _DECODERS[encoding](sent) as stream:
            body = stream.read(MAX_BODY_BYTES + 1)
    except (gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError) as error:
        raise Refusal(400, f"the body is not valid {encoding}: {error}") from error
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB after decompression")
