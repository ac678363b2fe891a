"""Running a case: the contenders take turns, each call on a new state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bench.harness.floor import layer_weights
from bench.wide.cases import CaseSpec, RequestWriter
from bench.wide.process import CallCost, ContenderProcess, NoAnswer, OverLimit
from bench.wide.results import CaseResult, Timing
from engine.errors import EngineError
from engine.files import load_prompter
from engine.schema import parse_request
from engine.tokens import TokenTree

WARM_UP = CaseSpec(state=200, questions=2)


@dataclass
class Entrant:
    """A contender, its process, and how it has failed so far."""

    name: str
    contender: tuple[str, ...]  # the arguments of `Contenders.open`
    process: ContenderProcess
    is_peer: bool = True
    broken: str | None = None  # why it cannot start
    over_limit: list[tuple[CaseSpec, str]] = field(default_factory=list)  # where it passed a limit, and how


@dataclass(frozen=True)
class TimeLimits:
    """How often and for how long a contender runs a case."""

    rounds: int
    enough: float  # seconds on a case, after which a contender sits out its further rounds
    limit: float  # seconds for a call
    start_limit: float


class Requests:
    """Requests for one model, and the work in them."""

    def __init__(self, model: str, text: Path | None) -> None:
        self._writer = RequestWriter(AutoTokenizer.from_pretrained(model), text)
        self._prompter = load_prompter(model, orders=1)
        self._questions: dict[CaseSpec, dict[str, Any]] = {}
        config = AutoConfig.from_pretrained(model).get_text_config()
        with torch.device("meta"):
            skeleton: Any = AutoModelForCausalLM.from_config(config)
        _, self._weights = layer_weights(skeleton)
        attentions = [layer.self_attn for layer in skeleton.model.layers if hasattr(layer, "self_attn")]
        self._attention_width = sum(attention.o_proj.in_features for attention in attentions)

    def draw(self, case: CaseSpec, *, as_tokens: bool = False) -> dict[str, Any]:
        """The case's questions on a new state."""
        if case not in self._questions:
            self._questions[case] = self._writer.questions(case)
        request = {"state": self._writer.state(case), "questions": self._questions[case]}
        if not as_tokens:
            return request
        prompt = self._prompter.encode(parse_request(request))
        fields = {name: getattr(prompt, name) for name in ("prefix", "suffixes", "labels", "suffix_counts")}
        return fields | {"preamble": self._prompter.preamble}

    def size(self, case: CaseSpec) -> CaseResult:
        """A case's tokens and FLOPs, counting the layers' matmuls and attention for each distinct token."""
        measured = CaseResult(case=case)
        try:
            prompt = self.draw(case, as_tokens=True)
        except EngineError as error:
            measured.skipped = str(error)
            return measured
        state, lengths = len(prompt["prefix"]), list(map(len, set(map(tuple, prompt["suffixes"]))))
        pairs = state**2 / 2 + sum(length * (state + length / 2) for length in lengths)
        measured.tokens, measured.longest = state + TokenTree(prompt["suffixes"]).tokens, state + max(lengths)
        measured.flops = 2 * self._weights * measured.tokens + 4 * self._attention_width * pairs
        return measured


def race(
    name: str, measured: CaseResult, entrants: Sequence[Entrant], requests: Requests, limits: TimeLimits
) -> Iterator[tuple[str, Timing]]:
    """Fill in `measured`, yielding a contender's timing whenever it changes."""
    case = measured.case
    present = [entrant for entrant in entrants if entrant.is_peer or entrant.name in case.interfaces]
    for _ in range(limits.rounds):
        for entrant in present:
            timings = measured.peers if entrant.is_peer else measured.ours
            timing = timings.setdefault(entrant.name, Timing())
            if timing.failure or sum(timing.seconds) >= limits.enough:
                continue
            try:
                call = _turn(entrant, case, requests, limits)
            except NoAnswer as failure:
                timing.failure = str(failure)
                if isinstance(failure, OverLimit):
                    timing.over_seconds = failure.seconds
                    entrant.over_limit.append((case, f"{failure} at {name}"))
            else:
                timing.seconds.append(call.seconds)
                if entrant.contender[0] != "url":  # another program's server has no memory figure
                    timing.peak_bytes = max(timing.peak_bytes, call.peak_bytes)
                    timing.added_bytes = max(timing.added_bytes, call.added_bytes)
            yield entrant.name, timing


def _turn(entrant: Entrant, case: CaseSpec, requests: Requests, limits: TimeLimits) -> CallCost:
    def ask(case: CaseSpec, limit: float) -> CallCost:
        request = requests.draw(case, as_tokens=entrant.contender[0] == "llama")
        call = entrant.process.call(entrant.contender, request, limit)
        if call.answers != case.questions:
            raise NoAnswer(f"it gave {call.answers} answers to {case.questions} questions")
        return call

    if entrant.broken:
        raise NoAnswer(entrant.broken)
    if case.is_cold:
        if entrant.contender[0] == "url":
            raise NoAnswer("it is already running")
        entrant.process.stop()
        return ask(case, limits.start_limit)
    for smaller, reason in entrant.over_limit:
        if case.covers(smaller) and not smaller.covers(case):
            raise NoAnswer(f"not run: {reason}")
    if entrant.contender not in entrant.process.opened:
        try:
            ask(case if entrant.name == "hook" else WARM_UP, limits.start_limit)
        except NoAnswer as failure:
            entrant.broken = f"did not start: {failure}"
            raise NoAnswer(entrant.broken) from None
    return ask(case, limits.limit)
