"""Checking the fast path against the reference operators at load, before any request depends on it."""

import random
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from engine.datafiles.progress import progress
from engine.errors import ModelError
from engine.model.decoder import Decoder
from engine.runtime.job import Job
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine.tokens import TokenTree
from engine_kernels import Kernels
from engine_kernels.layout import LONG_PAST
from engine_kernels.quant.row import RowQuantized
from engine_kernels.select import select_kernels

# Relative RMS error of one operator. Rounding stays several times below these; a fault lies far above.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_LAYERS = 4  # covers each kind of layer
_MPS_LONG_KEYS = 1024  # from this many keys, torch runs another attention kernel


def check_graphs(runner: Runner) -> None:
    """Raise unless graphs agree with the same kernels launched one by one.

    Both passes fill a bucket exactly, so that the two runs use the same matmuls and round alike.
    """
    decoder = runner.decoder
    vocab = range(min(decoder.config.vocab, 256))
    prefix = random.Random(0).choices(vocab, k=18)
    suffixes = TokenTree([[0, *prefix[:3]], [1, *prefix[:9]]])

    def logits(on: Runner) -> Tensor:
        return torch.from_numpy(Scheduler(on, 16).run(Job(prefix, suffixes, vocab)))

    _require_close("a CUDA graph", logits(runner), logits(Runner(decoder)), _TOLERANCE[decoder.dtype])


def check_kernels(decoder: Decoder, token_budget: int, reference: Kernels) -> None:
    """Raise unless each fast operator agrees with its reference on the model's own activations.

    Comparing operators, not logits, keeps rounding from piling up until it hides or fakes a fault.
    """
    checked = _checked(decoder, reference, decoder.device)
    # Prefix lengths and token budgets. A long past and a full pass each launch other kernels or tiles.
    sizes = (150, 160), (LONG_PAST + 100, 160), (max(token_budget - 128, 1), token_budget)
    with progress("Building the GPU kernels", len(sizes)) as advance:  # each compiles at its first launch
        for prefix, budget in sizes:
            _exercise(decoder, checked, prefix, budget)
            advance()


def check_against_cpu(decoder: Decoder) -> None:
    """Raise unless each operator agrees with the CPU's. This is for MPS, whose kernels have had faults."""
    reference, _ = select_kernels("cpu", decoder.dtype, fast=False)
    checked = _checked(decoder, reference, torch.device("cpu"))
    try:
        _exercise(decoder, checked, 150, 160)
        # Check only attention here, since the CPU would take long over the matmuls of so many rows.
        attention = replace(decoder.kernels, attend=checked.attend)
        _exercise(decoder, attention, _MPS_LONG_KEYS + 100, _MPS_LONG_KEYS)
    except (ModelError, RuntimeError, TypeError) as error:
        raise ModelError(
            f"{decoder.device} does not compute what the CPU does: {error}. Try --device cpu."
        ) from error


def _exercise(decoder: Decoder, kernels: Kernels, prefix: int, budget: int) -> None:
    """Run the first layers on a tree with nested forks, a one-token leaf, and a cut between two passes."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(decoder.config.vocab), k=count)

    fork = tokens(9)
    job = Job(tokens(prefix), TokenTree([tokens(1), tokens(65), fork + tokens(2), fork + tokens(30)]), (0,))
    config = decoder.config
    config = replace(config, recurrent=config.recurrent[:_LAYERS], rotary=config.rotary[:_LAYERS])
    weights = replace(decoder.weights, layers=decoder.weights.layers[:_LAYERS])
    Scheduler(Runner(Decoder(config, weights, kernels)), budget).run(job)


def _checked(decoder: Decoder, reference: Kernels, device: torch.device) -> Kernels:
    """The decoder's kernels, each of which also runs its reference on `device` and raises if they differ."""
    w8a8 = isinstance(decoder.weights.layers[0].mixer.out, RowQuantized)
    tolerance = _TOLERANCE[torch.bfloat16 if w8a8 else decoder.dtype]

    def compared(name: str) -> Any:
        def run_both(*arguments: Any) -> Any:
            copies = [
                x.to(device, copy=True) if isinstance(x, Tensor) else _moved(x, device) for x in arguments
            ]
            result, expected = getattr(decoder.kernels, name)(*arguments), getattr(reference, name)(*copies)
            if isinstance(result, RowQuantized):
                _require_close(name, *_dequantized(result, expected), tolerance)
            # Compare the arguments too, since operators write to some of them.
            for ours, theirs in zip((result, *arguments), (expected, *copies), strict=True):
                if isinstance(ours, Tensor):
                    _require_close(name, ours.to(device), theirs, tolerance)
            return result

        return run_both

    def differs(name: str) -> bool:
        return device != decoder.device or getattr(decoder.kernels, name) is not getattr(reference, name)

    return replace(decoder.kernels, **{name: compared(name) for name in Kernels().portable if differs(name)})


def _dequantized(ours: RowQuantized, theirs: RowQuantized) -> tuple[Tensor, Tensor]:
    """Both as floats. Adjacent codes count as equal, since a value near a tie may round either way."""
    steps = (ours.codes.view(torch.int8).int() - theirs.codes.view(torch.int8)).abs()
    codes = theirs.codes.float()
    return codes.where(steps <= 1, ours.codes.float()) * ours.scales[:, None], codes * theirs.scales[:, None]


def _moved(value: Any, device: torch.device) -> Any:
    """Weights or tables on the device. No operator writes to them, so they need not be copied."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _moved(item, device) for name, item in vars(value).items()})
    return value


def _require_close(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    # Uninitialised memory may hold NaN on both sides, which is no error.
    differs = ~torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    error = (ours.float() - theirs.float()).where(differs, 0).norm()
    scale = theirs.float().nan_to_num().norm()
    if not error <= tolerance * scale:
        raise ModelError(f"{name} is off by {error / scale:.2g} of its reference")
