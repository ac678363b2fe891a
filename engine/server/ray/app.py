"""The Serve application, for the command line and for `serve deploy`."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from engine.cluster import Share
from engine.errors import EngineError, SettingError
from engine.receipts import log as journal
from engine.receipts.records import Receipts
from engine.server.access import KEYS_VARIABLE, Access, KeySources
from engine.server.app import create_app
from engine.server.limits import DEEPEST, SHUTDOWN_SECONDS, Limits
from engine.server.ray.fleet import REPORT_SECONDS, Fleet, Model, stay_on_loopback

_FRONT, _MODELS = "forkscore", "forkscore-models"

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_ROUTER: dict[str, Any] = {"request_router_class": "engine.server.ray.router.ConversationRouter"}
_COMMON: dict[str, Any] = {
    # So high that Ray queues nothing: an engine batches what it is given, and its queue refuses the excess.
    "max_ongoing_requests": 100_000,
    "max_constructor_retry_count": 1,
    "graceful_shutdown_timeout_s": SHUTDOWN_SECONDS,
    "logging_config": _LOGGING,
}


@serve.ingress()
class Front:
    """The deployment that runs the HTTP app, and passes each request on to a replica."""

    async def __init__(  # type: ignore[misc]
        self, replicas: DeploymentHandle, access: Access, limits: Limits, receipts: Receipts | None
    ) -> None:
        stay_on_loopback()
        if receipts:
            journal.create(receipts.path)  # the command checked this path on its own machine only
        fleet = Fleet(replicas)
        await fleet.refresh()
        while fleet.unavailable:
            await asyncio.sleep(REPORT_SECONDS / 10)
            await fleet.refresh()
        self._watch = asyncio.create_task(fleet.watch())
        self._app = create_app(fleet, access, limits, receipts, Fleet.ask)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def models(load: dict[str, Any], share: Share) -> serve.Application:
    """The deployment of the model's replicas. `load` holds the arguments of `Engine.load`."""
    return serve.deployment(
        Model,
        num_replicas=share.replicas,
        ray_actor_options=share.actor_options,
        request_router_config=RequestRouterConfig(**_ROUTER),
        **_COMMON,
    ).bind(load)


def front(
    access: Access, limits: Limits, receipts: Receipts | None, replicas: serve.Application | DeploymentHandle
) -> serve.Application:
    """Deploy one front, as it remembers where conversations are, on the head, to outlive any worker."""
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    return serve.deployment(Front, ray_actor_options=on_head, **_COMMON).bind(
        replicas, access, limits, receipts
    )


@contextmanager
def running(
    replicas: serve.Application, front: Callable[[DeploymentHandle], serve.Application], host: str, port: int
) -> Iterator[None]:
    """Serve from the head node of the cluster that this process has joined.

    The front is a separate application, so that it can finish its requests while the replicas still run.
    """
    if serve.status().proxies:  # it would keep its own address, which may be open to anyone
        raise SettingError("Serve already runs on this cluster: stop it, or add to it with `serve deploy`")
    logging.getLogger("ray.serve").disabled = True
    try:
        try:
            serve.start("HeadOnly", {"host": host, "port": port}, logging_config=_LOGGING)
            serve.run(front(serve.run(replicas, name=_MODELS, route_prefix=None)), name=_FRONT)
        except (RuntimeError, RayError, RayServeException) as error:
            raise EngineError(f"Ray could not start the server: {_cause(error)}") from None
        yield
    finally:
        serve.delete(_FRONT)
        serve.delete(_MODELS)
        if not serve.status().applications:
            serve.shutdown()


def _cause(error: Exception) -> str:
    """The message at the end of the traceback that Ray keeps, as text, for a deployment or for the proxy."""
    parts = (part for app in serve.status().applications.values() for part in app.deployments.values())
    said = next((part.message for part in parts if "Error: " in part.message), str(error))
    return re.split(r"^[\w.]+Error: ", said, flags=re.MULTILINE)[-1].strip()


class Arguments(BaseModel):
    """The `args` of an application in a Serve config. Most are named after options of `forkscore serve`."""

    model_config = ConfigDict(extra="forbid")

    model: str
    device: Literal["cpu", "cuda"]
    replicas: int = Field(1, ge=1)
    cpus: int = Field(1, ge=1)
    load: dict[str, Any] = {}  # further arguments of `Engine.load`
    api_keys_file: Path | None = None
    no_auth: bool = False
    allow_host: tuple[str, ...] = ()
    max_body_mib: int = Field(Limits.body_mib, ge=1)
    max_depth: int = Field(Limits.depth, ge=1, le=DEEPEST)
    max_questions: int = Field(Limits.questions, ge=1)
    max_request_tokens: int = Field(Limits.tokens, ge=1)
    receipts: Path | None = None
    keep_state: bool = False


def build(args: Arguments) -> serve.Application:
    """The application builder that a Serve config names."""
    access = Access(KeySources(args.api_keys_file).read(), args.allow_host)
    if bool(access.keys) == args.no_auth:  # Serve's config sets the address, which may be public
        raise SettingError(f"give either keys, in api_keys_file or {KEYS_VARIABLE}, or no_auth: true")
    limits = Limits(args.max_body_mib, args.max_depth, args.max_questions, args.max_request_tokens)
    load = args.load | {"model": args.model, "device": args.device, "max_request_tokens": limits.tokens}
    receipts = Receipts(args.receipts, keep_state=args.keep_state) if args.receipts else None
    share = Share(args.replicas, args.cpus, gpus=int(args.device == "cuda"))
    return front(access, limits, receipts, models(load, share))
