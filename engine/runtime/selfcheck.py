"""Trying tuned kernels on a small tree before any request depends on them."""

import random
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from engine.errors import ModelError
from engine.model.decoder import Decoder
from engine.runtime.job import Job
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine.runtime.tree import TokenTree
from engine_kernels import Kernels
from engine_kernels.layout import LONG_PAST

# Relative RMS error of one operator. Rounding stays several times below these; a fault lies far above.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_LAYERS = 4  # covers each kind of layer


def warm_up(decoder: Decoder, kernels: Kernels | None = None, *, state: int = 150, budget: int = 160) -> None:
    """Run the first layers on a tree with nested forks, a one-token leaf, and a cut between two passes."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(decoder.config.vocab), k=count)

    fork = tokens(9)
    job = Job(tokens(state), TokenTree([tokens(1), tokens(65), fork + tokens(2), fork + tokens(30)]), (0,))
    config = replace(decoder.config, recurrent=decoder.config.recurrent[:_LAYERS])
    weights = replace(decoder.weights, layers=decoder.weights.layers[:_LAYERS])
    Scheduler(Runner(Decoder(config, weights, kernels or decoder.kernels)), budget).run(job)


def check_graphs(runner: Runner) -> None:
    """Raise unless graphs agree with the same kernels launched one by one.

    Both passes fill a bucket exactly, so that the two runs use the same matmuls and round alike.
    """
    decoder = runner.decoder
    vocab = range(min(decoder.config.vocab, 256))
    prefix = random.Random(0).choices(vocab, k=18)
    suffixes = TokenTree([[0, *prefix[:3]], [1, *prefix[:9]]])
    replayed, launched = (
        Scheduler(r, 16).run(Job(prefix, suffixes, vocab)) for r in (runner, Runner(decoder))
    )
    _require_close(
        "a CUDA graph", torch.from_numpy(replayed), torch.from_numpy(launched), _TOLERANCE[decoder.dtype]
    )


def check_kernels(decoder: Decoder, token_budget: int) -> None:
    """Raise unless each tuned operator agrees with the portable one on the model's own activations.

    Comparing operators, not logits, keeps rounding from piling up until it hides or fakes a fault.
    """
    tuned, plain = decoder.kernels, Kernels()
    checked: dict[str, Any] = {
        name: _compared(name, getattr(tuned, name), getattr(plain, name), _TOLERANCE[decoder.dtype])
        for name in (field.name for field in fields(Kernels))
        if callable(getattr(tuned, name)) and getattr(tuned, name) is not getattr(plain, name)
    }
    warm_up(decoder, replace(tuned, **checked))
    # A few rows over a long past launch differently, and so does a full pass.
    warm_up(decoder, replace(tuned, **checked), state=LONG_PAST + 100, budget=160)
    warm_up(decoder, replace(tuned, **checked), state=max(token_budget - 128, 1), budget=token_budget)


def _compared(
    name: str, tuned: Callable[..., Tensor], plain: Callable[..., Tensor], tolerance: float
) -> Callable[..., Tensor]:
    def run_both(*arguments: Any) -> Tensor:
        copies = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        result, expected = tuned(*arguments), plain(*copies)
        # Operators also write to their arguments, parts of which hold nothing yet.
        for ours, theirs in zip((result, *arguments), (expected, *copies), strict=True):
            if isinstance(ours, Tensor):
                _require_close(name, ours, theirs, tolerance)
        return result

    return run_both


def _require_close(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    differs = ~torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    error = (ours.float() - theirs.float()).where(differs, 0).norm()
    scale = theirs.float().nan_to_num().norm()
    if not error <= tolerance * scale:
        raise ModelError(f"{name} is off by {error / scale:.2g} of its reference")
