"""What a gate and its receipt add to a decision, around a decider that does no work."""

import asyncio
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness.suite import print_times, suite_parser
from engine.deciders.null import NullDecider
from engine.harness import Gate, Receipts
from engine.schema import Noul, NoulAnswer, Response, Setup, Usage

CALLS = 2000
STATES = {
    "one command": {"tool": "shell", "command": "git push --force origin main"},
    "30 messages, 9 kB": [{"role": "user", "content": "Please tidy the build folder. " * 9}] * 30,
}
REPLY = Response(
    model="instant",
    usage=Usage(input_tokens=40),
    answers={"risky": NoulAnswer(noul=0.93)},
    x_setup=Setup(revision="0" * 32, precision="bfloat16", prompt="1"),
)


class InstantDecider(NullDecider):
    """Returns a ready reply, without reading the request."""

    name = "instant"

    def answer(self, request: object) -> Response:
        return REPLY


async def timed(gate: Gate, state: object, method: str) -> list[float]:
    times, awaited = [], method == "adecide"
    for step in range(CALLS):
        started = time.perf_counter()
        verdict = await gate.adecide(state, {"step": step}) if awaited else gate.decide(state, {"step": step})
        times.append(time.perf_counter() - started)
        assert verdict.action == "block" and verdict.receipt
    return times


def main() -> None:
    suite_parser("bench.gate", __doc__).parse_args()
    rule = "risky", Noul(instructions="Could this destroy data?"), [("yes", 0.9, "block")]
    with TemporaryDirectory() as folder:
        receipts = Receipts(Path(folder, "receipts.jsonl"))
        for (name, state), deadline in product(STATES.items(), (None, 10)):
            gate = Gate(InstantDecider(), *rule, on_error="ask", deadline=deadline, receipts=receipts)
            times = {method: asyncio.run(timed(gate, state, method)) for method in ("decide", "adecide")}
            print_times(f"{name}, with a deadline" if deadline else name, times)


if __name__ == "__main__":
    main()
