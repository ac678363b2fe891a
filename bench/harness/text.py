"""Requests in random words, for the suites that go through the prompt."""

import random
from typing import Any

WORDS = "order late refund box van door rain price card phone help week lost broken thanks again".split()  # noqa: SIM905


def words(rng: random.Random, count: int) -> str:
    """Random words, each of which is one token."""
    return " ".join(rng.choices(WORDS, k=count))


def noul_request(rng: random.Random, state: int = 20, questions: int = 6) -> dict[str, Any]:
    """A request of new text. By default it has about as many tokens as the short workload."""
    asked = {f"q{i}": {"type": "noul", "instructions": words(rng, 28)} for i in range(questions)}
    return {"state": words(rng, state), "questions": asked}
