"""Any System One server as a decider, through the official SDK."""

import math
from collections.abc import Mapping
from typing import Any

from typesafe_sdk import AsyncTypeSafeClient

from engine.deciders.remote import RemoteDecider
from engine.deciders.spec import Spec
from engine.errors import ModelError
from engine.schema import Answer, Question, Request, Response, option_keys, probabilities_of

_ROUNDING = 0.005  # some servers give two decimals


class ServerDecider(RemoteDecider):
    """Selected by `[MODEL@]URL`. Each answer is checked against its question."""

    def __init__(self, spec: Spec, timeout: float | None = None) -> None:
        super().__init__(spec, timeout)
        self._sdk = AsyncTypeSafeClient(
            api_key=self._key or "none",  # given no key, the SDK would send TYPESAFE_API_KEY
            base_url=spec.url,
            model=spec.model or None,
            retry=self._retry,
            http_client=self._http,
            compression=False,  # not every server reads zstd, and the SDK never falls back
        )

    async def _answer(self, request: Request) -> Response:
        questions = wire_questions(request.questions)
        reply = await self._sdk.system_one(request.state, questions, response_model=Response)
        answers = {}
        for name, question in request.questions.items():
            answer = reply.answers.get(name)
            if answer is None or not _fits(answer, question):
                raise ModelError(f"{self.name} gave no valid answer to question {name!r}")
            answers[name] = _in_order(answer, question)
        return reply.model_copy(update={"answers": answers})


def wire_questions(questions: Mapping[str, Question]) -> dict[str, Any]:
    return {name: question.model_dump(exclude_none=True) for name, question in questions.items()}


def _fits(answer: Answer, question: Question) -> bool:
    given, options = probabilities_of(answer), option_keys(question)
    return (
        answer.type == question.type
        and given.keys() == set(options)
        and all(0 <= probability <= 1 for probability in given.values())
        and abs(sum(given.values()) - 1) <= _ROUNDING * max(len(options), 10)
        and all(math.isfinite(value) for _, value in answer if isinstance(value, float))
        and (answer.type != "choice" or answer.choice in given)
    )


def _in_order(answer: Answer, question: Question) -> Answer:
    """Put `probabilities` in the question's order, as an engine does. The contract leaves it open."""
    if answer.type == "noul":
        return answer
    given, key = probabilities_of(answer), int if answer.type == "score" else str
    ordered = {key(option): given[option] for option in option_keys(question)}
    return answer.model_copy(update={"probabilities": ordered})
