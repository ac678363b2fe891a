"""An OpenAI-compatible completions server as a decider, with this engine's prompts and readout."""

import math
from itertools import chain, groupby
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from engine.deciders.remote import RemoteDecider
from engine.deciders.spec import Spec
from engine.errors import ModelError
from engine.prompt import PromptWriter
from engine.prompt.prompter import CalibratedPrompts
from engine.prompt.tokenizing.cancel import off_loop
from engine.readout.answers import read_reply
from engine.readout.calibration import Calibration
from engine.schema import Request, Response, Setup, Usage

_TOP_LOGPROBS = 20  # the most that vLLM allows by default
_LOGIT_BIAS = 100  # the most that the API allows, and enough to make any token the likeliest


class _TokenLogprob(BaseModel):
    token: str
    logprob: FiniteFloat
    id: int | None = None


class _SampledToken(_TokenLogprob):
    top_logprobs: list[_TokenLogprob]


class _Logprobs(BaseModel):
    content: list[_SampledToken] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_columns(cls, value: Any) -> Any:
        """Convert OpenAI's completions shape, which vLLM uses, to the chat shape that llama-server uses."""
        match value:
            case {"tokens": [token], "token_logprobs": [logprob], "top_logprobs": [{**top}]}:
                listed = [{"token": text, "logprob": each} for text, each in top.items()]
                return {"content": [{"token": token, "logprob": logprob, "top_logprobs": listed}]}
        return value


class _LogprobsChoice(BaseModel):
    logprobs: _Logprobs


class _LogprobsUsage(BaseModel):
    prompt_tokens: int


class _LogprobsCompletion(BaseModel):
    model: str
    choices: list[_LogprobsChoice] = Field(min_length=1)
    usage: _LogprobsUsage


class LogprobsDecider(RemoteDecider):
    """Prompts travel as token ids: a server that tokenised them would find control tokens in users' text."""

    def __init__(
        self, spec: Spec, prompter: PromptWriter, calibration: Calibration | None, timeout: float | None
    ) -> None:
        super().__init__(spec, timeout)
        self._calibrated = None if calibration is None else CalibratedPrompts(prompter, calibration)
        self.prompter = self._calibrated.prompter if self._calibrated else prompter
        self.calibration = calibration

    async def _answer(self, request: Request) -> Response:
        prompt = await off_loop(self.prompter.encode, request)
        rows, model, tokens = [], "", len(prompt.prefix)
        # Prompts are sent one at a time, so that each finds the state in the server's prefix cache.
        for suffix, same in groupby(zip(prompt.suffixes, prompt.labels, strict=True), lambda pair: pair[0]):
            ids, compared = prompt.prefix + suffix, [labels for _, labels in same]
            wanted = set(chain.from_iterable(compared))
            model, listed = await self._next_token(ids, {})
            found = self._read(listed, wanted)
            found |= {label: await self._force(ids, label) for label in wanted - found.keys()}
            rows += [np.array([found[label] for label in labels]) for labels in compared]
            tokens += len(suffix)
        # The server says nothing of its weights but their name.
        setup = Setup(revision=f"named {model}", precision="unknown", prompt=self.prompter.version)
        if self._calibrated:
            self._calibrated.require(setup, lambda: setup.revision)
        return read_reply(
            request.questions,
            rows,
            prompt.suffix_counts,
            corrections=prompt.corrections,
            calibration=self.calibration,
            model=model,
            setup=setup,
            usage=Usage(input_tokens=tokens),
        )

    async def _force(self, ids: list[int], label: int) -> float:
        """Get a label outside the top logprobs by forcing it: servers report its logprob before the bias."""
        _, listed = await self._next_token(ids, {"logit_bias": {str(label): _LOGIT_BIAS}})
        logprob = self._read(listed, {label}).get(label, 0)
        if logprob > math.log(0.5):  # no token outside the top is that likely
            raise ModelError(
                f"{self.name} left an option's label out of its top logprobs, and cannot be asked for it: "
                "it should heed logit_bias, and report logprobs from before the bias"
            )
        return logprob

    async def _next_token(self, ids: list[int], extra: dict[str, Any]) -> tuple[str, list[_TokenLogprob]]:
        body = {
            "model": self._spec.model,
            "prompt": ids,
            "max_tokens": 1,
            "temperature": 0,
            "logprobs": _TOP_LOGPROBS,
        }
        # Without this vLLM keys the top by text, where "A" and " A" can collide.
        body["return_tokens_as_token_ids"] = True
        reply = await self._post("/completions", body | extra, _LogprobsCompletion)
        if (read := reply.usage.prompt_tokens) != len(ids):
            raise ModelError(f"{self.name} read {read:,} tokens of a prompt that has {len(ids):,}")
        chosen = reply.choices[0].logprobs.content[0]
        for token in chosen.top_logprobs:
            self._check_vocabulary(token)
        return reply.model, [chosen, *chosen.top_logprobs]

    def _read(self, listed: list[_TokenLogprob], labels: set[int]) -> dict[int, float]:
        """The labels' logprobs, matched by token id, or else by exact text: "A" does not match " A"."""
        named = {
            text: label for label in labels for text in (f"token_id:{label}", self.prompter.raw.spell(label))
        }
        found: dict[int, float] = {}
        for token in listed:
            label = named.get(token.token) if token.id is None else token.id
            if label is not None:
                found[label] = max(token.logprob, found.get(label, -math.inf))
        return found

    def _check_vocabulary(self, token: _TokenLogprob) -> None:
        raw, text = self.prompter.raw, token.token.strip()
        if token.id is None or not (text.isascii() and text.isalpha()):  # servers spell others differently
            return
        if not (0 <= token.id < raw.vocab and text in raw.spell(token.id)):
            raise ModelError(f"{self.name}: the server's model does not have {self._spec.model}'s vocabulary")
