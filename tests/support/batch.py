"""Running a batch in the test's own process, and reading what it wrote."""

import json
from contextlib import nullcontext

from engine.batch.items import Input
from engine.batch.run import one_decider, run_batch
from engine.datafiles.columns import Reading
from engine.schema import NoulAnswer, Response, Usage, parse_request
from tests.support.scripted import SETUP, lines
from tests.support.serving import QUESTIONS

ASKED = parse_request({"state": "", "questions": QUESTIONS}).questions
TOO_LONG = "a b " * 4200


class Echo:
    """Answers the state "row 7" with 0.007. `fault` may raise for a state."""

    name = "echo"

    def __init__(self, fault=lambda state: None, **reply):
        self.fault, self.reply, self.states = fault, {"model": "echo", "x_setup": SETUP} | reply, []

    def system_one(self, state, questions):
        self.fault(state)
        number = int(state[4:]) if state.startswith("row ") else 0
        if number:
            self.states.append(state)
        answers = {name: NoulAnswer(noul=number / 1000) for name in questions}
        return Response(usage=Usage(input_tokens=1), answers=answers, **self.reply)


def write(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def run(source, decider=None, questions=ASKED, concurrency=3, out="out.jsonl", **reading):
    replier = one_decider(lambda: nullcontext(decider or Echo()), concurrency)
    run_batch(Input(source, questions, Reading(**reading)), source.with_name(out), replier)
    return source.with_name(out)


def summary(out):
    return [
        (line["id"], line["error"]["error_type"] if "error" in line else line["answers"]["leak"]["noul"])
        for line in lines(out)
    ]
