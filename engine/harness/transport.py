"""An httpx2 transport that lets the official SDK call a decider in this process, with no socket."""

import datetime
import json
import uuid
from collections.abc import Mapping

import httpx2

from engine.deciders.decider import Decider, adapted
from engine.errors import EngineError
from engine.schema import Request
from engine.schema.decode import decode_request
from engine.schema.errors import Refusal, wire_error


class DeciderTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Serves sync and async clients from a decider, which the caller must still close."""

    def __init__(self, decider: Decider) -> None:
        self.decider = decider

    def handle_request(self, http: httpx2.Request) -> httpx2.Response:
        if _is(http, "GET", "/v1/models"):
            return self._models()
        try:
            reply = adapted(self.decider).answer(_parse(http, http.read()))
        except EngineError as error:
            return _response(*wire_error(error))
        return _response(200, reply.model_dump_json())

    async def handle_async_request(self, http: httpx2.Request) -> httpx2.Response:
        """`handle_request` for an async client."""
        if _is(http, "GET", "/v1/models"):
            return self._models()
        try:
            reply = await adapted(self.decider).aanswer(_parse(http, await http.aread()))
        except EngineError as error:
            return _response(*wire_error(error))
        return _response(200, reply.model_dump_json())

    def _models(self) -> httpx2.Response:
        # The SDK requires a release date, and no decider records one.
        card = {"name": self.decider.name, "description": "", "release_date": str(datetime.date.today())}
        return _response(200, json.dumps({"models": [card]}))


def _is(http: httpx2.Request, method: str, route: str) -> bool:
    return http.method == method and http.url.path.endswith(route)


def _parse(http: httpx2.Request, body: bytes) -> Request:
    if not _is(http, "POST", "/v1/systemone"):
        raise Refusal(404, "in process there are only POST /v1/systemone and GET /v1/models")
    if http.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Refusal(415, "images and multipart bodies are not supported; send text as one JSON body")
    try:
        # httpx2 decompresses only what it takes for a response.
        return decode_request(httpx2.Response(200, headers=http.headers, content=body).content)
    except httpx2.DecodingError as error:
        raise Refusal(400, f"the body does not match its Content-Encoding: {error}") from error


def _response(status: int, body: str | bytes, headers: Mapping[str, str] | None = None) -> httpx2.Response:
    always = {"content-type": "application/json", "x-typesafe-request-id": uuid.uuid4().hex}
    return httpx2.Response(status, content=body, headers={**(headers or {}), **always})
