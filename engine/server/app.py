"""The ASGI app."""

import asyncio
import datetime
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.core import Engine
from engine.errors import UnavailableError
from engine.prompt.tokenizing.cancel import off_loop
from engine.receipts.records import Receipts
from engine.schema import Setup
from engine.schema.errors import Failure
from engine.server.access import Access, cache_scope
from engine.server.body import BodyReader
from engine.server.gateway import Gateway, Metrics, error_response
from engine.server.limits import Limits
from engine.server.recording import Recorder
from engine.server.routes import MODEL_ROUTES, answer_on

if TYPE_CHECKING:
    from engine.server.ray.fleet import Fleet

_PLAYGROUND = Path(__file__).with_name("playground")
# The page holds an API key, so it may load from and send to this server only, and no site may frame it.
_PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class ModelCard(BaseModel):
    name: str
    description: str
    release_date: datetime.date
    x_setup: Setup | None
    x_calibration: str | None  # the digest that replies carry


class Models(BaseModel):
    models: list[ModelCard]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


def create_app(
    engine: "Engine | Fleet",
    access: Access | None = None,
    limits: Limits | None = None,
    receipts: Receipts | None = None,
    ask: Callable[[Any, str, Any, str], Awaitable[Any]] = answer_on,
) -> FastAPI:
    """An ASGI app that answers with `engine`, which stays the caller's to close.

    On Ray, `engine` stands for all the replicas, and `ask` passes each request on to one of them.
    """
    access = access or Access()
    bodies, metrics = BodyReader(limits or Limits()), Metrics(lambda: engine.stats())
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

    async def answer(http: Request) -> Response:
        path, scope = http.scope["route"].path, cache_scope(http.headers)
        route = MODEL_ROUTES[path]
        async with (
            recorder.recording(engine.name, http) if recorder and route.decides else nullcontext() as call,
            bodies.read(http, route.request) as request,
        ):
            if call:
                call.read(request)
            reply = await _while_connected(http, ask(engine, path, request, scope))
            if call:
                call.reply = reply
            # A reply grows with its request, and a large one would hold up the event loop.
            body = await off_loop(reply.model_dump_json) if bodies.is_large(http) else reply.model_dump_json()
        return Response(body, media_type="application/json")

    for path, route in MODEL_ROUTES.items():
        app.post(path, summary=route.summary, response_model=route.reply)(answer)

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
        return PlainTextResponse(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers=_PAGE_HEADERS)

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND / "assets"))

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return error_response(error)

    _describe_requests(app.openapi(), needs_key=bool(access.keys))  # FastAPI keeps the edited document
    return app


async def _while_connected(http: Request, work: Awaitable[Any]) -> Any:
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


def _describe_requests(document: dict[str, Any], *, needs_key: bool) -> None:
    """Add request bodies and API keys to the OpenAPI document, since FastAPI handles neither here."""
    references, definitions = models_json_schema(
        [(route.request, "validation") for route in MODEL_ROUTES.values()],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= definitions["$defs"]
    for path, route in MODEL_ROUTES.items():
        body = {"schema": references[route.request, "validation"], "example": route.example}
        document["paths"][path]["post"]["requestBody"] = {
            "required": True,
            "description": "Plain, or with Content-Encoding: zstd or gzip.",
            "content": {"application/json": body},
        }
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        for path in ("/health", "/health/live"):
            document["paths"][path]["get"]["security"] = []
