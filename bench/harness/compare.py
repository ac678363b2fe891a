"""Timing the engine and its peers in turn, on the same weights and requests."""

import random
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.harness.floor import Floor
from bench.harness.shapes import SHAPES, random_model, shape_config
from bench.harness.timing import interleaved, medians
from bench.harness.workloads import Contender, Workload, engine_logits
from bench.peers.transformers import forked, in_nf4, whole_prompts
from engine import Engine
from engine.loading.settings import Settings

OURS = "forkscore"


def engine_on(model: Any, tokenizer: str | None = None, **options: Any) -> Engine:
    """An engine on the weights of a transformers model. `options` are those of `Engine.load`."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        if tokenizer:
            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        return Engine.load(folder, weights=model.state_dict(), **options)


def load_pair(
    name: str,
    device: str,
    dtype: str,
    tokenizer: str | None = None,
    quantize: str | None = None,
    **changes: Any,
) -> tuple[Engine, Any]:
    """The engine and an unquantised transformers model, with the same weights: random for a shape."""
    settings = Settings.resolve(device, dtype)
    options: dict[str, Any] = {"device": device, "dtype": dtype, "quantize": quantize, "orders": 1}
    if name not in SHAPES:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=settings.dtype)
        return Engine.load(name, **options), model.to(settings.device)
    model = random_model(shape_config(name, **changes), settings.device, settings.dtype)
    return engine_on(model, tokenizer, **options), model


def contenders(engine: Engine, model: Any, *, per_question: bool = True) -> dict[str, Contender]:
    """The engine, and each way to run the transformers model, by name."""
    named: dict[str, Contender] = {OURS: partial(engine_logits, engine)}
    named["transformers, forked"] = partial(forked, model)
    if engine.info.quantized == "nf4":
        named["transformers, forked, nf4"] = partial(forked, in_nf4(model))
    if per_question:
        named["transformers, per question"] = partial(whole_prompts, model)
    return named


def race(
    named: Mapping[str, Contender], workload: Workload, vocab: int, floor: Floor, rounds: int
) -> dict[str, Any]:
    """Median wall times, and how ours compares. In each round everyone answers the same new request."""
    rng = random.Random()  # unseeded, so that no workload finds another's state in a cache
    for contender in named.values():  # two questions warm a peer up without doubling its time
        state, questions = workload.draw(rng, vocab)
        contender(state, questions[:2])
    times = interleaved(named, (workload.draw(rng, vocab) for _ in range(rounds)))
    median_ms = {name: 1000 * took for name, took in medians(times).items()}
    floor_ms = 1000 * floor.seconds(workload.tokens)
    return {
        "median_ms": median_ms,
        "range_ms": {name: [1000 * min(values), 1000 * max(values)] for name, values in times.items()},
        "speedup": min(ms for name, ms in median_ms.items() if name != OURS) / median_ms[OURS],
        "floor_ms": floor_ms,
        "floor_share": floor_ms / median_ms[OURS],
    }


def describe(name: str, result: Mapping[str, Any]) -> str:
    """A result of `race` as text."""
    ours = result["median_ms"][OURS]
    lines = [
        f"{name}: {result['speedup']:.2f}x the best peer; "
        f"the matmul floor, {result['floor_ms']:,.1f} ms, is {result['floor_share']:.0%} of our time"
    ]
    lines += [f"  {who:<40}{ms:>11,.1f} ms{ms / ours:>8.2f}x" for who, ms in result["median_ms"].items()]
    return "\n".join(lines)
