"""What a second option order costs, on a request in words of the fanout's size."""

import random
from typing import Any

from bench.harness.suite import interleaved, print_times, suite_parser
from bench.harness.workloads import WORDS, words
from engine import Engine


def fanout(rng: random.Random) -> dict[str, Any]:
    """A request whose choices and scores are mostly options, which a second order computes again."""
    questions: list[dict[str, Any]] = []
    for _ in range(4):
        options = {name: words(rng, 6) for name in rng.sample(WORDS, 4)}
        questions += [
            {"type": "noul", "instructions": words(rng, 15)},
            {"type": "choice", "instructions": words(rng, 8), "criteria": options},
            {"type": "score", "instructions": words(rng, 8), "criteria": [words(rng, 6) for _ in range(3)]},
            {"type": "noul", "instructions": words(rng, 34)},
        ]
    return {
        "state": words(rng, 970),
        "questions": {f"q{i}": question for i, question in enumerate(questions)},
    }


def main() -> None:
    args = suite_parser("bench.orders", __doc__, "model", "--rounds").parse_args()
    rng = random.Random(0)
    with Engine.load(args.model, orders=1) as one, Engine.load(args.model, orders=2) as two:
        calls, warm_up = {"orders=1": one.answer, "orders=2": two.answer}, fanout(rng)
        tokens = {name: answer(warm_up).usage.input_tokens for name, answer in calls.items()}
        times = interleaved(calls, ([fanout(rng)] for _ in range(args.rounds)))
    print_times("Request", {f"{name}, {tokens[name]:,} tokens": samples for name, samples in times.items()})


if __name__ == "__main__":
    main()
