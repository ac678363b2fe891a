"""Timing the engine and its peers in turn, on the same weights and requests."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import peers
from bench.floor import Floor
from bench.shapes import SHAPES, random_model, shape_config
from bench.workloads import Workload
from engine import Engine
from engine.loading.settings import Settings

OURS = "forkscore"


def load_pair(
    name: str,
    device: str,
    dtype: str,
    tokenizer: str | None = None,
    cache_bytes: int | None = None,
    quantize: str | None = None,
    **changes: Any,
) -> tuple[Engine, Any]:
    """The engine and an unquantised transformers model, with the same weights: random for a shape."""
    settings = Settings.resolve(device, dtype)
    load = partial(
        Engine.load, device=device, dtype=dtype, cache_bytes=cache_bytes, quantize=quantize, orders=1
    )
    if name not in SHAPES:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=settings.dtype)
        return load(name), model.to(settings.device)
    model = random_model(shape_config(name, **changes), settings.device, settings.dtype)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        if tokenizer:
            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        return load(folder, weights=model.state_dict()), model


def contenders(engine: Engine, model: Any, *, per_question: bool = True) -> dict[str, peers.Contender]:
    field: dict[str, peers.Contender] = {
        OURS: partial(peers.forkscore, engine),
        "transformers, forked": partial(peers.forked, model),
    }
    if engine.info.quantized == "nf4":
        field["transformers, forked, nf4"] = partial(peers.forked, peers.in_nf4(model))
    if per_question:
        field["transformers, per question"] = partial(peers.per_question, model)
    return field


def race(
    field: Mapping[str, peers.Contender], workload: Workload, vocab: int, floor: Floor, rounds: int
) -> dict[str, Any]:
    """Median wall times, and how ours compares. In each round everyone answers the same new request."""
    rng = random.Random()  # unseeded, so that no workload finds another's state in a cache
    for contender in field.values():  # two questions warm a peer up without doubling its time
        state, questions = workload.draw(rng, vocab)
        contender(state, questions[:2])
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        request = workload.draw(rng, vocab)
        for name, contender in field.items():
            times[name].append(1000 * seconds(contender, *request))
    medians = {name: statistics.median(values) for name, values in times.items()}
    floor_ms = 1000 * floor.seconds(workload.tokens)
    return {
        "median_ms": medians,
        "range_ms": {name: [min(values), max(values)] for name, values in times.items()},
        "speedup": min(ms for name, ms in medians.items() if name != OURS) / medians[OURS],
        "floor_ms": floor_ms,
        "floor_share": floor_ms / medians[OURS],
    }


def back_to_back(contender: peers.Contender, workload: Workload, vocab: int, rounds: int) -> float:
    """The median milliseconds with no peer in between: the host is warmer, and a GPU hotter."""
    rng = random.Random()
    return 1000 * statistics.median(seconds(contender, *workload.draw(rng, vocab)) for _ in range(rounds))


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def describe(name: str, result: Mapping[str, Any]) -> str:
    ours = result["median_ms"][OURS]
    lines = [
        f"{name}: {result['speedup']:.2f}x the best peer; "
        f"the matmul floor, {result['floor_ms']:,.1f} ms, is {result['floor_share']:.0%} of our time"
    ]
    lines += [f"  {who:<40}{ms:>11,.1f} ms{ms / ours:>8.2f}x" for who, ms in result["median_ms"].items()]
    return "\n".join(lines)
