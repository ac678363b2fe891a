"""The `null` decider, which turns gates off and is the baseline in evaluations."""

from engine.deciders.decider import AnyRequest, RequestDecider
from engine.readout import answer_from
from engine.schema import Answer, Question, Response, Usage, option_keys, parse_request


class NullDecider(RequestDecider):
    """Gives all of a question's options the same probability. It still refuses an invalid request."""

    name = "null"

    def answer(self, request: AnyRequest) -> Response:
        answers = {name: uniform(question) for name, question in parse_request(request).questions.items()}
        return Response(model=self.name, usage=Usage(input_tokens=0), answers=answers)

    async def aanswer(self, request: AnyRequest) -> Response:
        return self.answer(request)


def uniform(question: Question) -> Answer:
    count = len(option_keys(question))
    return answer_from(question, [1 / count] * count)
