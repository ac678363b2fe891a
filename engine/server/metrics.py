"""Prometheus metrics."""

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from engine.server.routes import Served

# From a short request on a GPU to a long one on a CPU.
_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    """One app's metrics. Each has its own registry, so that two apps can share a process."""

    def __init__(self, engine: Served, routes: Collection[str]) -> None:
        self._engine, self._routes = engine, routes
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._seconds = Histogram(
            "forkscore_request_seconds",
            "From a request's headers to the end of its reply.",
            ("route", "status"),
            buckets=_SECONDS,
            registry=self._registry,
        )

    def observe(self, path: str, status: int, seconds: float) -> None:
        """Count a finished request."""
        # Any other path is the caller's text, and each would start a new series.
        if path in self._routes:
            self._seconds.labels(path, status).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Read the engine's counters, on each scrape."""
        stats = self._engine.stats()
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

    def text(self) -> bytes:
        """All metrics in Prometheus's text format."""
        return generate_latest(self._registry)
