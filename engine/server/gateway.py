"""Middleware that gives each request an id, checks access, keeps metrics and turns errors into replies."""

import logging
import time
import traceback
import uuid
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.schema.errors import Refusal, wire_error
from engine.server.access import Access
from engine.server.routes import MODEL_ROUTES

logger = logging.getLogger("engine")

# Neither a probe nor a browser's address bar can send a key, and these reveal nothing about callers.
_KEYLESS_PATHS = ("/health", "/health/live", "/", "/docs", "/openapi.json")
_KEYLESS_FOLDERS = ("/playground/", "/docs/")
_CLIENT_LEFT = 499  # as nginx counts it
# In seconds, from a short request on a GPU to a long one on a CPU.
_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    """One app's Prometheus metrics. Each has its own registry, so that two apps can share a process."""

    def __init__(self, stats: Callable[[], dict[str, int]]) -> None:
        self._stats = stats
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._seconds = Histogram(
            "forkscore_request_seconds",
            "From a request's headers to the end of its reply.",
            ("route", "status"),
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )

    def observe(self, path: str, status: int, seconds: float) -> None:
        """Count a finished request."""
        # Any other path is the caller's text, and each would start a new series.
        if path in MODEL_ROUTES:
            self._seconds.labels(path, status).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Read the engine's counters, on each scrape."""
        stats = self._stats()
        yield GaugeMetricFamily("forkscore_queued", "Places taken in the engine's queue.", stats["queued"])
        yield GaugeMetricFamily("forkscore_cache_bytes", "Size of the prefix cache.", stats["cache_bytes"])
        yield SummaryMetricFamily(
            "forkscore_batch_size", "Requests in a forward pass.", stats["passes"], stats["jobs_in_passes"]
        )
        yield CounterMetricFamily(
            "forkscore_computed_tokens", "Tokens run through the model.", stats["computed_tokens"]
        )
        yield CounterMetricFamily(
            "forkscore_cached_tokens",
            "Tokens taken from the cache or another request.",
            stats["cached_tokens"],
        )


class Gateway:
    """Plain ASGI, because Starlette's HTTP middleware adds a task per request and hides disconnects."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self.app = app
        self.access = access
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request_id, started, status = uuid.uuid4().hex, time.perf_counter(), _CLIENT_LEFT
        path = scope["path"]
        scope.setdefault("state", {}).update(request_id=request_id, key=None)

        async def send_stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-typesafe-request-id", request_id.encode()),
                    (b"server-timing", b"total;dur=%.1f" % (1000 * (time.perf_counter() - started))),
                ]
            await send(message)

        try:
            headers = Headers(scope=scope)
            self.access.check_site(headers)
            if path not in _KEYLESS_PATHS and not path.startswith(_KEYLESS_FOLDERS):
                scope["state"]["key"] = self.access.check_key(headers)
            await self.app(scope, receive, send_stamped)
        except Exception as error:
            # A future and its exception form a cycle, which would keep the body until a full collection.
            traceback.clear_frames(error.__traceback__)
            if not isinstance(error, ClientDisconnect):
                response = error_response(error)
                if response.status_code == 500 and not isinstance(error, Refusal):
                    _log_failure(request_id, error)
                await response(scope, receive, send_stamped)
        finally:
            self.metrics.observe(path, status, time.perf_counter() - started)


def error_response(error: Exception) -> Response:
    """`wire_error` as a Starlette response. It also covers Starlette's own exceptions."""
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    status, body, headers = wire_error(error)
    return Response(body, status, headers, media_type="application/json")


def _log_failure(request_id: str, error: Exception) -> None:
    # The stack without the message, which could quote the state.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("request %s failed with %s\n%s", request_id, type(error).__name__, stack.rstrip())
