"""The routes."""

import asyncio
import datetime
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.core import Engine
from engine.server.access import Access
from engine.server.body import read_request
from engine.server.errors import error_response
from engine.server.gateway import Gateway

T = TypeVar("T")


def create_app(engine: Engine, access: Access | None = None) -> FastAPI:
    """An ASGI app that answers with `engine`, which stays the caller's to close."""
    app = FastAPI(title="forkscore", openapi_url=None)
    app.add_middleware(Gateway, access=access or Access())
    # The SDKs require a release date and a checkpoint records none, so the day of loading stands in.
    model = {
        "name": engine.name,
        "description": "Answers every request, whichever model the request names.",
        "release_date": datetime.date.today().isoformat(),
    }

    @app.post("/v1/systemone")
    async def system_one(http: Request) -> Response:
        request = await read_request(http)
        reply = await _while_connected(http, engine.aanswer(request))
        return Response(reply.model_dump_json(), media_type="application/json")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"models": [model]})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return error_response(error)

    return app


async def _while_connected(http: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and cancel it if the client leaves first."""
    working = asyncio.ensure_future(work)
    # The body has been read, so the only message still to come is the disconnect.
    leaving = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
