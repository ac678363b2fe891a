"""Recording calls to a decider as receipts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from engine.datafiles.log import File
from engine.deciders.decider import AnyRequest, Decider, RequestDecider, adapted
from engine.receipts.records import Receipts
from engine.schema import Question, Request, Response, parse_request


@dataclass
class Call:
    """What one call's receipt will hold. It is filled in step by step, so that a failure has one too."""

    decider: str
    context: object = None
    state: object = None
    questions: Mapping[str, Question] = field(default_factory=dict)
    reply: Response | None = None
    error: BaseException | None = None
    started: float = field(default_factory=time.perf_counter)

    def read(self, value: object) -> Request:
        """Check and copy the request. Give the decider this copy, since the receipt hashes it."""
        request = parse_request(value)
        self.state, self.questions = request.state, request.questions
        return request

    def record(self, receipts: Receipts, **outcome: Any) -> str:
        """Store the receipt and return its id. `outcome` holds further arguments of `Receipts.write`."""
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


class Recorded(RequestDecider):
    """A decider that stores a receipt of each call to another. If it cannot, the call raises.

    `context` is any JSON, for the receipt alone.
    """

    def __init__(self, decider: Decider, receipts: Receipts | File) -> None:
        self.decider, self.name = decider, decider.name
        self.receipts = receipts if isinstance(receipts, Receipts) else Receipts(receipts)

    def answer(self, request: AnyRequest, context: object = None) -> Response:
        with self._recording(context) as call:
            call.reply = adapted(self.decider).answer(call.read(request))
            return call.reply

    async def aanswer(self, request: AnyRequest, context: object = None) -> Response:
        with self._recording(context) as call:
            call.reply = await adapted(self.decider).aanswer(call.read(request))
            return call.reply

    def system_one(self, state: Any, questions: Mapping[str, Any], context: object = None) -> Response:
        """Answer the questions, and store a receipt that holds `context`."""
        return self.answer({"state": state, "questions": questions}, context)

    async def asystem_one(self, state: Any, questions: Mapping[str, Any], context: object = None) -> Response:
        """`system_one` for an event loop."""
        return await self.aanswer({"state": state, "questions": questions}, context)

    def close(self) -> None:
        """Close the decider that it records."""
        self.decider.close()

    @contextmanager
    def _recording(self, context: object) -> Iterator[Call]:
        call = Call(self.name, context)
        try:
            yield call
        except BaseException as error:
            call.error = error
            raise
        finally:
            call.record(self.receipts)
