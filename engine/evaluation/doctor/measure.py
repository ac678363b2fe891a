"""Measuring a loaded engine on the built-in probes."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any
from uuid import uuid4

import psutil
import torch

from engine.core import Engine
from engine.errors import EngineError
from engine.evaluation.doctor.diagnosis import DoctorReport, Drift, MemoryUse, Parity, ProbeResults
from engine.evaluation.doctor.probes import PROBES, Probe
from engine.readout import read_answers
from engine.schema import probabilities_of

_PARITY_PROMPTS = 4  # few, because each is computed again in full


@dataclass(frozen=True)
class _LabelLogits:
    """One prompt, and the forked pass's result for it."""

    tokens: list[int]
    labels: list[int]  # in the order of the question's options
    logits: torch.Tensor  # of the labels
    mass: float  # the probability of this prompt's labels, in a softmax over the whole vocabulary


@dataclass(frozen=True)
class ProbeAnswer:
    """The uncalibrated answer to one question of a probe."""

    kind: str
    prompts: list[_LabelLogits]  # one for each way that the question is asked
    probabilities: list[float]
    right: int


def check_model(name: str, options: dict[str, Any]) -> DoctorReport:
    """Load a model with these options of `Engine.load` and measure it, with its drift if it is quantised."""
    with Engine.load(name, **options) as engine:
        asked = ask_probes(engine)
        report = examine(engine, asked)
    if not options.get("quantize"):
        return report
    del engine
    gc.collect()  # so that the two models need not fit in memory together
    # A calibration holds only for the precision that it was fitted at.
    unquantized = {key: value for key, value in options.items() if key not in ("quantize", "calibration")}
    unquantized["tune"] = False
    try:
        with Engine.load(name, **unquantized) as plain:
            if plain.info.quantized:
                report.drift_skipped = f"the checkpoint itself is in {plain.info.quantized}."
            else:
                report.drift = _drift(asked, ask_probes(plain))
    except (EngineError, MemoryError, torch.OutOfMemoryError) as error:
        report.drift_skipped = str(error) or "it does not fit in memory."
    return report


def examine(engine: Engine, asked: Sequence[ProbeAnswer]) -> DoctorReport:
    """Measure parity and memory, and summarise `asked`, which `ask_probes` gave for this engine."""
    prompts = [prompt for question in asked for prompt in question.prompts]
    spread = prompts[:: -max(len(prompts) // _PARITY_PROMPTS, 1)]  # evenly spaced, from the last
    return DoctorReport(
        model=engine.name,
        device=_device_name(engine.device),
        precision=engine.setup.precision,
        kernels=engine.kernels,
        memory=_memory(engine),
        parity=_parity(engine, spread[:_PARITY_PROMPTS]),
        answers=ProbeResults(
            questions=len(asked),
            accuracy=fmean(map(_credit, asked)),
            chance=fmean(1 / len(question.probabilities) for question in asked),
            on_right=fmean(question.probabilities[question.right] for question in asked),
            label_mass=fmean(prompt.mass for prompt in prompts),
            least_label_mass=min(prompt.mass for prompt in prompts),
            first_option_bias=fmean(_first_option_bias(q) for q in asked if q.kind != "score"),
        ),
    )


def ask_probes(engine: Engine) -> list[ProbeAnswer]:
    """Ask every probe, keeping the logits of each prompt."""
    scope = uuid4().hex  # a new cache scope, so that no prefix is reused from an earlier run
    return [question for probe in PROBES for question in _ask(engine, probe, scope)]


def _drift(quantized: Sequence[ProbeAnswer], unquantized: Sequence[ProbeAnswer]) -> Drift:
    changes = [
        max(abs(p - q) for p, q in zip(ours.probabilities, theirs.probabilities, strict=True))
        for ours, theirs in zip(quantized, unquantized, strict=True)
    ]
    return Drift(mean=fmean(changes), worst=max(changes))


def _ask(engine: Engine, probe: Probe, scope: str) -> list[ProbeAnswer]:
    prompt = engine.prompter.encode(probe.request)
    whole = [prompt.prefix + suffix for suffix in prompt.suffixes]
    rows = engine.next_token_logits(whole, range(engine.vocab), scope=scope)
    read: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
    for tokens, labels in zip(whole, prompt.labels, strict=True):
        read[tuple(tokens)].update(labels)  # one prompt may be read by its letters and by its words
    results = (
        _LabelLogits(tokens, labels, row[labels], row.softmax(0)[list(read[tuple(tokens)])].sum().item())
        for tokens, labels, row in zip(whole, prompt.labels, rows, strict=True)
    )
    groups = [list(islice(results, count)) for count in prompt.suffix_counts]
    logits = [[result.logits.numpy() for result in group] for group in groups]
    answers = read_answers(probe.request.questions, logits, prompt.corrections)
    asked = []
    for answer, group, right in zip(answers.values(), groups, probe.right, strict=True):
        by_key = probabilities_of(answer)
        asked.append(ProbeAnswer(answer.type, group, list(by_key.values()), list(by_key).index(right)))
    return asked


def _credit(question: ProbeAnswer) -> float:
    """1 for a right answer, shared among the options that tie for the top."""
    top = max(question.probabilities)
    return (question.probabilities[question.right] == top) / question.probabilities.count(top)


def _first_option_bias(question: ProbeAnswer) -> float:
    """The probability that the first label gets, less the share of prompts in which it is right.

    The first prompt lists the options as given. A score's may not, so this is not for scores.
    """
    first = question.prompts[0].labels[0]
    places = [(prompt, prompt.labels.index(first)) for prompt in question.prompts if first in prompt.labels]
    return fmean(prompt.logits.softmax(0)[at].item() - (at == question.right) for prompt, at in places)


def _parity(engine: Engine, prompts: Sequence[_LabelLogits]) -> Parity:
    """Compare forked logits with those of each prompt run alone, in a cache scope of its own."""
    pairs = [
        (p.logits, engine.next_token_logits([p.tokens], p.labels, scope=uuid4().hex)[0]) for p in prompts
    ]
    return Parity(
        prompts=len(pairs),
        logit=max((forked - whole).abs().max().item() for forked, whole in pairs),
        probability=max((forked.softmax(0) - whole.softmax(0)).abs().max().item() for forked, whole in pairs),
    )


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)


def _memory(engine: Engine) -> MemoryUse:
    if engine.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(engine.device)
    elif engine.device.type == "mps":
        total = torch.mps.recommended_max_memory()
        free = total - torch.mps.driver_allocated_memory()
    else:
        system = psutil.virtual_memory()
        free, total = system.available, system.total
    process = psutil.Process().memory_info().rss
    return MemoryUse(weights=engine.info.weight_bytes, process=process, device_free=free, device_total=total)
