"""Timing the engine and its peers in turn, on the same weights and requests, against the matmul floor."""

import random
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.harness.shapes import SHAPES, random_model, shape_config
from bench.harness.suite import interleaved, print_times, seconds
from bench.harness.workloads import LABELS, Contender, Workload
from bench.peers.transformers import forked, in_nf4, whole_prompts
from engine import Engine
from engine.loading.settings import Settings
from engine_kernels.select import select_kernels

OURS, PER_QUESTION = "forkscore", "transformers, per question"
MANY_QUESTIONS = 10  # from this many on, a whole prompt for each is too slow to be worth timing


@dataclass(frozen=True)
class Floor:
    """A roofline: a model's matmul weights, and the device's compute and memory rates."""

    weights: int  # in the layers' matrices, of those that one token uses
    weight_bytes: int
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, model: Any) -> "Floor":
        """Take the best rate of a large matmul, and of a pass over more memory than any cache."""
        device, dtype = model.device, model.dtype
        weights, used = layer_weights(model)
        size = 2048 if device.type == "cpu" else 8192
        x = torch.randn(size, size, device=device, dtype=dtype)
        ops, _ = select_kernels(device.type, dtype)
        packed = ops.pack(x, dtype)
        block = torch.ones(1 << 28, device=device)
        return cls(
            used,
            weights * dtype.itemsize,
            2 * size**3 / _best_time(lambda: ops.linear(x, packed)),
            block.nbytes / _best_time(block.sum),
        )

    def seconds(self, tokens: int) -> float:
        return max(
            2 * self.weights * tokens / self.flops_per_second, self.weight_bytes / self.bytes_per_second
        )


def layer_weights(model: Any) -> tuple[int, int]:
    """How many weights the layers' matrices hold, and how many of them one token uses."""
    sizes = {name: x.numel() for name, x in model.model.layers.named_parameters() if x.ndim > 1}
    routed = sum(count for name, count in sizes.items() if ".experts." in name)
    unused = routed - routed * model.config.num_experts_per_tok // model.config.num_experts if routed else 0
    return sum(sizes.values()), sum(sizes.values()) - unused


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    """Reading an element of the result waits for the device."""
    return min(seconds(lambda: work().flatten()[0].item()) for _ in range(8))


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


def engine_logits(engine: Engine, state: list[int], questions: list[list[int]]) -> torch.Tensor:
    """The label logits of a drawn request, computed by forkscore."""
    return engine.next_token_logits([state + question for question in questions], LABELS)


def contenders(engine: Engine, model: Any) -> dict[str, Contender]:
    """The engine, and each way to run the transformers model, by name."""
    named: dict[str, Contender] = {OURS: partial(engine_logits, engine)}
    named["transformers, forked"] = partial(forked, model)
    named[PER_QUESTION] = partial(whole_prompts, model)
    if engine.info.quantized == "nf4":
        named["transformers, forked, nf4"] = partial(forked, in_nf4(model))
    return named


def race(
    title: str, named: Mapping[str, Contender], workload: Workload, vocab: int, floor: Floor, rounds: int
) -> dict[str, Any]:
    """Print and return the times, and how ours compares. In a round, all answer the same new request."""
    if len(workload.questions) >= MANY_QUESTIONS:
        named = {name: contender for name, contender in named.items() if name != PER_QUESTION}
    rng = random.Random()  # unseeded, so that no workload finds another's state in a cache
    for contender in named.values():  # two questions warm a peer up without doubling its time
        state, questions = workload.draw(rng, vocab)
        contender(state, questions[:2])
    times = interleaved(named, (workload.draw(rng, vocab) for _ in range(rounds)))
    median_ms = {name: 1000 * median(samples) for name, samples in times.items()}
    speedup = min(ms for name, ms in median_ms.items() if name != OURS) / median_ms[OURS]
    floor_ms = 1000 * floor.seconds(workload.tokens)
    print_times(f"{title}: {speedup:.2f}x the best peer; matmul floor {floor_ms:,.1f} ms", times)
    return {
        "median_ms": median_ms,
        "range_ms": {name: [1000 * min(values), 1000 * max(values)] for name, values in times.items()},
        "speedup": speedup,
        "floor_ms": floor_ms,
        "floor_share": floor_ms / median_ms[OURS],
    }
