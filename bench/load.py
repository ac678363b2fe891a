"""Throughput with many clients, each sending its next request when the last is answered."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from bench.workloads import LABELS, Workload
from engine import Engine

T = TypeVar("T")


async def closed_loop(
    send: Callable[[T], Awaitable[object]], requests: Sequence[T], clients: int
) -> dict[str, float]:
    """Requests per second from the first sent to the last answered, and the latency."""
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
        "median_ms": statistics.median(latencies),
        "worst_ms": max(latencies),
    }


def throughput(engine: Engine, workload: Workload, clients: int, requests: int) -> dict[str, float]:
    rng = random.Random()
    drawn = (workload.draw(rng, engine.vocab) for _ in range(requests))
    batches = [[state + question for question in questions] for state, questions in drawn]
    return asyncio.run(
        closed_loop(lambda prompts: engine.anext_token_logits(prompts, LABELS), batches, clients)
    )
