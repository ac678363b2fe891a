"""What every suite is made of: its options, the timing loops and a table of results."""

import asyncio
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")

_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"help": "a hub id or a folder"},
    "--device": {"default": "auto"},
    "--dtype": {"default": "auto"},
    "--quantize": {"help": "of the engine, and not of its peers"},
    "--rounds": {"type": int, "default": 3},
}


def suite_parser(module: str, description: str | None, *shared: str) -> ArgumentParser:
    """The parser of `python -m MODULE`, with the shared options that are named."""
    parser = ArgumentParser(
        f"python -m {module}", description=description, formatter_class=RawDescriptionHelpFormatter
    )
    for name in shared:
        parser.add_argument(name, **_SHARED_OPTIONS[name])
    return parser


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """The wall time of one call."""
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def interleaved(
    contenders: Mapping[str, object], rounds: Iterable[Sequence[Any]], measure: Callable[..., Any] = seconds
) -> dict[str, list[Any]]:
    """`measure(contender, *arguments)` for each round's arguments, by contender.

    The contenders take turns within a round, so that a change in the machine's speed affects them alike.
    """
    samples: dict[str, list[Any]] = {name: [] for name in contenders}
    for arguments in rounds:
        for name, contender in contenders.items():
            samples[name].append(measure(contender, *arguments))
    return samples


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


def duration(took: float) -> str:
    """Seconds as text, in ms below one second."""
    return f"{1000 * took:.3g} ms" if took < 0.9995 else f"{took:,.{2 if took < 10 else 1}f} s"


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table whose columns line up."""
    lines = [head, ["-"] * len(head), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def print_times(title: str, times: Mapping[str, Sequence[float]]) -> None:
    """Print each contender's median and worst time, and its median over the first contender's."""
    first = median(next(iter(times.values())))
    rows = (
        [name, duration(median(samples)), duration(max(samples)), f"{median(samples) / first:.2f}x"]
        for name, samples in times.items()
    )
    print_table([title, "Median", "Worst", "Over the first"], rows)
