"""The cases, each one step from a usual request, and the requests that stand for them."""

import json
import random
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bench.harness.compare import layer_weights
from bench.wide.results import CaseResult, CaseSpec
from engine.errors import EngineError
from engine.evaluation.cases import read_cases
from engine.files import load_prompter
from engine.harness.hook.judge import Check
from engine.harness.hook.policy import BUILT_IN, read_policy
from engine.schema import parse_request
from engine.tokens import TokenTree

QUESTION_TOKENS = 12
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
    """Writes requests for one model, cut from a text or drawn from the vocabulary's whole words."""

    def __init__(self, model: str, text: Path | None) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._decode, self._prompter = tokenizer.decode, load_prompter(model, orders=1)
        self._rng = random.Random()  # unseeded, so that no server holds a state from an earlier run
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = [at for at, piece in enumerate(pieces) if piece[:1] == " " and piece[1:].isalpha()]
        self._text = tokenizer(_read(text), add_special_tokens=False, verbose=False).input_ids if text else []
        if text and not self._text:
            raise SystemExit(f"{text} holds no text")
        self._questions = cache(self._new_questions)
        config = AutoConfig.from_pretrained(model).get_text_config()
        with torch.device("meta"):
            skeleton: Any = AutoModelForCausalLM.from_config(config)
        _, self._weights = layer_weights(skeleton)
        attentions = [layer.self_attn for layer in skeleton.model.layers if hasattr(layer, "self_attn")]
        self._attention_width = sum(attention.o_proj.in_features for attention in attentions)

    def request(self, case: CaseSpec) -> dict[str, Any]:
        """The case's questions, which are the same each time, on a new state."""
        state: Any = self._passage(case, case.state)
        if "hook" in case.interfaces:
            state = {"cwd": "/project", "tool": "Bash", "input": {"command": state}}
        return {"state": state, "questions": self._questions(case)}

    def prompt(self, case: CaseSpec) -> dict[str, Any]:
        """A new request as tokens, in plain lists so that a peer need not import the engine."""
        prompt = self._prompter.encode(parse_request(self.request(case)))
        fields = {name: getattr(prompt, name) for name in ("prefix", "suffixes", "labels", "suffix_counts")}
        return fields | {"preamble": self._prompter.preamble}

    def size(self, case: CaseSpec) -> CaseResult:
        """A case's tokens and FLOPs, counting the layers' matmuls and attention for each distinct token."""
        try:
            prompt = self.prompt(case)
        except EngineError as error:
            return CaseResult(case=case, skipped=str(error))
        state, lengths = len(prompt["prefix"]), list(map(len, set(map(tuple, prompt["suffixes"]))))
        tokens = state + TokenTree(prompt["suffixes"]).tokens
        pairs = state**2 / 2 + sum(length * (state + length / 2) for length in lengths)
        flops = 2 * self._weights * tokens + 4 * self._attention_width * pairs
        return CaseResult(case=case, tokens=tokens, longest=state + max(lengths), flops=flops)

    def _new_questions(self, case: CaseSpec) -> dict[str, Any]:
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
