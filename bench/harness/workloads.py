"""The requests that are timed: a state and questions, as random tokens or as random words."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

WORDS = "order late refund box van door rain price card phone help week lost broken thanks again".split()  # noqa: SIM905
LABELS = [32, 33, 34, 35]  # the token ids whose logits are read

Contender = Callable[[list[int], list[list[int]]], object]  # answers a state and its questions


@dataclass(frozen=True)
class Workload:
    """The token counts of a state and of each question."""

    state: int
    questions: tuple[int, ...]
    same_state: bool = False  # every request has the one state, so a cache can hold it

    @classmethod
    def named(cls, name: str) -> "Workload":
        """One of `WORKLOADS`, or any other written as STATE+COUNTxLENGTH."""
        if name in WORKLOADS:
            return WORKLOADS[name]
        state, count, length = map(int, name.replace("+", "x").split("x"))
        return cls(state, (length,) * count)

    @property
    def tokens(self) -> int:
        """How many tokens a request must compute."""
        return (0 if self.same_state else self.state) + sum(self.questions)

    def draw(self, rng: random.Random, vocab: int) -> tuple[list[int], list[list[int]]]:
        """A state, and questions whose first tokens differ, so that no two share a prefix by luck."""
        firsts = rng.sample(range(vocab), len(self.questions))
        state = (random.Random(0) if self.same_state else rng).choices(range(vocab), k=self.state)
        return state, [
            [first, *rng.choices(range(vocab), k=length - 1)]
            for first, length in zip(firsts, self.questions, strict=True)
        ]


WORKLOADS = {
    "short": Workload(30, (50,) * 6),
    "long": Workload(2200, (50,) * 5),
    "cached": Workload(2200, (50,) * 5, same_state=True),
    "wide": Workload(300, (50,) * 128),
    "laptop": Workload(270, (50,) * 5),
    "ticket": Workload(170, (33, 62, 45, 52)),
    "fanout": Workload(1000, (33, 62, 45, 52) * 4),
}


def words(rng: random.Random, count: int) -> str:
    """Random words, each of which is one token."""
    return " ".join(rng.choices(WORDS, k=count))


def noul_request(rng: random.Random, state: int = 20, questions: int = 6) -> dict[str, Any]:
    """A request of new text. By default it has about as many tokens as the short workload."""
    asked = {f"q{i}": {"type": "noul", "instructions": words(rng, 28)} for i in range(questions)}
    return {"state": words(rng, state), "questions": asked}
