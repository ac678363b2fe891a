"""A replica of the model, and all of them as the front sees them."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from pydantic import BaseModel
from ray import serve
from ray.exceptions import RayActorError
from ray.serve._private import replica as ray_replica
from ray.serve.handle import DeploymentHandle
from ray.util import get_node_ip_address

from engine.core import Engine
from engine.errors import EngineError, UnavailableError
from engine.schema import Setup
from engine.server.routes import answer_on

ATTEMPTS = 3  # few, because the request itself may be what kills replicas
REPORT_SECONDS = 2
_SILENT_SECONDS = 10  # a replica that takes longer to report counts as down
_GAUGES = ("queued", "cache_bytes")


@dataclass(frozen=True)
class CalibrationId:
    """All that the front needs of a calibration."""

    digest: str


@dataclass(frozen=True)
class ReplicaStatus:
    """What a replica reports to the front, for /health, /metrics and /v1/models."""

    replica: str
    model: str
    stats: dict[str, int]
    setup: Setup | None = None
    calibration: CalibrationId | None = None


def stay_on_loopback() -> None:
    """On a loopback node, bind this replica's gRPC port to loopback. Serve would use every interface."""
    if ip_address(host := get_node_ip_address()).is_loopback:
        add_port = ray_replica.add_port_to_grpc_server
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


class Model:
    """A Serve replica that holds one copy of the model."""

    def __init__(self, load: dict[str, Any]) -> None:
        stay_on_loopback()
        self._engine = Engine.load(**load)
        self._engine.prompter  # noqa: B018  a model with no tokenizer must fail now, not on every request

    async def answer(self, path: str, request: BaseModel, scope: str) -> BaseModel | EngineError:
        """Answer on a route. An error is returned, since Ray would log a raised one, quoting the request."""
        try:
            return await answer_on(self._engine, path, request, scope)
        except EngineError as error:
            return error

    async def report(self) -> ReplicaStatus:
        """This replica's status. Raises if it is unhealthy."""
        await self.check_health()
        replica = serve.get_replica_context().replica_id.unique_id
        engine = self._engine
        fit = CalibrationId(engine.calibration.digest) if engine.calibration else None
        return ReplicaStatus(replica, engine.name, engine.stats(), engine.setup, fit)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._engine.unavailable:
            raise UnavailableError(self._engine.unavailable)


class Fleet:
    """All the replicas, with the attributes that `create_app` expects of an engine."""

    def __init__(self, replicas: DeploymentHandle) -> None:
        self.name = ""
        self.setup: Setup | None = None
        self.calibration: CalibrationId | None = None
        self.unavailable: str | None = "no replica has started"
        self._replicas = replicas
        self._stats: dict[str, dict[str, int]] = {}  # dead replicas stay in it, so that no counter falls

    def stats(self) -> dict[str, int]:
        """`Engine.stats`, summed over the replicas."""
        totals = Counter[str]()
        for stats in self._stats.values():
            totals.update(stats)
        return totals

    async def refresh(self) -> None:
        """Ask every replica for its status."""
        try:
            results = await self._replicas.broadcast("report").results_async(
                timeout_s=_SILENT_SECONDS, return_exceptions=True
            )
        except Exception:  # Ray raises several kinds when it knows of no replica
            results = []
        reports = [result for result in results if isinstance(result, ReplicaStatus)]
        self._stats = {replica: stats | dict.fromkeys(_GAUGES, 0) for replica, stats in self._stats.items()}
        for report in reports:
            self.name, self._stats[report.replica] = report.model, report.stats
            self.setup, self.calibration = report.setup, report.calibration
        self.unavailable = None if reports else "no replica answers"

    async def watch(self) -> None:
        """Refresh for ever."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await self.refresh()

    async def ask(self, path: str, request: BaseModel, scope: str) -> BaseModel:
        """Have a replica answer, and try another if it dies."""
        for _ in range(ATTEMPTS):
            try:
                reply = await self._replicas.answer.remote(path, request, scope)
            except RayActorError:  # Ray reroutes only requests that the replica had not yet accepted
                continue
            if isinstance(reply, EngineError):
                raise reply
            return reply
        raise UnavailableError(f"{ATTEMPTS} replicas died while they held this request")
