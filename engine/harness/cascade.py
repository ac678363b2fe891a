"""A cheap decider first, and a stronger one for the questions that it is unsure of."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from engine.deciders.decider import Decider
from engine.harness.thresholds import Threshold, check_threshold, require_calibrated
from engine.readout.calibration import Calibration
from engine.receipts.records import source_of
from engine.schema import Question, Response, Usage, parse_request, probabilities_of


class CascadeResponse(Response):
    x_sources: dict[str, dict[str, Any]]  # by question id: who gave the answer, as a receipt says it


def sources_of(decider: str, reply: Response, seconds: float = 0) -> dict[str, dict[str, Any]]:
    if isinstance(reply, CascadeResponse):
        return reply.x_sources
    head = reply.model_dump(include={"model", "x_setup", "x_calibration"})
    return {
        name: source_of(decider, head | {"x_calibrated": answer.x_calibrated}, seconds)
        for name, answer in reply.answers.items()
    }


class Cascade:
    """A decider. An answer of `first` stands if its top probability is at least `threshold`.

    An error of either decider is raised. Closing the cascade closes both.
    """

    def __init__(self, first: Decider, second: Decider, threshold: Threshold) -> None:
        check_threshold(threshold)
        self.first, self.second, self.threshold = first, second, threshold
        self.name = f"{first.name} > {second.name}"

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> CascadeResponse:
        request, started = parse_request({"state": state, "questions": questions}), time.perf_counter()
        reply = _signed(self.first, self.first.system_one(request.state, request.questions), started)
        if not (unsure := self._unsure(request.questions, reply)):
            return reply
        started = time.perf_counter()
        return _merged(reply, _signed(self.second, self.second.system_one(request.state, unsure), started))

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> CascadeResponse:
        request, started = parse_request({"state": state, "questions": questions}), time.perf_counter()
        reply = _signed(self.first, await self.first.asystem_one(request.state, request.questions), started)
        if not (unsure := self._unsure(request.questions, reply)):
            return reply
        started = time.perf_counter()
        better = await self.second.asystem_one(request.state, unsure)
        return _merged(reply, _signed(self.second, better, started))

    def close(self) -> None:
        with closing(self.second):
            self.first.close()

    def _unsure(self, questions: Mapping[str, Question], reply: CascadeResponse) -> dict[str, Question]:
        return {
            name: question for name, question in questions.items() if not self._sure(name, question, reply)
        }

    def _sure(self, name: str, question: Question, reply: CascadeResponse) -> bool:
        source, top = reply.x_sources[name], max(probabilities_of(reply.answers[name]).values())
        if source["model"] == "null":
            return False
        if not isinstance(self.threshold, Calibration):
            return top >= self.threshold
        require_calibrated(self.threshold, source)
        least = self.threshold.threshold(question)
        return least is not None and top >= least


def _signed(decider: Decider, reply: Response, started: float) -> CascadeResponse:
    sources = sources_of(decider.name, reply, time.perf_counter() - started)
    return CascadeResponse.model_validate(dict(reply, x_sources=sources))


def _merged(first: CascadeResponse, second: CascadeResponse) -> CascadeResponse:
    sources = first.x_sources | second.x_sources
    mixed = len(second.answers) < len(first.answers)
    return CascadeResponse(
        model=f"{first.model} + {second.model}" if mixed else second.model,
        usage=Usage(**{name: count + getattr(second.usage, name) for name, count in first.usage}),
        answers=first.answers | second.answers,
        x_calibrated=all(source["calibrated"] for source in sources.values()),
        x_calibration=None if mixed else second.x_calibration,
        x_setup=None if mixed else second.x_setup,
        x_sources=sources,
    )
