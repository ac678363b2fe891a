"""Measuring a loaded engine on the built-in probes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING
from uuid import uuid4

import psutil
import torch

from engine.evaluation.doctor.diagnosis import Answers, Drift, Memory, Parity, Report
from engine.evaluation.doctor.probes import PROBES, Probe
from engine.readout import read_answers
from engine.schema import probabilities_of

if TYPE_CHECKING:
    from engine.core import Engine

_PARITY_PROMPTS = 4  # each costs a whole prompt


@dataclass(frozen=True)
class _Reading:
    """One prompt, and the forked pass's result for it."""

    tokens: list[int]
    labels: list[int]  # in the order of the question's options
    logits: torch.Tensor  # of the labels
    mass: float  # of all that is read after this prompt, out of the whole vocabulary


@dataclass(frozen=True)
class Asked:
    """One question, before any calibration."""

    kind: str
    readings: list[_Reading]
    probabilities: list[float]
    right: int


def examine(engine: "Engine", asked: Sequence[Asked]) -> Report:
    """`asked` is what `ask_probes` gave for this engine."""
    readings = [reading for question in asked for reading in question.readings]
    return Report(
        model=engine.name,
        device=_device_name(engine.device),
        precision=engine.setup.precision,
        kernels=engine.kernels,
        memory=_memory(engine),
        parity=_parity(engine, readings[:: -max(len(readings) // _PARITY_PROMPTS, 1)][:_PARITY_PROMPTS]),
        answers=Answers(
            questions=len(asked),
            accuracy=fmean(map(_credit, asked)),
            chance=fmean(1 / len(question.probabilities) for question in asked),
            on_right=fmean(question.probabilities[question.right] for question in asked),
            label_mass=fmean(reading.mass for reading in readings),
            least_label_mass=min(reading.mass for reading in readings),
            first_option_bias=fmean(_first_option_bias(q) for q in asked if q.kind != "score"),
        ),
    )


def ask_probes(engine: "Engine") -> list[Asked]:
    scope = uuid4().hex  # nothing comes from the cache of an earlier run
    return [question for probe in PROBES for question in _ask(engine, probe, scope)]


def drift(quantized: Sequence[Asked], unquantized: Sequence[Asked]) -> Drift:
    changes = [
        max(abs(p - q) for p, q in zip(ours.probabilities, theirs.probabilities, strict=True))
        for ours, theirs in zip(quantized, unquantized, strict=True)
    ]
    return Drift(mean=fmean(changes), worst=max(changes))


def _ask(engine: "Engine", probe: Probe, scope: str) -> list[Asked]:
    prompt = engine.prompter.encode(probe.request)
    prompts = [prompt.prefix + suffix for suffix in prompt.suffixes]
    rows = engine.next_token_logits(prompts, range(engine.vocab), scope=scope)
    read: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
    for tokens, labels in zip(prompts, prompt.labels, strict=True):
        read[tuple(tokens)].update(labels)  # one prompt may be read by its letters and by its words
    readings = (
        _Reading(tokens, labels, row[labels], row.softmax(0)[list(read[tuple(tokens)])].sum().item())
        for tokens, labels, row in zip(prompts, prompt.labels, rows, strict=True)
    )
    groups = [list(islice(readings, count)) for count in prompt.suffix_counts]
    logits = [[reading.logits.numpy() for reading in group] for group in groups]
    answers = read_answers(probe.request.questions, logits, prompt.corrections)
    asked = []
    for answer, group, right in zip(answers.values(), groups, probe.right, strict=True):
        by_key = probabilities_of(answer)
        asked.append(Asked(answer.type, group, list(by_key.values()), list(by_key).index(right)))
    return asked


def _credit(question: Asked) -> float:
    """A tie for the top shares the point."""
    top = max(question.probabilities)
    return (question.probabilities[question.right] == top) / question.probabilities.count(top)


def _first_option_bias(question: Asked) -> float:
    """The probability that the first label gets, less the share of readings in which it is right.

    The first reading lists the options as given. A score's may not, so this is not for scores.
    """
    first = question.readings[0].labels[0]
    places = [
        (reading, reading.labels.index(first)) for reading in question.readings if first in reading.labels
    ]
    return fmean(reading.logits.softmax(0)[at].item() - (at == question.right) for reading, at in places)


def _parity(engine: "Engine", readings: Sequence[_Reading]) -> Parity:
    """Alone in a scope of its own, a prompt shares nothing."""
    pairs = [
        (r.logits, engine.next_token_logits([r.tokens], r.labels, scope=uuid4().hex)[0]) for r in readings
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


def _memory(engine: "Engine") -> Memory:
    if engine.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(engine.device)
    elif engine.device.type == "mps":
        total = torch.mps.recommended_max_memory()
        free = total - torch.mps.driver_allocated_memory()
    else:
        system = psutil.virtual_memory()
        free, total = system.available, system.total
    process = psutil.Process().memory_info().rss
    return Memory(weights=engine.info.weight_bytes, process=process, device_free=free, device_total=total)
