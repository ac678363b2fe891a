"""Accuracy when the same messages are asked about with catch-all options and awkwardly spelt keys."""

import argparse
import math
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from engine import Choice, Engine

CATCH_ALLS = ("none of the above", "other")


class Probe(NamedTuple):
    kind: str
    message: str
    question: Choice
    gold: str


def probes(part: str) -> Iterator[Probe]:
    for domain in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).values():
        if domain["part"] == part:
            yield from _probes_of(domain)


def _probes_of(domain: dict[str, Any]) -> Iterator[Probe]:
    topics = {key: topic for key, topic in domain.items() if isinstance(topic, dict)}
    keys, meanings = list(topics), [topic["means"] for topic in topics.values()]
    choices: dict[str, dict[str, str | None]] = {
        "plain keys": dict.fromkeys(keys),
        "capitalised keys": dict.fromkeys(map(str.capitalize, keys)),
        "keys A, B, C": dict(zip("ABC", meanings, strict=True)),
        "a decoy key": dict.fromkeys([*keys, domain["decoy"]]),
        **{f"in scope, with {name!r}": dict.fromkeys([*keys, name]) for name in CATCH_ALLS},
    }
    for at, topic in enumerate(topics.values()):
        for number, message in enumerate(topic["messages"]):
            for kind, criteria in choices.items():
                question = Choice(instructions=domain["instructions"], criteria=criteria)
                yield Probe(kind, message, question, list(criteria)[at])
            is_false = number % 2  # every other message is asked about a topic that is not its own
            asked = f"Is this message about {meanings[at - is_false]}?"
            for sides in ("yes", "no"), ("true", "false"):
                question = Choice(instructions=asked, criteria=dict.fromkeys(sides))
                yield Probe(f"keys {', '.join(sides)}", message, question, sides[is_false])
    for message in domain["off_topic"]:
        for name in CATCH_ALLS:
            question = Choice(instructions=domain["instructions"], criteria=dict.fromkeys([*keys, name]))
            yield Probe(f"off topic, with {name!r}", message, question, name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.awkward_keys", description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--part", choices=["held-out", "choosing"], default="held-out")
    args = parser.parse_args()
    asked = list(probes(args.part))
    results = defaultdict(list)
    with Engine.load(args.model) as engine:
        replies = engine.system_one_many({"state": p.message, "questions": {"q": p.question}} for p in asked)
        for probe, reply in zip(asked, replies, strict=True):
            answer = reply.choices["q"]
            results[probe.kind].append((answer.choice == probe.gold, answer.probabilities[probe.gold]))
    for kind, rows in results.items():
        right, loss = sum(hit for hit, _ in rows), fmean(-math.log(p) for _, p in rows)
        print(f"{kind:40}{right:3} of {len(rows)}   log loss {loss:.2f}")


if __name__ == "__main__":
    main()
