"""A cheap decider first, and a stronger one for the questions that it is unsure of."""

import time
from contextlib import closing
from typing import Any

from engine.deciders.decider import AnyRequest, Decider, RequestDecider, adapted
from engine.harness.table import Threshold, check_threshold, require_calibrated
from engine.readout.calibration import Calibration
from engine.receipts.records import source_of
from engine.schema import Question, Request, Response, Usage, parse_request, probabilities_of


class CascadeResponse(Response):
    """A response whose answers may come from several deciders."""

    x_sources: dict[str, dict[str, Any]]  # by question id: who gave the answer, as a receipt says it


def sources_of(decider: str, reply: Response, seconds: float = 0) -> dict[str, dict[str, Any]]:
    """Who gave each answer of any decider's reply, by question id."""
    if isinstance(reply, CascadeResponse):
        return reply.x_sources
    head = reply.model_dump(include={"model", "x_setup", "x_calibration"})
    return {
        name: source_of(decider, head | {"x_calibrated": answer.x_calibrated}, seconds)
        for name, answer in reply.answers.items()
    }


class Cascade(RequestDecider):
    """Keeps an answer of `first` if its top probability is at least `threshold`, and else asks `second`.

    An error of either decider is raised. Closing the cascade closes both.
    """

    def __init__(self, first: Decider, second: Decider, threshold: Threshold) -> None:
        check_threshold(threshold)
        self.first, self.second, self.threshold = first, second, threshold
        self.name = f"{first.name} > {second.name}"

    def answer(self, request: AnyRequest) -> CascadeResponse:
        request = parse_request(request)
        reply = _ask(self.first, request)
        unsure = self._unsure(request, reply)
        return _merged(reply, _ask(self.second, unsure)) if unsure else reply

    async def aanswer(self, request: AnyRequest) -> CascadeResponse:
        request = parse_request(request)
        reply = await _aask(self.first, request)
        unsure = self._unsure(request, reply)
        return _merged(reply, await _aask(self.second, unsure)) if unsure else reply

    def close(self) -> None:
        """Close both deciders."""
        with closing(self.second):
            self.first.close()

    def _unsure(self, request: Request, reply: CascadeResponse) -> Request | None:
        """The request with only the questions that go on to `second`, if any do."""
        unsure = {name: each for name, each in request.questions.items() if not self._sure(name, each, reply)}
        return request.model_copy(update={"questions": unsure}) if unsure else None

    def _sure(self, name: str, question: Question, reply: CascadeResponse) -> bool:
        source, top = reply.x_sources[name], max(probabilities_of(reply.answers[name]).values())
        if source["model"] == "null":
            return False
        if not isinstance(self.threshold, Calibration):
            return top >= self.threshold
        require_calibrated(self.threshold, source)
        least = self.threshold.threshold(question)
        return least is not None and top >= least


def _ask(decider: Decider, request: Request) -> CascadeResponse:
    started = time.perf_counter()
    return _with_sources(decider, adapted(decider).answer(request), started)


async def _aask(decider: Decider, request: Request) -> CascadeResponse:
    started = time.perf_counter()
    return _with_sources(decider, await adapted(decider).aanswer(request), started)


def _with_sources(decider: Decider, reply: Response, started: float) -> CascadeResponse:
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
