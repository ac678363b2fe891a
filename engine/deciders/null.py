"""The decider that knows nothing."""

from collections.abc import Mapping
from typing import Any

from engine.readout import answer_from
from engine.schema import Answer, Question, Response, Usage, option_keys, parse_request


class NullDecider:
    """Gives all of a question's options the same probability. It refuses what others would refuse."""

    name = "null"

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        request = parse_request({"state": state, "questions": questions})
        answers = {name: uniform(question) for name, question in request.questions.items()}
        return Response(model=self.name, usage=Usage(input_tokens=0), answers=answers)

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        return self.system_one(state, questions)

    def close(self) -> None:
        pass


def uniform(question: Question) -> Answer:
    count = len(option_keys(question))
    return answer_from(question, [1 / count] * count)
