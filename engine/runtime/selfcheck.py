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

# Relative RMS error of one operator. Rounding stays several times below these; a fault lies far above.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_LAYERS = 4  # covers each kind of layer


def warm_up(decoder: Decoder, kernels: Kernels | None = None) -> None:
    """Run the first layers on a tree with nested forks, a one-token leaf, and a cut between two passes."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(decoder.config.vocab), k=count)

    fork = tokens(9)
    job = Job(tokens(150), TokenTree([tokens(1), tokens(65), fork + tokens(2), fork + tokens(30)]), (0,))
    config = replace(decoder.config, recurrent=decoder.config.recurrent[:_LAYERS])
    weights = replace(decoder.weights, layers=decoder.weights.layers[:_LAYERS])
    Scheduler(Runner(Decoder(config, weights, kernels or decoder.kernels)), token_budget=160).run(job)


def check_kernels(decoder: Decoder) -> None:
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


def _compared(
    name: str, tuned: Callable[..., Tensor], plain: Callable[..., Tensor], tolerance: float
) -> Callable[..., Tensor]:
    def run_both(*arguments: Any) -> Tensor:
        copies = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        result, expected = tuned(*arguments), plain(*copies)
        # Operators also write to their arguments, parts of which hold nothing yet.
        for ours, theirs in zip((result, *arguments), (expected, *copies), strict=True):
            if isinstance(ours, Tensor):
                differs = ~torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
                error = (ours.float() - theirs.float()).where(differs, 0).norm()
                scale = theirs.float().nan_to_num().norm()
                if not error <= tolerance * scale:
                    raise ModelError(f"{name} is off by {error / scale:.2g} of its reference")
        return result

    return run_both
