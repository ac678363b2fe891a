"""The cases, each one step from a usual request, and the requests that stand for them."""

import json
import random
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from engine.evaluation.cases import read_cases
from engine.harness.hook.judge import Check
from engine.harness.hook.policy import BUILT_IN, read_policy

QUESTION_TOKENS = 12


@dataclass(frozen=True)
class CaseSpec:
    """The size of a request, and the interfaces that it is timed through."""

    state: int = 320  # tokens
    questions: int = 10
    options: int = 4
    kinds: tuple[str, ...] = ("choice", "noul", "score")  # the questions take them in turn
    interfaces: tuple[str, ...] = ("library",)
    is_random: bool = False  # random words, even where there is a text
    is_cold: bool = False  # timed from the start of a new process

    def covers(self, other: "CaseSpec") -> bool:
        """Whether it is at least as much work in every way."""
        sizes = ("state", "questions", "options")
        return all(getattr(self, size) >= getattr(other, size) for size in sizes)


HOOK_RULES = read_policy(BUILT_IN).rules_for("Bash")
_FURTHER = ("library", "defaults", "http")
CASES = {
    "usual": CaseSpec(interfaces=(*_FURTHER, "async", "ask-url", "mcp")),
    "random": CaseSpec(is_random=True),
    "questions-1": CaseSpec(questions=1, interfaces=_FURTHER),
    "questions-100": CaseSpec(questions=100, interfaces=_FURTHER),
    "questions-1000": CaseSpec(questions=1000),
    "state-10": CaseSpec(state=10),
    "state-3200": CaseSpec(state=3200, interfaces=_FURTHER),
    "state-32000": CaseSpec(state=32000),
    "options-2": CaseSpec(options=2, kinds=("choice",)),
    "options-25": CaseSpec(options=25, kinds=("choice",)),
    "options-255": CaseSpec(options=255, kinds=("choice",)),
    "tool-call": CaseSpec(state=30, questions=len(HOOK_RULES), options=2, interfaces=("hook",)),
    "cold": CaseSpec(interfaces=("library", "ask"), is_cold=True),
}


class RequestWriter:
    """Cuts requests from a text, or draws them from the vocabulary's whole words."""

    def __init__(self, tokenizer: Any, text: Path | None) -> None:
        self._decode = tokenizer.decode
        self._rng = random.Random()  # unseeded, so that no server holds a state from an earlier run
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = [at for at, piece in enumerate(pieces) if piece[:1] == " " and piece[1:].isalpha()]
        self._text: list[int] = []
        if text:
            self._text = tokenizer(_read(text), add_special_tokens=False, verbose=False).input_ids
            if not self._text:
                raise SystemExit(f"{text} holds no text")

    def questions(self, case: CaseSpec) -> dict[str, Any]:
        if "hook" in case.interfaces:
            check = Check()
            check.rules = HOOK_RULES
            return check.questions
        asked: dict[str, Any] = {}
        for number, kind in zip(range(case.questions), cycle(case.kinds)):
            names = [self._decode(word).strip() for word in self._rng.sample(self._words, case.options)]
            criteria: Any = {"choice": {"criteria": dict.fromkeys(names)}, "score": {"criteria": names}}
            instructions = f"{self._passage(case, QUESTION_TOKENS)}?"
            asked[f"q{number}"] = {"type": kind, "instructions": instructions} | criteria.get(kind, {})
        return asked

    def state(self, case: CaseSpec) -> Any:
        text = self._passage(case, case.state)
        if "hook" in case.interfaces:
            return {"cwd": "/project", "tool": "Bash", "input": {"command": text}}
        return text

    def _passage(self, case: CaseSpec, length: int) -> str:
        """Text of that many tokens. It opens with random words, so that no two passages share a prefix."""
        tokens = self._rng.choices(self._words, k=length)
        if self._text and not case.is_random:
            start = self._rng.randrange(len(self._text))
            tokens[2:] = islice(cycle(self._text), start, start + length - 2)
        return self._decode(tokens).strip()


def _read(file: Path) -> str:
    """Plain text, or the states of a case file."""
    if file.suffix != ".jsonl":
        return file.read_text("utf-8-sig")
    states = (case.request.state for case in read_cases(file) if case.request)
    return "\n\n".join(s if isinstance(s, str) else json.dumps(s, ensure_ascii=False) for s in states)
