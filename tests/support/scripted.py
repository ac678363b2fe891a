"""Deciders whose probabilities the test chooses."""

import asyncio
import json
import threading

import numpy as np

from engine import Choice, Noul, Score
from engine.readout import answer_from
from engine.readout.answers import read_reply
from engine.schema import Response, Setup, Usage, parse_request, probabilities_of

SETUP = Setup(revision="r1", precision="float32", prompt="p1")
RISKY = Noul(instructions="Is it risky?")
TEAM = Choice(instructions="Who?", criteria={"billing": "Invoices", "support": None, "sales": None})
HARM = Score(instructions="How bad?", criteria=["mild", "bad", "dire"])


class Scripted:
    """`script` is by question id: probabilities in option order, an error, or a function of the state.

    With `raw`, they are a model's own probabilities, and go through `calibration` as an engine's do.
    """

    def __init__(self, name="scripted", calibrated=False, setup=SETUP, calibration=None, raw=False, **script):
        self.name, self.setup, self.calibration, self.script = name, setup, calibration, script
        self.calibrated = calibrated or calibration is not None
        self.asked, self.closed, self.raw = [], False, raw

    def system_one(self, state, questions):
        self.asked.append(list(questions))
        answers, questions = {}, parse_request({"state": state, "questions": questions}).questions
        for name, question in questions.items():
            entry = self.script[name]
            if isinstance(entry, BaseException):
                raise entry
            answers[name] = answer_from(question, entry(state) if callable(entry) else entry)
        head = {"model": f"{self.name}-model", "usage": Usage(input_tokens=10)}
        if self.raw:
            rows = [np.log(list(probabilities_of(answer).values())) for answer in answers.values()]
            fit = {"corrections": None, "calibration": self.calibration, "setup": self.setup}
            return read_reply(questions, rows, [1] * len(rows), **fit, **head)
        return Response(
            **head,
            answers=answers,
            x_calibrated=self.calibrated,
            x_calibration=self.calibration and self.calibration.digest,
            x_setup=self.setup,
        )

    async def asystem_one(self, state, questions):
        return self.system_one(state, questions)

    def close(self):
        self.closed = True


class Hanging(Scripted):
    def __init__(self):
        super().__init__("hanging")
        self.cancelled = threading.Event()

    async def asystem_one(self, state, questions):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
