"""The ASGI app."""

import asyncio
import datetime
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.errors import UnavailableError
from engine.prompt.tokenizing.cancel import off_loop
from engine.receipts.records import Receipts
from engine.schema import Setup
from engine.schema.errors import Failure, error_response
from engine.server.access import Access, cache_scope
from engine.server.body import BodyReader
from engine.server.gateway import Gateway
from engine.server.limits import Limits
from engine.server.metrics import Metrics
from engine.server.openapi import describe_requests
from engine.server.recording import Recorder
from engine.server.routes import MODEL_ROUTES, ModelRoute, Served

T = TypeVar("T")

_PLAYGROUND = Path(__file__).with_name("playground")
# The page holds an API key, so it may load from and send to this server only, and no site may frame it.
_PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class ModelCard(BaseModel):
    """One entry of `/v1/models`."""

    name: str
    description: str
    release_date: datetime.date
    x_setup: Setup | None
    x_calibration: str | None  # the digest that replies carry


class Models(BaseModel):
    """The reply of `/v1/models`."""

    models: list[ModelCard]


class Health(BaseModel):
    """The reply of the health probes."""

    status: Literal["ok"] = "ok"


def create_app(
    engine: Served,
    access: Access | None = None,
    limits: Limits | None = None,
    receipts: Receipts | None = None,
    routes: Mapping[str, ModelRoute] = MODEL_ROUTES,
) -> FastAPI:
    """An ASGI app that answers with `engine`, which stays the caller's to close.

    The default `routes` need it to be an `Engine`.
    """
    access = access or Access()
    bodies, metrics = BodyReader(limits or Limits()), Metrics(engine, routes)
    app = FastAPIOffline(
        title="forkscore",
        summary="Probabilities for typed questions about a state, from one forward pass.",
        version="1",
        responses={"default": {"model": Failure, "description": "A refusal or a failure"}},
        static_url="/docs/assets",
        redoc_url=None,
    )
    app.add_middleware(Gateway, access=access, metrics=metrics)
    # The SDKs require a release date and a checkpoint records none, so the day of loading stands in.
    loaded = datetime.date.today()
    recorder = Recorder(receipts) if receipts else None

    for path, route in routes.items():
        endpoint = _endpoint(route, engine, bodies, recorder if route.decides else None)
        app.post(path, summary=route.summary, response_model=route.reply)(endpoint)

    @app.get("/v1/models", summary="The loaded model")
    async def models() -> Models:
        calibration = engine.calibration
        card = ModelCard(
            name=engine.name,
            description="Answers every request, whichever model the request names.",
            release_date=loaded,
            x_setup=engine.setup,
            x_calibration=calibration.digest if calibration else None,
        )
        return Models(models=[card])

    @app.head("/health/live", include_in_schema=False)
    @app.get("/health/live", summary="Whether the server can go on without a restart")
    async def live() -> Health:
        if engine.unavailable:
            raise UnavailableError(engine.unavailable)
        return Health()

    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="Whether the server can answer")
    async def health() -> Health:
        await live()
        if recorder:
            await recorder.check()
        return Health()

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return PlainTextResponse(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers=_PAGE_HEADERS)

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND / "assets"))

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return error_response(error)

    describe_requests(app, needs_key=bool(access.keys))
    return app


def _endpoint(
    route: ModelRoute, engine: Served, bodies: BodyReader, recorder: Recorder | None
) -> Callable[[Request], Coroutine[Any, Any, Response]]:
    async def answer(http: Request) -> Response:
        async with (
            recorder.recording(engine.name, http) if recorder else nullcontext() as call,
            bodies.read(http, route.request) as request,
        ):
            if call:
                call.read(request)
            reply = await _while_connected(
                http, route.answer(engine, request, scope=cache_scope(http.headers))
            )
            if call:
                call.reply = reply
            # A reply grows with its request, and a large one would hold up the event loop.
            body = await off_loop(reply.model_dump_json) if bodies.is_large(http) else reply.model_dump_json()
        return Response(body, media_type="application/json")

    return answer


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
