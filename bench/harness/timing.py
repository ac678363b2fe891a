"""The timing loops."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """The wall time of one call."""
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def interleaved(
    contenders: Mapping[str, T], rounds: Iterable[Sequence[Any]], measure: Callable[..., float] = seconds
) -> dict[str, list[float]]:
    """`measure(contender, *arguments)` for each round's arguments, by contender.

    The contenders take turns within a round, so that a change in the machine's speed affects them alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for arguments in rounds:
        for name, contender in contenders.items():
            samples[name].append(measure(contender, *arguments))
    return samples


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The median of each contender's samples."""
    return {name: median(values) for name, values in samples.items()}


async def closed_loop(
    send: Callable[[T], Awaitable[object]], requests: Sequence[T], clients: int
) -> dict[str, float]:
    """Throughput and latency when each client sends its next request as soon as the last is answered."""
    left, latencies = iter(requests), []

    async def client() -> None:
        for request in left:
            sent = time.perf_counter()
            await send(request)
            latencies.append(1000 * (time.perf_counter() - sent))

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return {
        "per_second": len(requests) / (time.perf_counter() - started),
        "median_ms": median(latencies),
        "worst_ms": max(latencies),
    }
