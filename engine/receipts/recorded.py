"""Receipts for decisions that pass through no gate."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from engine.deciders.decider import Decider
from engine.receipts.log import File
from engine.receipts.records import Receipts
from engine.schema import Question, Response, parse_request


@dataclass
class Call:
    """One call to a decider, filled in as far as it got."""

    decider: str
    context: object = None
    state: object = None
    questions: Mapping[str, Question] = field(default_factory=dict)
    reply: Response | None = None
    error: BaseException | None = None
    started: float = field(default_factory=time.perf_counter)

    def read(self, value: object) -> None:
        """Takes a checked copy, so that the receipt's hashes are of what the decider saw."""
        request = parse_request(value)
        self.state, self.questions = request.state, request.questions

    def record(self, receipts: Receipts, **outcome: Any) -> str:
        return receipts.write(
            self.state,
            {name: vars(question) for name, question in self.questions.items()},
            self.reply.model_dump(mode="json") if self.reply else None,
            decider=self.decider,
            seconds=time.perf_counter() - self.started,
            error=self.error,
            context=self.context,
            **outcome,
        )


class Recorded:
    """A decider that stores a receipt of each call to another. If it cannot, the call raises."""

    def __init__(self, decider: Decider, receipts: Receipts | File) -> None:
        self.decider, self.name = decider, decider.name
        self.receipts = receipts if isinstance(receipts, Receipts) else Receipts(receipts)

    def system_one(self, state: Any, questions: Mapping[str, Any], context: object = None) -> Response:
        with self._recording(state, questions, context) as call:
            call.reply = self.decider.system_one(call.state, call.questions)
            return call.reply

    async def asystem_one(self, state: Any, questions: Mapping[str, Any], context: object = None) -> Response:
        with self._recording(state, questions, context) as call:
            call.reply = await self.decider.asystem_one(call.state, call.questions)
            return call.reply

    def close(self) -> None:
        self.decider.close()

    @contextmanager
    def _recording(self, state: Any, questions: Mapping[str, Any], context: object) -> Iterator[Call]:
        call = Call(self.name, context)
        try:
            call.read({"state": state, "questions": questions})
            yield call
        except BaseException as error:
            call.error = error
            raise
        finally:
            call.record(self.receipts)
