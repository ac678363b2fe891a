"""The requests that are timed: a new state, then questions, as token counts."""

import random
from dataclasses import dataclass

LABELS = [32, 33, 34, 35]


@dataclass(frozen=True)
class Workload:
    state: int
    questions: tuple[int, ...]

    @classmethod
    def named(cls, name: str) -> "Workload":
        """One of `WORKLOADS`, or any other written as STATE+COUNTxLENGTH."""
        if name in WORKLOADS:
            return WORKLOADS[name]
        state, count, length = map(int, name.replace("+", "x").split("x"))
        return cls(state, (length,) * count)

    @property
    def tokens(self) -> int:
        return self.state + sum(self.questions)

    def draw(self, rng: random.Random, vocab: int) -> tuple[list[int], list[list[int]]]:
        """A fresh state and questions that share no token, so nothing is saved by luck or by a cache."""
        firsts = rng.sample(range(vocab), len(self.questions))
        return rng.choices(range(vocab), k=self.state), [
            [first, *rng.choices(range(vocab), k=length - 1)]
            for first, length in zip(firsts, self.questions, strict=True)
        ]


WORKLOADS = {
    "short": Workload(30, (50,) * 6),
    "long": Workload(2200, (50,) * 5),
    "wide": Workload(300, (50,) * 128),
    "ticket": Workload(170, (33, 62, 45, 52)),
    "fanout": Workload(1000, (33, 62, 45, 52) * 4),
}
